"""Calls one object of a user's, in copies that are killed if it hangs and replaced if it crashes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

from rljob.usercode.base import CodeLocation, Process, UserCodeError
from rljob.usercode.forking import ForkServer
from rljob.usercode.inline import InlineLoader
from rljob_api.base import Json


class UserCodePool:
    """`adapter` names the class that wraps the object inside each process, and is given `settings`.

    Calls go to its methods.
    """

    def __init__(
        self, name: str, adapter: str, settings: Json, home: CodeLocation, size: int, import_timeout: float
    ) -> None:
        source_class = InlineLoader if home.in_process else ForkServer
        self._source = source_class(name, adapter, settings, home, import_timeout)
        self._failed: tuple[float, UserCodeError] | None = None
        self._room = asyncio.Semaphore(size)
        self._starting = asyncio.Lock()
        self._idle: list[Process] = []

    @contextlib.asynccontextmanager
    async def process(self) -> AsyncIterator[Process]:
        """A process for the caller alone."""
        asked = time.monotonic()
        async with self._room:
            process = await self._take(asked)
            try:
                yield process
            finally:
                if process.alive and not process.has_leaked():
                    self._idle.append(process)
                else:
                    process.kill()

    async def call(self, method: str, timeout: float, **arguments: Any) -> Any:
        async with self.process() as process:
            return await process.call(method, timeout, **arguments)

    async def tell_idle(self, method: str, timeout: float) -> None:
        """Errors are ignored: this is for tidying up."""
        await asyncio.gather(*(process.call(method, timeout) for process in self._idle), return_exceptions=True)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().kill()
        self._source.close()

    async def _take(self, asked: float) -> Process:
        if process := self._take_idle():
            return process
        async with self._starting:
            # Those who waited for an import share its failure, or each would wait for it to hang again.
            if self._failed and self._failed[0] > asked:
                raise self._failed[1]
            try:
                return self._take_idle() or await self._source.start()
            except UserCodeError as error:
                if error.kind not in ("Misuse", "NoSuchModule"):
                    error = UserCodeError(f"cannot be loaded: its import {error}", error.kind)
                self._failed = (time.monotonic(), error)
                raise error from None

    def _take_idle(self) -> Process | None:
        while self._idle:
            if (process := self._idle.pop()).is_running():
                return process
            process.kill()
        return None
