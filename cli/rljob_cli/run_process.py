"""Starts a local run as a child process, for a sweep's trials and for `rljob.run`. The child is `run_process_main`."""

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
from rljob_cli.driver_process import set_parent_death_signal
from rljob_cli.options import EXIT_INTERRUPTED


def start(
    manifest: Json, base: Path, output: Path | None, log: IO[bytes] | int, result_file: Path | None = None
) -> subprocess.Popen[bytes]:
    """Starts a child that runs the manifest and writes its output to `log`.

    The child reports its result as `rljob run` does, by a message and an exit code. With a `result_file`, it writes
    its status or its error to that file instead.
    """
    process = subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", "rljob_cli.run_process_main"],
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        preexec_fn=lambda: set_parent_death_signal(signal.SIGTERM),
    )
    request = {"manifest": manifest, "base": base, "output": output, "resultFile": result_file}
    assert process.stdin
    with process.stdin:
        process.stdin.write(json.dumps(request, default=str).encode())
    return process


def run(job: RLJob | RLSweep, base: Path, output: Path | None) -> Json:
    """Runs a job or a sweep in a child process, and returns its status or raises its error.

    The child's output is copied to `sys.stdout`, where a notebook shows it. Ctrl-C is forwarded to the child.
    """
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
        if interrupted or process.returncode == EXIT_INTERRUPTED:
            raise KeyboardInterrupt
        if not result_file.exists():
            raise Failure(Reason.DRIVER_LOST, f"rljob run ended with code {process.returncode}.", final=False)
        result: Json = json.loads(result_file.read_text())
    if "status" not in result:
        error_class = Refusal if result["refused"] else Failure
        raise error_class(result["reason"], result["message"], final=result["final"])
    status: Json = result["status"]
    return status
