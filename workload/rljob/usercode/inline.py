"""Runs a user's object on this process's main thread, where `print` and `breakpoint()` reach the terminal."""

import asyncio
import bdb
import site
import threading
import time
from typing import Any

from rljob.usercode import debugger, imports, wire
from rljob.usercode.base import CodeLocation, UserCodeError, timeout_error
from rljob.usercode.main_thread import MainThread
from rljob.usercode.tracebacks import format_user_line, frames_of_thread
from rljob.usercode.user_object import UserObject, awaited_frames, describe_user_error
from rljob_api.base import Json

POLL_SECONDS = 0.25


class InlineProcess:
    """A `UserCodeProcess` without a subprocess. Its calls queue for the main thread, with all other user code."""

    def __init__(self, user_object: UserObject, folder: str | None) -> None:
        assert MainThread.current
        self.alive = True
        self._executor = MainThread.current.executor()
        self._user_object = user_object
        self._folder = folder
        self._running_since: float | None = None

    async def call(self, method: str, timeout: float, **arguments: Any) -> Any:
        """Calls a method of the adapter. Time spent queued or paused in a debugger does not count toward `timeout`."""
        self._running_since = None
        result = asyncio.wrap_future(self._executor.submit(self._run_call, method, wire.round_trip(arguments)))
        try:
            while True:
                finished, _ = await asyncio.wait([result], timeout=POLL_SECONDS)
                if finished:
                    break
                self._raise_if_timed_out(timeout)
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

    def _run_call(self, method: str, arguments: Json) -> Any:
        """Runs one call on the main thread, and converts its errors as a subprocess would."""
        self._running_since = time.monotonic()
        try:
            with imports.folder_first(self._folder):
                return wire.round_trip(self._user_object.call(method, arguments))
        except bdb.BdbQuit:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            raise UserCodeError(describe_user_error(error, self._folder), type(error).__name__) from None

    def _raise_if_timed_out(self, timeout: float) -> None:
        if self._running_since is None or not self._executor.is_running:
            return
        if debugger.is_paused():
            self._running_since = time.monotonic()
        elif time.monotonic() - self._running_since > timeout:
            user_line = format_user_line([*awaited_frames(), *frames_of_thread(threading.main_thread())], self._folder)
            raise timeout_error(timeout, user_line)


class InlineLoader:
    """The in-process counterpart of `ForkServer`.

    Each `start` wraps the user's object in a new adapter. The object's module is imported once, and shared by all.
    """

    def __init__(self, name: str, adapter: str, settings: Json, location: CodeLocation, import_timeout: float) -> None:
        self._name = name
        self._adapter = adapter
        self._settings = settings
        self._folder = str(location.folder) if location.folder else None
        self._import_timeout = import_timeout
        if location.packages:
            site.addsitedir(str(location.packages))

    async def start(self) -> InlineProcess:
        user_object = UserObject(self._name, self._adapter, wire.round_trip(self._settings), self._folder)
        process = InlineProcess(user_object, self._folder)
        await process.call("load", self._import_timeout)
        return process

    def close(self) -> None:
        """Does nothing, since there is no parent process to kill."""
