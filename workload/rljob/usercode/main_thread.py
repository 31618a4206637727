"""Runs user code on the main thread, for an in-process job. The rest of the job runs on other threads.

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
from multiprocessing import resource_tracker
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from rljob_api.errors import Failure
from rljob_api.reasons import Reason

T = TypeVar("T")
INTERRUPT_SIGNAL = signal.SIGUSR2
# A terminal sends these signals to its whole foreground process group.
TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGHUP)
POLL_SECONDS = 0.05


class Interrupted(BaseException):
    """Raised inside a call that its caller has abandoned. An `except Exception` in user code does not catch it."""


@dataclass
class QueuedCall:
    """A function that was submitted to the main thread, and the future for its result."""

    executor: "MainThreadExecutor"
    function: Callable[[], Any]
    future: Future[Any]


class MainThread:
    """A queue of calls that the main thread runs in `serve`. Use it as a context manager, on the main thread."""

    current: ClassVar["MainThread | None"] = None
    """The instance whose context is active, if any."""

    def __init__(self) -> None:
        self.running: QueuedCall | None = None
        self._calls: queue.SimpleQueue[QueuedCall] = queue.SimpleQueue()
        self._quit_calls: list[QueuedCall] = []
        self._closed = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._previous_handler = signal.signal(INTERRUPT_SIGNAL, self._interrupt_if_abandoned)
        signal_reader, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        self._previous_wakeup_fd = signal.set_wakeup_fd(self._wakeup.fileno())
        threading.Thread(target=self._relay_signals, args=[signal_reader], daemon=True).start()
        # In some versions of Python, such as 3.11, the first use of multiprocessing's spawn leaves SIGINT unblocked on
        # its thread. That thread's children, such as vLLM's core, would then get Ctrl-C.
        self._previous_tracker_signals = _swap_tracker_signals((signal.SIGTERM,))
        MainThread.current = self
        return self

    def __exit__(self, *_: object) -> None:
        MainThread.current = None
        _swap_tracker_signals(self._previous_tracker_signals)
        with self._lock:
            self._closed = True
            signal.signal(INTERRUPT_SIGNAL, self._previous_handler)
        signal.set_wakeup_fd(self._previous_wakeup_fd)
        self._wakeup.close()
        while not self._calls.empty():
            _fail_as_terminated(self._calls.get())
        for call in self._quit_calls:
            _fail_as_terminated(call)

    def executor(self) -> "MainThreadExecutor":
        return MainThreadExecutor(self)

    def serve(self, seconds: float) -> None:
        """Runs queued calls for about `seconds`.

        Raises KeyboardInterrupt if a call was ended by Ctrl-C or by a debugger's `quit` command.
        """
        deadline = time.monotonic() + seconds
        with contextlib.suppress(queue.Empty), _outside_event_loop():
            while (remaining := deadline - time.monotonic()) > 0:
                self._run(self._calls.get(timeout=remaining))

    def serve_during(self, function: Callable[[], T]) -> T:
        """Runs `function` on another thread, serves calls until it finishes, and returns its result."""
        result = start_thread(function)
        while not result.done():
            self.serve(POLL_SECONDS)
        return result.result()

    def enqueue(self, call: QueuedCall) -> None:
        """Queues a call, or fails it at once if the context has already exited."""
        with self._lock:
            if self._closed:
                _fail_as_terminated(call)
            else:
                self._calls.put(call)

    def interrupt(self, call: QueuedCall) -> None:
        """Signals the main thread repeatedly until the call ends, since user code may catch even `Interrupted`."""
        while self.running is call:
            self._wake()
            wait([call.future], 2 * POLL_SECONDS)

    def _relay_signals(self, signal_reader: socket.socket) -> None:
        """Wakes the main thread whenever a terminal signal arrives, so that it runs the signal's Python handler.

        The signal cannot wake it directly, because terminal signals are blocked on the main thread during a call.
        """
        with signal_reader:
            while signal_numbers := signal_reader.recv(64):
                if any(number in TERMINAL_SIGNALS for number in signal_numbers):
                    self._wake()

    def _wake(self) -> None:
        with self._lock:
            if not self._closed:
                signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT_SIGNAL)

    def _interrupt_if_abandoned(self, *_: object) -> None:
        if self.running and self.running.executor.is_shut_down:
            raise Interrupted

    def _run(self, call: QueuedCall) -> None:
        if not call.future.set_running_or_notify_cancel():
            return
        try:
            with call.executor.private_random_state(), _terminal_signals_blocked():
                try:
                    self.running = call
                    self._interrupt_if_abandoned()
                    result = call.function()
                finally:
                    self.running = None
        except (KeyboardInterrupt, bdb.BdbQuit):
            self.running = None
            # The call's future fails only in __exit__, after the job has ended. Failing it now would count as a fault.
            self._quit_calls.append(call)
            raise KeyboardInterrupt from None
        except (Interrupted, SystemExit) as error:
            self.running = None
            call.future.set_exception(RuntimeError(f"the call was ended by {type(error).__name__}"))
        except Exception as error:
            call.future.set_exception(error)
        else:
            call.future.set_result(result)


class MainThreadExecutor(Executor):
    """An executor that runs calls on the main thread, as the in-process substitute for one subprocess.

    Like a subprocess, it has its own state of the global random number generators, and it can be killed.
    """

    def __init__(self, main_thread: MainThread) -> None:
        self.is_shut_down = False
        self._main_thread = main_thread
        self._python_state = random.Random().getstate()
        self._numpy_state: Any = np.random.RandomState().get_state()

    @property
    def is_running(self) -> bool:
        """Whether the main thread is currently running one of this executor's calls."""
        call = self._main_thread.running
        return call is not None and call.executor is self

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        call = QueuedCall(self, functools.partial(function, *args, **kwargs), Future())
        self._main_thread.enqueue(call)
        return call.future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Interrupts this executor's running call, and makes its queued calls fail. Never blocks."""
        self.is_shut_down = True
        call = self._main_thread.running
        if call and call.executor is self:
            threading.Thread(target=self._main_thread.interrupt, args=[call], daemon=True).start()

    @contextlib.contextmanager
    def private_random_state(self) -> Iterator[None]:
        """Swaps in this executor's state of Python's and NumPy's global random number generators.

        An environment may seed them in `reset`, and draw from them again after another environment has run.
        """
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


def _swap_tracker_signals(signals: tuple[int, ...]) -> tuple[int, ...]:
    """Sets the signals that multiprocessing blocks while it starts its resource tracker. Returns the previous ones."""
    tracker_module: Any = resource_tracker
    previous: tuple[int, ...] = tracker_module._IGNORED_SIGNALS
    tracker_module._IGNORED_SIGNALS = signals
    return previous


def _fail_as_terminated(call: QueuedCall) -> None:
    with contextlib.suppress(InvalidStateError):  # The caller has already cancelled the future.
        call.future.set_exception(Failure(Reason.TERMINATED, "The driver was told to end."))


def start_thread(function: Callable[[], T]) -> Future[T]:
    """Runs `function` on a daemon thread with terminal signals blocked, and returns a future for its result."""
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
    """Blocks the terminal's signals on the current thread.

    Child processes inherit the mask, so Ctrl-C kills neither vLLM nor a reward's subprocess before the step is saved.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, TERMINAL_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextlib.contextmanager
def _outside_event_loop() -> Iterator[None]:
    """Hides the running event loop, so that user code can start its own. A notebook cell always runs inside one."""
    loop = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
