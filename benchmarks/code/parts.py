"""What the benchmarks' jobs name as their own code."""

import asyncio
import random
import zlib


def wobble(completion):
    """It sets a group's replies apart, so that no group is skipped."""
    return zlib.crc32(completion.encode()) / 2**32


class Slow:
    """Each of four turns waits a log-normal time, with a median of 1 s. The task and the reply decide it."""

    def reset(self, *, seed, options):
        self._seed, self._turns, self._waits = seed, 0, options["split"] == "train"
        return "go", {}

    async def step(self, action):
        chance = random.Random(repr((self._seed, self._turns, action)))
        await asyncio.sleep(chance.lognormvariate(0, 1) * self._waits)
        self._turns += 1
        return "on", chance.random(), self._turns == 4, False, {}
