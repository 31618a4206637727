"""One `rljob run` at a time holds a folder. Other commands can tell, and can ask it to stop."""

import contextlib
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path

from rljob.storage.folder import LOCK
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

STOP = ".rljob-stop"
TRIES = 10


@contextlib.contextmanager
def alone_in(path: Path) -> Iterator[None]:
    try:
        lock = (path / LOCK).open("a")  # The file may be a user's own, so nothing is written to it.
    except OSError as error:
        message = f"{path / LOCK} cannot be opened: {error.strerror}. Choose another --output."
        raise Refusal(Reason.STORAGE_NOT_WRITABLE, message) from None
    with lock:
        for _ in range(TRIES):  # Whoever only looks holds it for a moment.
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.05)
        else:
            raise Refusal(Reason.FOLDER_IN_USE, f"Another rljob run is using {path}. Choose another --output.")
        (path / STOP).unlink(missing_ok=True)
        yield


def is_held(path: Path) -> bool | None:
    """None if no `rljob run` has ever had the folder."""
    try:
        with (path / LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def ask_to_stop(path: Path) -> None:
    try:
        (path / STOP).touch()
    except OSError as error:
        raise Refusal(Reason.STORAGE_NOT_WRITABLE, f"{path} cannot be written to: {error.strerror}.") from None


def take_request_to_stop(path: Path) -> bool:
    with contextlib.suppress(OSError):
        (path / STOP).unlink()
        return True
    return False
