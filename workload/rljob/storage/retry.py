"""Retries failed storage operations within the current attempt.

Restarting the job would not fix the storage, and would lose the steps since the last checkpoint.
"""

import logging
import threading
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from rljob.storage.backend import StorageError

log = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")
INITIAL_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 5.0


class RetryPolicy:
    """Retries a function that raises `StorageError`, with exponential backoff. Several threads may share one policy.

    Args:
        timeout: How many seconds to keep retrying after a call's first error. With 0, nothing is retried.
        on_error: Called with every error that will be retried, and with None once no call is retrying any more.
    """

    def __init__(self, timeout: float = 0, on_error: Callable[[StorageError | None], None] = lambda _: None) -> None:
        self._timeout = timeout
        self._on_error = on_error
        self._retrying_calls: set[object] = set()
        self._lock = threading.Lock()

    def __call__(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Returns `function(*args, **kwargs)`, or raises its last `StorageError` after the timeout."""
        call_id = object()
        failing_since = None
        backoff = INITIAL_BACKOFF_SECONDS
        try:
            while True:
                try:
                    return function(*args, **kwargs)
                except StorageError as error:
                    failing_since = failing_since or time.monotonic()
                    if time.monotonic() - failing_since >= self._timeout:
                        raise
                    self._report_retrying(call_id, error)
                time.sleep(backoff)
                backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)
        finally:
            if call_id in self._retrying_calls:
                self._report_finished(call_id)

    def _report_retrying(self, call_id: object, error: StorageError) -> None:
        with self._lock:
            if not self._retrying_calls:
                log.warning("Waiting for the storage. %s", error.message)
            self._retrying_calls.add(call_id)
            self._on_error(error)

    def _report_finished(self, call_id: object) -> None:
        with self._lock:
            self._retrying_calls.discard(call_id)
            if not self._retrying_calls:
                self._on_error(None)
