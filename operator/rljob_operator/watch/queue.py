"""Jobs that wait for a look. Each is queued once however much news it has, and is never looked at twice at a time."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable

from rljob_operator import metrics
from rljob_operator.watch.store import Key

log = logging.getLogger(__name__)
LONGEST_RETRY_SECONDS, YIELD_SECONDS = 30, 60


class WorkQueue:
    def __init__(self) -> None:
        self._ready: asyncio.PriorityQueue[tuple[float, Key]] = asyncio.PriorityQueue()
        self._due: dict[Key, float] = {}
        """Each one's place in the line. An entry of `_ready` with another has been overtaken."""
        self._busy: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._failures: dict[Key, int] = {}

    def add(self, key: Key, urgent: bool = True) -> None:
        """Among a crowd, what is not urgent lets pass all that comes within the next minute."""
        if urgent and (timer := self._timers.pop(key, None)):
            timer.cancel()
        if (place := time.monotonic() + YIELD_SECONDS * (not urgent)) < self._due.get(key, math.inf):
            self._due[key] = place
            if key not in self._busy:
                self._ready.put_nowait((place, key))

    def add_after(self, key: Key, seconds: float, urgent: bool = True) -> None:
        loop = asyncio.get_running_loop()
        if timer := self._timers.get(key):
            if timer.when() <= loop.time() + seconds:
                return
            timer.cancel()
        self._timers[key] = loop.call_later(seconds, self._ring, key, urgent)

    def _ring(self, key: Key, urgent: bool) -> None:
        del self._timers[key]
        self.add(key, urgent)

    async def work(self, reconcile: Callable[[Key], Awaitable[None]]) -> None:
        while True:
            place, key = await self._ready.get()
            if self._due.get(key) != place or key in self._busy:
                continue
            del self._due[key]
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
                    self._ready.put_nowait((self._due[key], key))
