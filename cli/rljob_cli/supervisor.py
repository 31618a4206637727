"""A driver as a child process: started, synced with, and ended together with all that it started."""

import contextlib
import ctypes
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Self

import httpx
import psutil

from rljob_api import launch as names
from rljob_api import sync
from rljob_api.launch import Launch, Outcome, Result
from rljob_api.reasons import Reason
from rljob_api.status import Resolved

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
# Ray adds some 70 bytes to this for its sockets, whose paths may have 107.
MAX_SCRATCH_PARENT = 20


class DriverProcess:
    def __init__(self, launch: Launch, resolved: Resolved, attempt: int) -> None:
        parent = tempfile.gettempdir()
        self._scratch = Path(
            tempfile.mkdtemp(prefix="rljob-", dir=parent if len(parent) <= MAX_SCRATCH_PARENT else "/tmp")
        )
        (self._scratch / "launch.json").write_bytes(launch.model_dump_json().encode())
        self._key, self._revision = secrets.token_hex(32), -1
        log = Path(launch.folder, "logs", f"attempt-{attempt}.log")
        log.parent.mkdir(exist_ok=True)
        # Orphans of the driver become this process's children, so that none is missed at the end.
        _prctl(PR_SET_CHILD_SUBREAPER, 1)
        with socket.create_server(("127.0.0.1", 0)) as listener, log.open("ab") as output:
            self._client = httpx.Client(
                base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=2, trust_env=False
            )
            variables = {
                names.LAUNCH_FILE: str(self._scratch / "launch.json"),
                names.OUTCOME_FILE: str(self._scratch / "outcome.json"),
                names.ATTEMPT: str(attempt),
                names.RESOLVED: resolved.model_dump_json(),
                names.SYNC_KEY: self._key,
                names.SYNC_SOCKET: str(listener.fileno()),
                "TMPDIR": str(self._scratch),
                "PYTHONUNBUFFERED": "1",
            }
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rljob.driver", "train"],
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[listener.fileno()],
                start_new_session=True,
                preexec_fn=lambda: end_with_parent(signal.SIGKILL),
            )

    def sync(self, stop: bool) -> sync.DriverReport | None:
        request = sync.SyncRequest(after=self._revision, wait_seconds=0.25, stop=stop)
        body = request.model_dump_json().encode()
        try:
            answer = self._client.post(sync.PATH, content=body, headers=sync.request_headers(self._key, body))
        except httpx.TransportError:
            time.sleep(0.1)
            return None
        report = sync.read_report(self._key, request, answer.content, answer.headers.get(sync.SIGNATURE_HEADER))
        self._revision = report.revision
        return report

    def outcome(self) -> Outcome | None:
        if (code := self._process.poll()) is None:
            return None
        with contextlib.suppress(FileNotFoundError, ValueError):
            return Outcome.model_validate_json((self._scratch / "outcome.json").read_bytes())
        how = f"was killed by signal {-code}, perhaps for want of memory" if code < 0 else f"ended with code {code}"
        return Outcome(result=Result.CRASHED, reason=Reason.DRIVER_LOST, message=f"The driver {how}.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()
        deadline = time.monotonic() + 30
        while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
            for process in descendants:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(descendants, timeout=1)
        shutil.rmtree(self._scratch, ignore_errors=True)


def end_with_parent(number: int) -> None:
    _prctl(PR_SET_PDEATHSIG, number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _LIBC.prctl(option, value, 0, 0, 0)


_LIBC = ctypes.CDLL(None)
