"""Every phase of a run has a name and a deadline."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from rljob.usercode import debugger
from rljob_api.base import seconds
from rljob_api.errors import Failure
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec

log = logging.getLogger(__name__)


class PhaseTimer:
    """A thread keeps the deadline, so it holds wherever the driver is stuck."""

    def __init__(self, spec: RLJobSpec, announce: Callable[[str], None], on_stall: Callable[[Failure], None]) -> None:
        self._timeouts, self._announce, self._on_stall = spec.timeouts, announce, on_stall
        self._current = ("Starting", "startup")
        self._last_progress = time.monotonic()
        self._closed = threading.Event()
        self.seconds: dict[str, float] = {}
        """Time spent in each phase since it was last cleared."""
        self._entered, self.stalled = time.monotonic(), False
        threading.Thread(target=self._watch, name="deadlines", daemon=True).start()

    def start(self, name: str) -> None:
        """Enters a phase of the start."""
        log.info("%s", name)
        self._enter(name, "startup")

    def enter(self, name: str) -> None:
        self._enter(name, "step")

    def progressed(self) -> None:
        self._last_progress = time.monotonic()

    def close(self) -> None:
        self._closed.set()

    def _enter(self, name: str, timeout: str) -> None:
        self.progressed()
        left, self._current = self._current[0], (name, timeout)
        self.seconds[left] = self.seconds.get(left, 0.0) + time.monotonic() - self._entered
        self._entered = time.monotonic()
        self._announce(name)

    def _watch(self) -> None:
        while not self._closed.wait(0.5):
            name, timeout = self._current
            limit = getattr(self._timeouts, timeout)
            if debugger.is_paused():
                self.progressed()
            elif time.monotonic() - self._last_progress > seconds(limit):
                message = f"{name} made no progress for {limit}. If it needs longer, raise spec.timeouts.{timeout}."
                self.stalled = True
                with contextlib.suppress(SystemExit):  # That is how an attempt in its caller's process ends.
                    self._on_stall(Failure(Reason.STALLED, message, final=False))
                return
