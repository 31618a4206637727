"""The main module of the child process that `run_process.start` starts. It reads its request from standard input."""

import json
import sys
from pathlib import Path

from rljob_api.base import Json
from rljob_api.errors import Failure, Refusal
from rljob_api.status import Phase
from rljob_cli import api, manifests
from rljob_cli.options import EXIT_INTERRUPTED, exit_on_error


def main(request: Json) -> None:
    """Runs the requested manifest, and reports the result in the request's result file, or else by the exit code."""
    with exit_on_error(request["manifest"]["metadata"]["name"]):
        if not request["resultFile"]:
            status = _run_manifest(request)
            sys.exit(EXIT_INTERRUPTED if status["phase"] == Phase.SUSPENDED else 0)
        try:
            result: Json = {"status": _run_manifest(request)}
        except Failure as failure:
            result = vars(failure) | {"refused": isinstance(failure, Refusal)}
        Path(request["resultFile"]).write_text(json.dumps(result))


def _run_manifest(request: Json) -> Json:
    output = Path(request["output"]) if request["output"] else None
    job = manifests.from_mapping(request["manifest"])
    return api.run_locally(job, Path(request["base"]), output, in_process=False)


if __name__ == "__main__":
    main(json.load(sys.stdin))
