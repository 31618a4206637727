"""A pool of processes that serve calls to one user object."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

from rljob.usercode.base import CodeLocation, UserCodeError, UserCodeProcess
from rljob.usercode.forking import ForkServer
from rljob.usercode.inline import InlineLoader
from rljob_api.base import Json


class UserCodePool:
    """Runs calls to one user object, such as a reward function, in up to `size` processes that start on demand.

    A process is killed if its call hangs, and replaced if it crashes or leaks memory.

    `name` identifies the object and `adapter` a class, both as "module:attribute". Each process wraps the object as
    `adapter(object, **settings)`, and calls go to the adapter's methods.
    """

    def __init__(
        self, name: str, adapter: str, settings: Json, location: CodeLocation, size: int, import_timeout: float
    ) -> None:
        launcher_class = InlineLoader if location.in_process else ForkServer
        self._launcher = launcher_class(name, adapter, settings, location, import_timeout)
        self._load_error: UserCodeError | None = None
        self._load_failed_at = 0.0
        self._slots = asyncio.Semaphore(size)
        self._start_lock = asyncio.Lock()
        self._idle: list[UserCodeProcess] = []

    @contextlib.asynccontextmanager
    async def acquire(self) -> AsyncIterator[UserCodeProcess]:
        """Acquires a process for the caller's exclusive use, and waits if all are busy."""
        requested_at = time.monotonic()
        async with self._slots:
            process = await self._reuse_or_start(requested_at)
            try:
                yield process
            finally:
                if process.alive and not process.has_leaked():
                    self._idle.append(process)
                else:
                    process.kill()

    async def call(self, method: str, timeout: float, **arguments: Any) -> Any:
        """Calls a method of the adapter in any available process. Raises `UserCodeError` if the call fails."""
        async with self.acquire() as process:
            return await process.call(method, timeout, **arguments)

    async def call_idle(self, method: str, timeout: float) -> None:
        """Calls a cleanup method in every idle process, and ignores errors."""
        await asyncio.gather(*(process.call(method, timeout) for process in self._idle), return_exceptions=True)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().kill()
        self._launcher.close()

    async def _reuse_or_start(self, requested_at: float) -> UserCodeProcess:
        if process := self._pop_idle():
            return process
        async with self._start_lock:
            # Callers that were waiting during a failed import get its error. Otherwise each of them would repeat the
            # import, and wait for it to hang again.
            if self._load_error and self._load_failed_at > requested_at:
                raise self._load_error
            try:
                return self._pop_idle() or await self._launcher.start()
            except UserCodeError as error:
                if error.kind not in ("Misuse", "NoSuchModule"):
                    error = UserCodeError(f"cannot be loaded: its import {error}", error.kind)
                self._load_error = error
                self._load_failed_at = time.monotonic()
                raise error from None

    def _pop_idle(self) -> UserCodeProcess | None:
        """Returns an idle process, if there is one, and discards those that died while idle."""
        while self._idle:
            process = self._idle.pop()
            if process.is_running():
                return process
            process.kill()
        return None
