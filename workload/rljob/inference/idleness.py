"""Measures the fraction of time in which an engine has no request to work on."""

import contextlib
import time
from collections.abc import Callable, Iterator


class IdleTracker:
    """Tracks idle time over consecutive intervals. The first interval starts with the first request."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._active_requests = 0
        self._interval_start: float | None = None
        self._idle_since = 0.0
        self._idle_seconds = 0.0

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Counts the engine as busy within the context. Contexts may overlap."""
        if self._interval_start is None:
            self._interval_start = self._clock()
        elif self._active_requests == 0:
            self._idle_seconds += self._clock() - self._idle_since
        self._active_requests += 1
        try:
            yield
        finally:
            self._active_requests -= 1
            self._idle_since = self._clock()

    def pop_idle_fraction(self) -> float:
        """Returns the idle fraction of the current interval, and starts a new one. It is 1 before the first request."""
        if self._interval_start is None:
            return 1.0
        now = self._clock()
        elapsed = now - self._interval_start
        idle = self._idle_seconds
        if self._active_requests == 0:
            idle += now - self._idle_since
        self._interval_start = now
        self._idle_since = now
        self._idle_seconds = 0.0
        return min(idle / elapsed, 1.0) if elapsed else 0.0
