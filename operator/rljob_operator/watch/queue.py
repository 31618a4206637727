"""Jobs that wait for a look. Each is queued once however much news it has, and is never looked at twice at a time."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from rljob_operator import metrics
from rljob_operator.watch.store import Key

log = logging.getLogger(__name__)
LONGEST_RETRY_SECONDS = 30


class WorkQueue:
    def __init__(self) -> None:
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._due: set[Key] = set()
        self._busy: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._failures: dict[Key, int] = {}

    def add(self, key: Key) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if key not in self._due and key not in self._busy:
            self._ready.put_nowait(key)
        self._due.add(key)

    def add_after(self, key: Key, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        if timer := self._timers.get(key):
            if timer.when() <= loop.time() + seconds:
                return
            timer.cancel()
        self._timers[key] = loop.call_later(seconds, self.add, key)

    async def work(self, reconcile: Callable[[Key], Awaitable[None]]) -> None:
        while True:
            key = await self._ready.get()
            self._due.remove(key)
            self._busy.add(key)
            try:
                with metrics.RECONCILE_SECONDS.time():
                    await reconcile(key)
                self._failures.pop(key, None)
            except Exception:  # One job's trouble must not stop the others.
                metrics.RECONCILE_ERRORS.inc()
                self._failures[key] = min(self._failures.get(key, 0) + 1, 10)
                log.exception("Could not reconcile the job with UID %s in %s", key[1], key[0])
                self.add_after(key, min(2 ** self._failures[key] / 4, LONGEST_RETRY_SECONDS))
            finally:
                self._busy.remove(key)
                if key in self._due:
                    self._ready.put_nowait(key)
