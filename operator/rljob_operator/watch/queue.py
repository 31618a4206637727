"""The queue of jobs or sweeps that wait to be reconciled."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable

from rljob_operator import metrics
from rljob_operator.watch.store import ObjectKey

log = logging.getLogger(__name__)
MAX_RETRY_SECONDS = 30
# A key that is not urgent is ordered as if it had been added this much later.
LOW_PRIORITY_OFFSET_SECONDS = 60


class WorkQueue:
    """A work queue like client-go's: a key is queued at most once, and never processed by two workers at a time."""

    def __init__(self) -> None:
        self._ready: asyncio.PriorityQueue[tuple[float, ObjectKey]] = asyncio.PriorityQueue()
        self._priorities: dict[ObjectKey, float] = {}
        """The priority of each queued key, lowest first. An entry in `_ready` with another priority is outdated."""
        self._processing: set[ObjectKey] = set()
        self._timers: dict[ObjectKey, asyncio.TimerHandle] = {}
        self._failures: dict[ObjectKey, int] = {}

    def add(self, key: ObjectKey, urgent: bool = True) -> None:
        """Queues the key. Under load, one that is not urgent is overtaken by the urgent keys of the next minute."""
        if urgent and key in self._timers:
            self._timers.pop(key).cancel()
        priority = time.monotonic() + (0 if urgent else LOW_PRIORITY_OFFSET_SECONDS)
        if priority < self._priorities.get(key, math.inf):
            self._priorities[key] = priority
            if key not in self._processing:
                self._ready.put_nowait((priority, key))

    def add_after(self, key: ObjectKey, seconds: float, *, urgent: bool = True) -> None:
        """Queues the key after a delay, unless it already has a timer that fires sooner."""
        loop = asyncio.get_running_loop()
        if timer := self._timers.get(key):
            if timer.when() <= loop.time() + seconds:
                return
            timer.cancel()
        self._timers[key] = loop.call_later(seconds, self._on_timer, key, urgent)

    def _on_timer(self, key: ObjectKey, urgent: bool) -> None:
        del self._timers[key]
        self.add(key, urgent=urgent)

    async def work(self, reconcile: Callable[[ObjectKey], Awaitable[None]]) -> None:
        """Runs one worker until it is cancelled. A key whose reconcile raises is retried with exponential backoff."""
        while True:
            priority, key = await self._ready.get()
            if self._priorities.get(key) != priority or key in self._processing:
                continue
            del self._priorities[key]
            self._processing.add(key)
            try:
                with metrics.RECONCILE_SECONDS.time():
                    await reconcile(key)
                self._failures.pop(key, None)
            except Exception:  # An error in one job must not stop the others.
                metrics.RECONCILE_ERRORS.inc()
                self._failures[key] = min(self._failures.get(key, 0) + 1, 10)
                log.exception("Could not reconcile the job with UID %s in %s", key[1], key[0])
                self.add_after(key, min(2 ** self._failures[key] / 4, MAX_RETRY_SECONDS))
            finally:
                self._processing.remove(key)
                if key in self._priorities:
                    self._ready.put_nowait((self._priorities[key], key))
