"""For a program that runs as a job's spec.entrypoint. It works in the program's Ray tasks and actors too.

Outside a job, nothing is reported, saved or restored, so the same program still runs by itself.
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

from rljob_api import archive, reports

if TYPE_CHECKING:
    from rljob.sandboxes.blocking import BlockingSandbox

__all__ = ["folder", "report", "restore", "sandbox", "stop_requested"]

# By the ID of the process that reported it, so that a forked child does not save its parent's step.
_unsaved: dict[int, tuple[Callable[[Path], object], int]] = {}


def report(
    reward: SupportsFloat | None = None,
    *,
    step: int | None = None,
    save: Callable[[Path], object] | None = None,
    **figures: SupportsFloat,
) -> None:
    """Tells that a step has finished: by default the next.

    When a checkpoint is due, `save` is given an empty folder to fill. If this step is the last and is not saved, that
    happens as the program exits. Raises SystemExit after spec.steps, and when the job is to stop.
    """
    if not _in_a_job():
        return
    _unsaved.clear()
    told = reports.ClientReport(
        step=step,
        reward=_finite(reward),
        figures={name: number for name, value in figures.items() if (number := _finite(value)) is not None},
        can_save=save is not None,
    )
    with _asking("POST", reports.REPORT, content=told.model_dump_json()) as answer:
        order = reports.ClientInstructions.model_validate_json(answer.read())
    if order.save and save:
        _save(save, order.step, reports.CHECKPOINT)
    elif save and order.step:
        _unsaved[os.getpid()] = (save, order.step)
        # The handler registered last runs first, and `save` may need what others shut down, such as Ray.
        atexit.unregister(_save_at_exit)
        atexit.register(_save_at_exit)
    if order.end:
        sys.exit(0)


def restore(load: Callable[[Path], object]) -> int:
    """Gives `load` what `save` last wrote, if there is a checkpoint. Returns its step, or 0."""
    if not _in_a_job():
        return 0
    with tempfile.TemporaryDirectory(prefix="rljob-restore-") as scratch:
        with _asking("GET", reports.CHECKPOINT) as answer, tempfile.TemporaryFile() as copy:
            if not (step := int(answer.headers[reports.STEP_HEADER])):
                return 0
            copy.writelines(answer.iter_bytes())
            copy.seek(0)
            archive.unpack(copy, Path(scratch))
        load(Path(scratch))
    return step


def stop_requested() -> bool:
    """Whether the job is being suspended, edited or evicted. A program that asks this must then end by itself."""
    if not _in_a_job():
        return False
    with _asking("GET", reports.STOP) as answer:
        return answer.read() == b"true"


def folder() -> str:
    """A path or an s3:// address that is the same in every attempt, and the program's alone."""
    return os.environ.get(reports.FOLDER, ".")


@contextlib.contextmanager
def sandbox(image: str | None = None, env: dict[str, str] | None = None) -> Iterator["BlockingSandbox"]:
    """A fresh one, which ends with the block. It needs spec.entrypoint.sandbox."""
    from rljob.sandboxes import blocking

    if not _in_a_job():
        raise RuntimeError("There are sandboxes only in a job. Start this program with rljob run or rljob submit.")
    with blocking.lease(_broker(), image, env) as box:
        yield box


@functools.cache
def _broker() -> bytes:
    with _asking("GET", reports.SANDBOXES) as answer:
        return answer.read()


def _save_at_exit() -> None:
    last = _unsaved.pop(os.getpid(), None)
    if not last or not _in_a_job() or hasattr(sys, "last_value"):  # Python sets that for an uncaught exception.
        return
    save, step = last
    try:
        with _asking("GET", reports.EXIT) as answer:
            seconds = float(answer.read())
        with _deadline(seconds):
            _save(save, step, reports.EXIT)
    except (Exception, _OutOfTime):  # The program may have closed what `save` needs.
        traceback.print_exc()
        print(f"rljob: step {step} could not be saved as the program exited.", file=sys.stderr)


class _OutOfTime(BaseException):
    """Not an Exception, which a loop of retries in `save` would catch."""


@contextlib.contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """By a signal, since Python starts no thread once it is exiting."""

    def give_up(*_: object) -> None:
        raise _OutOfTime(f"the save took over {seconds:g}s, which is half of spec.timeouts.step")

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _save(save: Callable[[Path], object], step: int, route: str) -> None:
    with tempfile.TemporaryFile() as packed:
        with tempfile.TemporaryDirectory(prefix="rljob-save-") as scratch:
            save(Path(scratch))
            files = {str(path.relative_to(scratch)): path for path in archive.everything_in(Path(scratch))}
            archive.pack(files, packed, level=0)  # Weights do not compress.
        packed.seek(0)
        with _asking("PUT", route, content=packed, headers={reports.STEP_HEADER: str(step)}):
            pass


def _in_a_job() -> bool:
    return reports.URL in os.environ


def _finite(value: SupportsFloat | None) -> float | None:
    """RLlib's mean is NaN until an episode has ended."""
    return number if value is not None and math.isfinite(number := float(value)) else None


@contextlib.contextmanager
def _asking(method: str, path: str, **request: Any) -> Iterator[httpx.Response]:
    # The driver keeps the deadlines. By default httpx would load the system's certificates for every call.
    settings: dict[str, Any] = {"timeout": None, "trust_env": False, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}
    with (
        httpx.Client(headers={"Authorization": f"Bearer {os.environ[reports.TOKEN]}"}, **settings) as own,
        own.stream(method, os.environ[reports.URL] + path, **request) as answer,
    ):
        if answer.is_error:
            raise RuntimeError(f"rljob: {answer.read().decode()}")
        yield answer
