"""What the benchmarks' jobs name as their own code."""

import asyncio
import random
import zlib


def wobble(completion):
    """It sets a group's replies apart, so that no group is skipped."""
    return zlib.crc32(completion.encode()) / 2**32


class Slow:
    """Each of four turns waits a log-normal time, with a median of 1 s."""

    def reset(self, *, seed, options):
        self._turns, self._waits = 0, options["split"] == "train"
        return "123 aaaa", {}

    async def step(self, action):
        await asyncio.sleep(random.SystemRandom().lognormvariate(0, 1) * self._waits)
        self._turns += 1
        return "123 aaaa", random.SystemRandom().random(), self._turns == 4, False, {}
