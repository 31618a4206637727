"""`rljob run` as a child process, for a sweep's trials and for `rljob.run`."""

import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO

from rljob_api.base import Json
from rljob_api.errors import Failure, Refusal
from rljob_api.manifest import RLJob, RLSweep
from rljob_api.reasons import Reason
from rljob_api.status import Phase
from rljob_cli import manifests
from rljob_cli.options import INTERRUPTED, explained
from rljob_cli.supervisor import end_with_parent


def start(
    manifest: Json, base: Path, output: Path | None, log: IO[bytes] | int, result_file: Path | None = None
) -> subprocess.Popen[bytes]:
    """With a `result_file`, the status or the error goes there, in place of a message and an exit code."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        preexec_fn=lambda: end_with_parent(signal.SIGTERM),
    )
    request = {"manifest": manifest, "base": base, "output": output, "resultFile": result_file}
    assert process.stdin
    with process.stdin:
        process.stdin.write(json.dumps(request, default=str).encode())
    return process


def run(job: RLJob | RLSweep, base: Path, output: Path | None) -> Json:
    """Copies the child's output to `sys.stdout`, where a notebook shows it, and passes Ctrl-C on."""
    interrupted = False
    with tempfile.TemporaryDirectory(prefix="rljob-") as scratch:
        result_file = Path(scratch, "result.json")
        with start(job.as_written(), base, output, subprocess.PIPE, result_file) as process:
            assert process.stdout
            while process.returncode is None:
                try:
                    for line in process.stdout:
                        print(line.decode(errors="replace"), end="", flush=True)
                    process.wait()
                except KeyboardInterrupt:
                    interrupted = True
                    process.send_signal(signal.SIGINT)
        if interrupted or process.returncode == INTERRUPTED:
            raise KeyboardInterrupt
        if not result_file.exists():
            raise Failure(Reason.DRIVER_LOST, f"rljob run ended with code {process.returncode}.", final=False)
        result: Json = json.loads(result_file.read_text())
    if "status" not in result:
        raise (Refusal if result["refused"] else Failure)(result["reason"], result["message"], result["final"])
    status: Json = result["status"]
    return status


def _main(request: Json) -> None:
    from rljob_cli import api

    def run_job() -> Json:
        output = request["output"] and Path(request["output"])
        return api.run_here(manifests.from_mapping(request["manifest"]), Path(request["base"]), output, False)

    with explained(request["manifest"]["metadata"]["name"]):
        if not request["resultFile"]:
            sys.exit(INTERRUPTED if run_job()["phase"] == Phase.SUSPENDED else 0)
        try:
            result: Json = {"status": run_job()}
        except Failure as failure:
            result = vars(failure) | {"refused": isinstance(failure, Refusal)}
        Path(request["resultFile"]).write_text(json.dumps(result))


if __name__ == "__main__":
    _main(json.load(sys.stdin))
