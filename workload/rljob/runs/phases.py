"""Tracks what the driver is doing, and detects when that has stalled.

A phase here is one activity of the driver, such as Sampling or Saving. It is not the job's status.phase, which stays
Running throughout training.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from rljob.usercode import debugger
from rljob_api.base import parse_duration
from rljob_api.errors import Failure
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec

log = logging.getLogger(__name__)
POLL_SECONDS = 0.5


class PhaseTimer:
    """Times an attempt's phases, and calls `on_stall` once a phase has made no progress within the stall timeout.

    That timeout is spec.timeouts.startup or spec.timeouts.step, depending on the phase. A separate thread checks it,
    so it applies wherever the driver is stuck. `on_enter` receives the name of each new phase.
    """

    def __init__(self, spec: RLJobSpec, on_enter: Callable[[str], None], on_stall: Callable[[Failure], None]) -> None:
        self._timeouts = spec.timeouts
        self._on_enter = on_enter
        self._on_stall = on_stall
        # The phase's name and its field of spec.timeouts. As one tuple, the watching thread reads them together.
        self._current = ("Starting", "startup")
        self._last_progress_time = time.monotonic()
        self._phase_start_time = time.monotonic()
        self._closed = threading.Event()
        self.seconds: dict[str, float] = {}
        """The time spent in each phase since this dictionary was last cleared."""
        self.stalled = False
        threading.Thread(target=self._watch, name="deadlines", daemon=True).start()

    def enter_startup(self, name: str) -> None:
        """Enters and logs a phase whose stall timeout is spec.timeouts.startup."""
        log.info("%s", name)
        self._enter(name, "startup")

    def enter(self, name: str) -> None:
        """Enters a phase whose stall timeout is spec.timeouts.step."""
        self._enter(name, "step")

    def mark_progress(self) -> None:
        """Restarts the stall timeout."""
        self._last_progress_time = time.monotonic()

    def close(self) -> None:
        """Stops checking the timeout."""
        self._closed.set()

    def _enter(self, name: str, timeout_field: str) -> None:
        self.mark_progress()
        previous, _ = self._current
        self._current = (name, timeout_field)
        self.seconds[previous] = self.seconds.get(previous, 0.0) + time.monotonic() - self._phase_start_time
        self._phase_start_time = time.monotonic()
        self._on_enter(name)

    def _watch(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            name, timeout_field = self._current
            timeout = getattr(self._timeouts, timeout_field)
            if debugger.is_paused():
                self.mark_progress()
            elif time.monotonic() - self._last_progress_time > parse_duration(timeout):
                message = (
                    f"{name} made no progress for {timeout}. If it needs longer, raise spec.timeouts.{timeout_field}."
                )
                self.stalled = True
                with contextlib.suppress(SystemExit):  # An in-process attempt ends by raising SystemExit.
                    self._on_stall(Failure(Reason.STALLED, message, final=False))
                return
