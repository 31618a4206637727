"""Divides the chart's limits on the number of sandboxes, and on their rate of creation, fairly among jobs."""

import asyncio
import time
from collections.abc import Iterable


def fair_share(total: int, other_demands: Iterable[int]) -> int:
    """Returns how many of `total` sandboxes one job may have, given the demands of the other jobs.

    This is max-min fairness: a job that wants less than an equal share gets its demand, and the others divide the rest.
    """
    unmet = sorted(other_demands, reverse=True)
    while unmet and unmet[-1] <= total / (len(unmet) + 1):
        total -= unmet.pop()
    return max(total // (len(unmet) + 1), 1)


class CreationRateLimiter:
    """Spaces out the creation of pods. Callers are served in order and each job has one caller, so jobs take turns."""

    def __init__(self, per_second: float) -> None:
        self._interval = 1 / per_second
        self._next_allowed = 0.0
        self._lock = asyncio.Lock()

    async def wait(self) -> None:
        async with self._lock:
            await asyncio.sleep(self._next_allowed - time.monotonic())
            self._next_allowed = time.monotonic() + self._interval
