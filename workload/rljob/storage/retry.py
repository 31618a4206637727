"""Waits for storage that fails. A restart would mend nothing, and would lose the steps since the last checkpoint."""

import logging
import threading
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from rljob.storage.backend import StorageError

log = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 5.0


class RetryPolicy:
    def __init__(self, seconds: float = 0, tell: Callable[[StorageError | None], None] = lambda _: None) -> None:
        """`tell` hears of every try that fails, and of None once nothing waits any more."""
        self.seconds, self._tell = seconds, tell
        self._waiting: set[object] = set()
        self._lock = threading.Lock()

    def __call__(self, action: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
        since, pause, ticket = None, FIRST_PAUSE, object()
        try:
            while True:
                try:
                    return action(*arguments, **options)
                except StorageError as trouble:
                    since = since or time.monotonic()
                    if time.monotonic() - since >= self.seconds:
                        raise
                    self._note(ticket, trouble)
                time.sleep(pause)
                pause = min(2 * pause, LONGEST_PAUSE)
        finally:
            if ticket in self._waiting:
                self._note(ticket, None)

    def _note(self, ticket: object, trouble: StorageError | None) -> None:
        with self._lock:
            if trouble and not self._waiting:
                log.warning("Waiting for the storage. %s", trouble.message)
            (self._waiting.add if trouble else self._waiting.discard)(ticket)
            if trouble or not self._waiting:
                self._tell(trouble)
