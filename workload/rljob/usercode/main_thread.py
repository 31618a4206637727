"""Runs users' code on the main thread, for a job in one process. The rest of the job runs on other threads.

Only the main thread can be interrupted when it hangs, and libraries such as math-verify set signal handlers, which
Python allows only there.
"""

import asyncio
import bdb
import contextlib
import functools
import queue
import random
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, InvalidStateError, wait
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from rljob_api.errors import Failure
from rljob_api.reasons import Reason

T = TypeVar("T")
INTERRUPT_SIGNAL = signal.SIGUSR2
# A terminal sends these to its whole process group.
TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGHUP)
POLL_SECONDS = 0.05


class Interrupted(BaseException):
    """Ends a call whose caller has given up on it. Users' `except Exception` lets it pass."""


@dataclass
class Call:
    executor: "MainThreadExecutor"
    function: Callable[[], Any]
    future: Future[Any]


class MainThread:
    """A queue of calls, which the main thread works through in `serve`. Enter it on the main thread."""

    current: ClassVar["MainThread | None"] = None

    def __init__(self) -> None:
        self.running: Call | None = None
        self._calls: queue.SimpleQueue[Call] = queue.SimpleQueue()
        self._quit: list[Call] = []
        self._closed = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._earlier_handler = signal.signal(INTERRUPT_SIGNAL, self._interrupt_if_abandoned)
        signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        self._earlier_wakeup = signal.set_wakeup_fd(self._wakeup.fileno())
        threading.Thread(target=self._relay_signals, args=[signals], daemon=True).start()
        MainThread.current = self
        return self

    def __exit__(self, *_: object) -> None:
        MainThread.current = None
        with self._lock:
            self._closed = True
            signal.signal(INTERRUPT_SIGNAL, self._earlier_handler)
        signal.set_wakeup_fd(self._earlier_wakeup)
        self._wakeup.close()
        while not self._calls.empty():
            _abandon(self._calls.get())
        for call in self._quit:
            _abandon(call)

    def executor(self) -> "MainThreadExecutor":
        return MainThreadExecutor(self)

    def serve(self, seconds: float) -> None:
        """Runs calls for about that long. Raises KeyboardInterrupt after Ctrl-C in a call, or a debugger's `quit`."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(queue.Empty), _outside_event_loop():
            while (left := deadline - time.monotonic()) > 0:
                self._run(self._calls.get(timeout=left))

    def serve_during(self, function: Callable[[], T]) -> T:
        """Runs the function on another thread, and serves calls until it returns."""
        result = start_thread(function)
        while not result.done():
            self.serve(POLL_SECONDS)
        return result.result()

    def enqueue(self, call: Call) -> None:
        with self._lock:
            if self._closed:
                _abandon(call)
            else:
                self._calls.put(call)

    def interrupt(self, call: Call) -> None:
        """Signals the main thread until the call has ended, since its code may catch even `Interrupted`."""
        while self.running is call:
            self._wake()
            wait([call.future], 2 * POLL_SECONDS)

    def _relay_signals(self, signals: socket.socket) -> None:
        """A call blocks the terminal's signals, so the main thread must be woken to run their handlers."""
        with signals:
            while numbers := signals.recv(64):
                if any(number in TERMINAL_SIGNALS for number in numbers):
                    self._wake()

    def _wake(self) -> None:
        with self._lock:
            if not self._closed:
                signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT_SIGNAL)

    def _interrupt_if_abandoned(self, *_: object) -> None:
        if self.running and self.running.executor.is_shut_down:
            raise Interrupted

    def _run(self, call: Call) -> None:
        if not call.future.set_running_or_notify_cancel():
            return
        try:
            with call.executor.own_random_state(), _terminal_signals_blocked():
                try:
                    self.running = call
                    self._interrupt_if_abandoned()
                    result = call.function()
                finally:
                    self.running = None
        except (KeyboardInterrupt, bdb.BdbQuit):
            self.running = None
            self._quit.append(call)  # It fails only once the job has ended, or it would count as a fault.
            raise KeyboardInterrupt from None
        except (Interrupted, SystemExit) as error:
            self.running = None
            call.future.set_exception(RuntimeError(f"the call was ended by {type(error).__name__}"))
        except Exception as error:
            call.future.set_exception(error)
        else:
            call.future.set_result(result)


class MainThreadExecutor(Executor):
    """Stands in for one process. Like a process, it has global random numbers of its own, and can be killed."""

    def __init__(self, main_thread: MainThread) -> None:
        self.is_shut_down = False
        self._main_thread = main_thread
        self._python_state = random.Random().getstate()
        self._numpy_state: Any = np.random.RandomState().get_state()

    @property
    def is_running(self) -> bool:
        call = self._main_thread.running
        return call is not None and call.executor is self

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        call = Call(self, functools.partial(function, *args, **kwargs), Future())
        self._main_thread.enqueue(call)
        return call.future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Interrupts the call that is running, and fails those that wait. It never blocks."""
        self.is_shut_down = True
        call = self._main_thread.running
        if call and call.executor is self:
            threading.Thread(target=self._main_thread.interrupt, args=[call], daemon=True).start()

    @contextlib.contextmanager
    def own_random_state(self) -> Iterator[None]:
        """An environment may seed the global generators in `reset`, and draw from them after another has run."""
        self._swap_random_state()
        try:
            yield
        finally:
            self._swap_random_state()

    def _swap_random_state(self) -> None:
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        random.setstate(self._python_state)
        np.random.set_state(self._numpy_state)
        self._python_state = python_state
        self._numpy_state = numpy_state


def _abandon(call: Call) -> None:
    with contextlib.suppress(InvalidStateError):  # Its caller has cancelled it.
        call.future.set_exception(Failure(Reason.TERMINATED, "The driver was told to end."))


def start_thread(function: Callable[[], T]) -> Future[T]:
    """Runs a part of the job on a daemon thread."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            with _terminal_signals_blocked():
                result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result


@contextlib.contextmanager
def _terminal_signals_blocked() -> Iterator[None]:
    """Child processes inherit this, so Ctrl-C ends neither vLLM nor a reward's subprocess before the step is saved."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, TERMINAL_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


@contextlib.contextmanager
def _outside_event_loop() -> Iterator[None]:
    """A notebook's cell runs inside an event loop, and users' code must be able to start one."""
    loop = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
