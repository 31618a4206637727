"""The client through which a job's spec.entrypoint reports steps, saves checkpoints and leases sandboxes.

It also works in the entrypoint's Ray tasks and actors. Outside a job, nothing is reported, saved or restored, so the
same script still runs on its own, unless it calls `sandbox`. docs/entrypoints.md is the guide.
"""

import atexit
import contextlib
import functools
import math
import os
import signal
import ssl
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat

import httpx

from rljob_api import archive, client_protocol

if TYPE_CHECKING:
    from rljob.sandboxes.blocking import BlockingSandbox

__all__ = ["folder", "report", "restore", "sandbox", "stop_requested"]

# The `save` function and step of the last report, if that step has no checkpoint. It is keyed by process ID, so that a
# forked child does not save its parent's step.
_unsaved: dict[int, tuple[Callable[[Path], object], int]] = {}


def report(
    reward: SupportsFloat | None = None,
    *,
    step: int | None = None,
    save: Callable[[Path], object] | None = None,
    **metrics: SupportsFloat,
) -> None:
    """Reports that a step has finished, and saves a checkpoint if one is due.

    Args:
        reward: The step's mean reward.
        step: The step's number. By default it is the one after the last reported step.
        save: Writes a checkpoint to the empty folder that it is given. If this step turns out to be the last and has
            not been saved, `save` is called when the process exits, unless an uncaught exception ends it.
        **metrics: More metrics to record. Those that are not finite are dropped.

    Raises:
        SystemExit: The job has reached spec.steps, or must stop.
    """
    if not _in_a_job():
        return
    _unsaved.clear()
    finite_reward = _finite_or_none(reward)
    numbers = {name: _finite_or_none(value) for name, value in metrics.items()}
    step_report = client_protocol.ClientReport(
        step=step,
        reward=finite_reward,
        figures={name: number for name, number in numbers.items() if number is not None},
        can_save=save is not None,
    )
    with _request("POST", client_protocol.REPORT_PATH, content=step_report.model_dump_json()) as response:
        instructions = client_protocol.ClientInstructions.model_validate_json(response.read())
    if instructions.save and save:
        _save(save, instructions.step, client_protocol.CHECKPOINT_PATH)
    elif save and instructions.step:
        _unsaved[os.getpid()] = (save, instructions.step)
        # Register again so that this handler runs first: `save` may need what other handlers shut down, such as Ray.
        atexit.unregister(_save_at_exit)
        atexit.register(_save_at_exit)
    if instructions.end:
        sys.exit(0)


def restore(load: Callable[[Path], object]) -> int:
    """Calls `load` with the newest checkpoint's folder and returns its step, or returns 0 if there is no checkpoint."""
    if not _in_a_job():
        return 0
    with tempfile.TemporaryDirectory(prefix="rljob-restore-") as scratch:
        with _request("GET", client_protocol.CHECKPOINT_PATH) as response, tempfile.TemporaryFile() as packed:
            step = int(response.headers[client_protocol.STEP_HEADER])
            if not step:
                return 0
            packed.writelines(response.iter_bytes())
            packed.seek(0)
            archive.unpack(packed, Path(scratch))
        load(Path(scratch))
    return step


def stop_requested() -> bool:
    """Returns whether the job is being suspended, edited or evicted.

    Once an entrypoint has called this function, `report` no longer exits on a request to stop. The entrypoint must
    exit by itself when the result is True.
    """
    if not _in_a_job():
        return False
    with _request("GET", client_protocol.STOP_PATH) as response:
        return response.read() == b"true"


def folder() -> str:
    """Returns a path or s3:// URI for the entrypoint's own files, the same in every attempt, or "." outside a job."""
    return os.environ.get(client_protocol.FOLDER_VARIABLE, ".")


@contextlib.contextmanager
def sandbox(image: str | None = None, env: dict[str, str] | None = None) -> Iterator["BlockingSandbox"]:
    """Leases a fresh sandbox, which is destroyed when the block ends. The job must set spec.entrypoint.sandbox."""
    from rljob.sandboxes import blocking

    if not _in_a_job():
        raise RuntimeError("There are sandboxes only in a job. Start this program with rljob run or rljob submit.")
    with blocking.lease(_broker_settings(), image, env) as leased:
        yield leased


@functools.cache
def _broker_settings() -> bytes:
    """Returns the sandbox broker's address and token, and the egress settings, as JSON."""
    with _request("GET", client_protocol.SANDBOXES_PATH) as response:
        return response.read()


def _save_at_exit() -> None:
    """Saves the last reported step if it has no checkpoint, unless the process is exiting because of an exception."""
    unsaved = _unsaved.pop(os.getpid(), None)
    crashed = hasattr(sys, "last_value")  # Python sets this after an uncaught exception.
    if not unsaved or not _in_a_job() or crashed:
        return
    save, step = unsaved
    try:
        with _request("GET", client_protocol.EXIT_PATH) as response:
            seconds = float(response.read())
        with _save_timeout(seconds):
            _save(save, step, client_protocol.EXIT_PATH)
    except (Exception, _SaveTimeout):  # The entrypoint may have closed what `save` needs.
        traceback.print_exc()
        print(f"rljob: step {step} could not be saved as the program exited.", file=sys.stderr)


class _SaveTimeout(BaseException):
    """The save at exit took too long. It is not an `Exception`, which a retry loop in `save` might catch."""


@contextlib.contextmanager
def _save_timeout(seconds: float) -> Iterator[None]:
    """Interrupts the block after `seconds`. It uses SIGALRM, because Python cannot start a thread while exiting."""

    def on_alarm(*_: object) -> None:
        raise _SaveTimeout(f"the save took over {seconds:g}s, which is half of spec.timeouts.step")

    signal.signal(signal.SIGALRM, on_alarm)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _save(save: Callable[[Path], object], step: int, route: str) -> None:
    """Calls `save` on a temporary folder, and uploads that to the driver as an archive."""
    with tempfile.TemporaryFile() as packed:
        with tempfile.TemporaryDirectory(prefix="rljob-save-") as scratch:
            save(Path(scratch))
            files = {str(path.relative_to(scratch)): path for path in archive.iter_all_files(Path(scratch))}
            archive.pack(files, packed, level=0)  # Weights do not compress.
        packed.seek(0)
        with _request("PUT", route, content=packed, headers={client_protocol.STEP_HEADER: str(step)}):
            pass


def _in_a_job() -> bool:
    return client_protocol.URL_VARIABLE in os.environ


def _finite_or_none(value: SupportsFloat | None) -> float | None:
    """Returns a finite value as a float, or else None. RLlib's mean return, for one, is NaN until an episode ends."""
    if value is None:
        return None
    number = float(value)
    return number if math.isfinite(number) else None


@contextlib.contextmanager
def _request(method: str, path: str, **request: Any) -> Iterator[httpx.Response]:
    """Sends a request to the driver and yields the streamed response. An error response raises RuntimeError."""
    # The driver enforces the timeouts. An empty SSL context saves httpx from loading system certificates on each call.
    settings: dict[str, Any] = {"timeout": None, "trust_env": False, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}
    with (
        httpx.Client(
            headers={"Authorization": f"Bearer {os.environ[client_protocol.TOKEN_VARIABLE]}"}, **settings
        ) as http,
        http.stream(method, os.environ[client_protocol.URL_VARIABLE] + path, **request) as response,
    ):
        if response.is_error:
            raise RuntimeError(f"rljob: {response.read().decode()}")
        yield response
