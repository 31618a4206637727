"""Turns the signals that would end `rljob run` into requests to stop."""

import os
import signal
from typing import Any, Self

from rljob.usercode.main_thread import MainThread


class InterruptCounter:
    """A context manager that counts SIGINT, SIGTERM and SIGHUP signals in `count`.

    The first signal asks the run to save and stop, and the second asks it to quit at once.
    """

    def __init__(self) -> None:
        self.count = 0
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        signal_numbers = [signal.SIGINT, signal.SIGTERM]
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        if not under_nohup:
            signal_numbers.append(signal.SIGHUP)
        for signal_number in signal_numbers:
            self._previous_handlers[signal_number] = signal.signal(signal_number, self._handle_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)

    def _handle_signal(self, signal_number: int, _: object) -> None:
        if signal_number == signal.SIGHUP:
            # The terminal is gone, so discard all output. Ignore further SIGHUPs, because a shell may send two.
            for descriptor in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            del self._previous_handlers[signal.SIGHUP]
        self.count += 1
        if self.count > 1 and MainThread.current and MainThread.current.running:
            raise KeyboardInterrupt  # Nothing polls the count while user code is running on the main thread.
