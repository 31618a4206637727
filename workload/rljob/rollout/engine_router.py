"""Spreads groups over the engines. A request to one that is lost goes to another, or waits for its replacement."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence

from rljob.envs.conversation import Generate
from rljob.episodes import Reply
from rljob.inference.engine import EngineLost, SampleRequest

RETRY_SECONDS = 1


class EngineRouter:
    def __init__(self, engines: Sequence[Generate]) -> None:
        self._engines = engines
        self._loads: Counter[Generate] = Counter()
        self._failing: set[Generate] = set()

    def replace(self, engines: Sequence[Generate]) -> None:
        self._engines = engines
        self._failing.clear()

    @contextlib.contextmanager
    def lease(self, seed: int, size: int) -> Iterator[Generate]:
        """The whole group stays with one engine, which then has its prompt and every earlier turn in its cache."""
        chosen: Generate | None = None

        def move(to: Generate | None) -> None:
            nonlocal chosen
            self._loads += Counter({to: size} if to else {})
            self._loads -= Counter({chosen: size} if chosen else {})
            chosen = to

        async def generate(request: SampleRequest) -> Reply:
            while True:
                if chosen is None or chosen in self._failing:
                    move(self._least_busy(seed))
                if (engine := chosen) is None:
                    await asyncio.sleep(RETRY_SECONDS)
                    self._failing.clear()  # One that was only cut off may be back.
                    continue
                try:
                    return await engine(request)
                except EngineLost:
                    self._failing.add(engine)

        move(self._least_busy(seed))
        try:
            yield generate
        finally:
            move(None)

    def _least_busy(self, seed: int) -> Generate | None:
        working = [each for each in self._engines if each not in self._failing]
        first = seed % max(len(working), 1)
        return min(working[first:] + working[:first], key=self._loads.__getitem__, default=None)
