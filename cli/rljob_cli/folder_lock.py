"""The lock that lets only one `rljob run` use a folder. Other commands can query it, and ask its holder to stop."""

import contextlib
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path

from rljob.storage.layout import LOCK_FILE
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

STOP_FILE = ".rljob-stop"
MAX_LOCK_TRIES = 10


@contextlib.contextmanager
def hold(path: Path) -> Iterator[None]:
    """Locks the folder for the duration of the context. Raises `Refusal` if another process has the lock."""
    try:
        lock = (path / LOCK_FILE).open("a")  # The user may have a file of this name, so nothing is written to it.
    except OSError as error:
        message = f"{path / LOCK_FILE} cannot be opened: {error.strerror}. Choose another --output."
        raise Refusal(Reason.STORAGE_NOT_WRITABLE, message) from None
    with lock:
        for _ in range(MAX_LOCK_TRIES):  # Retry, because `is_held` in another process takes the lock for a moment.
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.05)
        else:
            raise Refusal(Reason.FOLDER_IN_USE, f"Another rljob run is using {path}. Choose another --output.")
        (path / STOP_FILE).unlink(missing_ok=True)
        yield


def is_held(path: Path) -> bool | None:
    """Returns whether an `rljob run` has the lock now, or None if none has ever used the folder."""
    try:
        with (path / LOCK_FILE).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def request_stop(path: Path) -> None:
    """Asks the `rljob run` that has the lock to save and stop."""
    try:
        (path / STOP_FILE).touch()
    except OSError as error:
        raise Refusal(Reason.STORAGE_NOT_WRITABLE, f"{path} cannot be written to: {error.strerror}.") from None


def consume_stop_request(path: Path) -> bool:
    """Returns whether a stop has been requested, and clears the request."""
    with contextlib.suppress(OSError):
        (path / STOP_FILE).unlink()
        return True
    return False
