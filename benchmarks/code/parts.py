"""A reward and an environment that the benchmarks' jobs load as user code."""

import asyncio
import random
import zlib


def wobble(completion):
    """Returns a pseudo-random reward, so that a group's rewards differ and no group is skipped."""
    return zlib.crc32(completion.encode()) / 2**32


class Slow:
    """An environment of four turns. In training, each turn waits for a log-normal time with a median of 1 s.

    The task and the reply determine that time.
    """

    def reset(self, *, seed, options):
        self._seed = seed
        self._turns = 0
        self._is_training = options["split"] == "train"
        return "go", {}

    async def step(self, action):
        rng = random.Random(repr((self._seed, self._turns, action)))
        seconds = rng.lognormvariate(0, 1)
        await asyncio.sleep(seconds if self._is_training else 0)
        self._turns += 1
        return "on", rng.random(), self._turns == 4, False, {}
