"""Runs a user's object on this process's main thread, where `print` and `breakpoint()` reach the terminal."""

import asyncio
import bdb
import site
import threading
import time
from typing import Any

from rljob.usercode import debugger, imports, wire
from rljob.usercode.base import CodeLocation, UserCodeError
from rljob.usercode.main_thread import MainThread
from rljob.usercode.process import Subject, awaited_frames, explain
from rljob.usercode.tracebacks import frames_of_thread, users_line
from rljob_api.base import Json

POLL_SECONDS = 0.25


class InlineProcess:
    """Stands in for a process. Its calls take turns with all other users' code."""

    def __init__(self, subject: Subject, folder: str | None) -> None:
        assert MainThread.current
        self.alive = True
        self._executor = MainThread.current.executor()
        self._subject = subject
        self._folder = folder
        self._running_since: float | None = None

    async def call(self, method: str, timeout: float, **arguments: Any) -> Any:
        """The timeout counts neither the wait for its turn nor a pause in a debugger."""
        self._running_since = None
        result = asyncio.wrap_future(self._executor.submit(self._call, method, wire.copy(arguments)))
        try:
            while not (await asyncio.wait([result], timeout=POLL_SECONDS))[0]:
                self._require_within(timeout)
        except (UserCodeError, asyncio.CancelledError):
            result.cancel()
            self.kill()
            raise
        return result.result()

    def is_running(self) -> bool:
        return self.alive

    def has_leaked(self) -> bool:
        return False

    def kill(self) -> None:
        self.alive = False
        self._executor.shutdown(wait=False)

    def _call(self, method: str, arguments: Json) -> Any:
        self._running_since = time.monotonic()
        try:
            with imports.folder_first(self._folder):
                return wire.copy(self._subject.call(method, arguments))
        except bdb.BdbQuit:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            raise UserCodeError(explain(error, self._folder), type(error).__name__) from None

    def _require_within(self, timeout: float) -> None:
        if self._running_since is None or not self._executor.is_running:
            return
        if debugger.is_paused():
            self._running_since = time.monotonic()
        elif time.monotonic() - self._running_since > timeout:
            where = users_line([*awaited_frames(), *frames_of_thread(threading.main_thread())], self._folder)
            raise UserCodeError(f"did not return within {timeout:g}s{where and ', and stood'}{where}", "Timeout")


class InlineLoader:
    """Wraps the object in a new adapter for each `start`. All of them share its module."""

    def __init__(self, name: str, adapter: str, settings: Json, home: CodeLocation, import_timeout: float) -> None:
        self._name = name
        self._adapter = adapter
        self._settings = settings
        self._folder = str(home.folder) if home.folder else None
        self._import_timeout = import_timeout
        if home.packages:
            site.addsitedir(str(home.packages))

    async def start(self) -> InlineProcess:
        subject = Subject(self._name, self._adapter, wire.copy(self._settings), self._folder)
        process = InlineProcess(subject, self._folder)
        await process.call("load", self._import_timeout)
        return process

    def close(self) -> None:
        """It has no process to end."""
