"""Turns the signals that would end `rljob run` into requests to stop."""

import os
import signal
from typing import Any, Self

from rljob.usercode.main_thread import MainThread


class Interrupts:
    """Counts Ctrl-C, SIGTERM and SIGHUP while it is entered. The first asks to save and stop, the second to quit."""

    def __init__(self) -> None:
        self.count = 0
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        for number in (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
            self._earlier[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGHUP:  # The terminal is gone, and a shell may say so twice.
            for descriptor in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            del self._earlier[signal.SIGHUP]
        self.count += 1
        if self.count > 1 and MainThread.current and MainThread.current.running:
            raise KeyboardInterrupt  # Nothing reads the count while users' code has the main thread.
