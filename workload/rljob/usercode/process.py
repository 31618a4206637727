"""The processes that run users' code. The first imports it once, and forks the others on request.

Forking makes a new process cost milliseconds, so every call in flight can have one of its own.
"""

import asyncio
import contextlib
import ctypes
import faulthandler
import fcntl
import importlib
import inspect
import os
import signal
import site
import socket
import stat
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rljob.usercode import wire
from rljob.usercode.tracebacks import users_line
from rljob_api import redaction

PR_SET_PDEATHSIG = 1
# One loop serves every call, since a client made in one call may be used in the next.
_RUNNER = asyncio.Runner()
_awaited: list[Any] = []


class Subject:
    """A user's object, behind the adapter that knows how to call its kind."""

    def __init__(self, name: str, adapter: str, settings: dict[str, Any], folder: str | None) -> None:
        self._name, self._adapter_name, self._settings, self._folder = name, adapter, settings, folder
        self._adapter: Any = None

    def load(self) -> None:
        if self._adapter:
            return
        settings = dict(self._settings)
        if "config" in settings:
            settings["config"] = redaction.revealed(settings["config"])
        self._adapter = find(self._adapter_name)(find(self._name), **settings)

    def call(self, method: str, arguments: dict[str, Any]) -> Any:
        return self.load() if method == "load" else getattr(self._adapter, method)(**arguments)

    def answer(self, action: Callable[..., Any], *arguments: Any) -> bytes:
        try:
            return wire.pack({"value": action(*arguments)})
        except BaseException as error:  # Even sys.exit() is only this call's fault.
            return wire.pack({"error": explain(error, self._folder), "kind": type(error).__name__})


def explain(error: BaseException, folder: str | None) -> str:
    """With the user's line. It reads on from the object's name."""
    frames = [(frame.filename, frame.lineno or 0, frame.name) for frame in traceback.extract_tb(error.__traceback__)]
    where = "" if isinstance(error, Misuse) else users_line(reversed(frames), folder)
    text = str(error) if isinstance(error, Misuse) else f"raised {type(error).__name__}: {error}"
    return redaction.hide(text)[:2000] + where


class Misuse(Exception):
    """The user's object does not keep to its interface. The message reads on from the object's name."""


class NoSuchModule(Misuse):
    pass


def find(name: str) -> Any:
    module, _, path = name.partition(":")
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name and f"{module}.".startswith(f"{error.name}."):
            raise NoSuchModule(f"cannot be imported: there is no module {error.name}") from None
        raise
    for attribute in path.split("."):
        if not hasattr(found, attribute):
            raise Misuse(f"cannot be imported: {getattr(found, '__file__', None) or module} has no {attribute}")
        found = getattr(found, attribute)
    return found


def finish(result: Any) -> Any:
    """The value of a call that may be async. Plain code runs outside any loop, so it may start one."""
    if not inspect.iscoroutine(result):
        return result
    _awaited[:] = [result]
    try:
        return _RUNNER.run(result)
    finally:
        for task in asyncio.all_tasks(_RUNNER.get_loop()):
            if task.get_coro() is result:  # It was interrupted, and would go on during the next call.
                task.cancel()
        _awaited.clear()


def awaited_frames() -> list[tuple[str, int, str]]:
    """The frames of the call's coroutines, innermost first. One that waits is on no thread's stack."""
    frames: list[tuple[str, int, str]] = []
    awaited = _awaited[-1] if _awaited else None
    while frame := getattr(awaited, "cr_frame", None):
        frames.insert(0, (frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        awaited = getattr(awaited, "cr_await", None)
    return frames


def make_importable(folder: str | None, packages: str | None) -> None:
    if packages:
        sys.path.insert(0, packages)
        site.addsitedir(packages)
    if folder:
        sys.path.insert(0, folder)


def main() -> None:
    descriptor, dumps = sys.argv[1:]
    sys.stdout, sys.stderr = redaction.Hiding(sys.stdout), redaction.Hiding(sys.stderr)
    control = socket.socket(fileno=int(descriptor))
    control.set_inheritable(False)
    _prepare(Path(dumps))
    with control.makefile("rb") as stream:
        start = wire.read(stream)
    make_importable(start["folder"], start["packages"])
    subject = Subject(start["name"], start["adapter"], start["settings"], start["folder"])
    control.sendall(subject.answer(_preload, subject, start["preload"]))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        if os.fork() == 0:
            try:
                control.close()
                os.setsid()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _prepare(Path(dumps))
                _serve(subject, socket.socket(fileno=descriptors[0]))
            finally:
                os._exit(0)
        os.close(descriptors[0])
    os._exit(0)


def _preload(subject: Subject, wanted: bool) -> bool:
    """Whether this process can be forked. Copies would lack its threads, and share its files and connections."""
    before = _stateful_descriptors()
    if wanted:
        subject.load()
    return threading.active_count() == 1 and _stateful_descriptors() <= before


def _stateful_descriptors() -> set[int]:
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # That of the listing itself is closed by now.
            is_log = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND
            if not is_log and not stat.S_ISCHR(os.fstat(descriptor).st_mode):
                found.add(descriptor)
    return found


def _dump_awaits(dump: int) -> None:
    lines = [f'File "{file}", line {line} in {name}\n' for file, line, name in awaited_frames()]
    os.write(dump, "".join(lines).encode(errors="replace"))


def _prepare(dumps: Path) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    dump = os.open(dumps / str(os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    faulthandler.enable(dump, all_threads=False)
    faulthandler.unregister(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, lambda *_: _dump_awaits(dump))
    faulthandler.register(signal.SIGUSR1, dump, all_threads=False, chain=True)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()  # Or every fork would draw the same numbers.


def _serve(subject: Subject, connection: socket.socket) -> None:
    connection.set_inheritable(False)
    connection.sendall(wire.pack({"value": os.getpid()}))
    with connection.makefile("rb") as stream, contextlib.suppress(EOFError):
        while True:
            connection.sendall(subject.answer(subject.call, *wire.read(stream)))
