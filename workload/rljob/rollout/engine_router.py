"""Load balancing of groups over the inference engines."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence

from rljob.envs.conversation import Generate
from rljob.episodes import Reply
from rljob.inference.engine import EngineLost, SampleRequest

RETRY_SECONDS = 1


class EngineRouter:
    """Assigns each group to the least busy engine.

    If that engine is lost, the group's requests go to another one. If none is left, they wait for a replacement.
    """

    def __init__(self, engines: Sequence[Generate]) -> None:
        self._engines = engines
        self._loads: Counter[Generate] = Counter()
        """The number of episodes that are assigned to each engine."""
        self._failing: set[Generate] = set()

    def replace(self, engines: Sequence[Generate]) -> None:
        """Replaces the list of engines, and forgets which ones have failed."""
        self._engines = engines
        self._failing.clear()

    @contextlib.contextmanager
    def lease(self, seed: int, size: int) -> Iterator[Generate]:
        """Yields the `generate` function for a group of `size` episodes.

        The whole group stays on one engine unless that fails, so that its prompt and earlier turns are cached there.
        """
        assigned: Generate | None = None

        def assign(engine: Generate | None) -> None:
            nonlocal assigned
            if engine:
                self._loads += Counter({engine: size})
            if assigned:
                self._loads -= Counter({assigned: size})
            assigned = engine

        async def generate(request: SampleRequest) -> Reply:
            while True:
                if assigned is None or assigned in self._failing:
                    assign(self._least_busy(seed))
                engine = assigned  # Another request of the group may reassign it while this one waits.
                if engine is None:
                    await asyncio.sleep(RETRY_SECONDS)
                    self._failing.clear()  # An engine that was only unreachable may be back.
                    continue
                try:
                    return await engine(request)
                except EngineLost:
                    self._failing.add(engine)

        assign(self._least_busy(seed))
        try:
            yield generate
        finally:
            assign(None)

    def _least_busy(self, seed: int) -> Generate | None:
        """Returns the healthy engine with the lowest load, if there is one. `seed` breaks ties."""
        healthy = [engine for engine in self._engines if engine not in self._failing]
        offset = seed % max(len(healthy), 1)
        rotated = healthy[offset:] + healthy[:offset]
        return min(rotated, key=lambda engine: self._loads[engine], default=None)
