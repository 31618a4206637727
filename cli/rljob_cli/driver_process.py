"""Runs the driver of a local job as a child process."""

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

from rljob_api import launch as env_names
from rljob_api import sync
from rljob_api.launch import Launch
from rljob_api.outcome import AttemptResult, Outcome
from rljob_api.reasons import Reason
from rljob_api.status import Resolved

# Options of prctl(2).
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
# A Unix socket's path is limited to 107 bytes, and Ray's sockets add about 70 to the temporary directory's path.
MAX_TEMP_DIR_LENGTH = 20


class DriverProcess:
    """The driver process of one attempt, which the constructor starts.

    Leaving the context kills every descendant of the current process: the driver and all that it started.
    """

    def __init__(self, launch: Launch, resolved: Resolved, attempt: int) -> None:
        temp_dir = tempfile.gettempdir()
        if len(temp_dir) > MAX_TEMP_DIR_LENGTH:
            temp_dir = "/tmp"
        self._scratch = Path(tempfile.mkdtemp(prefix="rljob-", dir=temp_dir))
        (self._scratch / "launch.json").write_bytes(launch.model_dump_json().encode())
        self._key = secrets.token_hex(32)
        self._revision = -1
        log_path = Path(launch.folder, "logs", f"attempt-{attempt}.log")
        log_path.parent.mkdir(exist_ok=True)
        # Orphans of the driver become this process's children, so that none is missed at the end.
        _prctl(PR_SET_CHILD_SUBREAPER, 1)
        with socket.create_server(("127.0.0.1", 0)) as listener, log_path.open("ab") as log:
            self._client = httpx.Client(
                base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=2, trust_env=False
            )
            driver_env = {
                env_names.LAUNCH_FILE: str(self._scratch / "launch.json"),
                env_names.OUTCOME_FILE: str(self._scratch / "outcome.json"),
                env_names.ATTEMPT: str(attempt),
                env_names.RESOLVED: resolved.model_dump_json(),
                env_names.SYNC_KEY: self._key,
                env_names.SYNC_SOCKET: str(listener.fileno()),
                "TMPDIR": str(self._scratch),
                "PYTHONUNBUFFERED": "1",
            }
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rljob.driver", "train"],
                env=os.environ | driver_env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,
                preexec_fn=lambda: set_parent_death_signal(signal.SIGKILL),
            )

    def sync(self, stop: bool) -> sync.DriverReport | None:
        """Long-polls the driver for its report, and asks it to stop if `stop`. Returns None if it does not respond."""
        request = sync.SyncRequest(after=self._revision, wait_seconds=0.25, stop=stop)
        body = request.model_dump_json().encode()
        try:
            response = self._client.post(sync.PATH, content=body, headers=sync.request_headers(self._key, body))
        except httpx.TransportError:
            time.sleep(0.1)
            return None
        report = sync.read_report(self._key, request, response.content, response.headers.get(sync.SIGNATURE_HEADER))
        self._revision = report.revision
        return report

    def outcome(self) -> Outcome | None:
        """Returns the attempt's outcome, or None while the driver is running. Exiting without an outcome is a crash."""
        if (code := self._process.poll()) is None:
            return None
        with contextlib.suppress(FileNotFoundError, ValueError):
            return Outcome.model_validate_json((self._scratch / "outcome.json").read_bytes())
        ending = f"was killed by signal {-code}, perhaps for lack of memory" if code < 0 else f"ended with code {code}"
        return Outcome(result=AttemptResult.CRASHED, reason=Reason.DRIVER_LOST, message=f"The driver {ending}.")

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


def set_parent_death_signal(signal_number: int) -> None:
    """Makes the kernel send this signal to the current process when its parent exits. Works only on Linux."""
    _prctl(PR_SET_PDEATHSIG, signal_number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _LIBC.prctl(option, value, 0, 0, 0)


_LIBC = ctypes.CDLL(None)
