"""Load balancing of groups over the inference engines, and the episodes' side of admission to an engine's cache."""

import asyncio
import contextlib
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from rljob.envs.conversation import Generate, Room
from rljob.episodes import Reply
from rljob.inference.engine import EngineLost, EpisodeRef, SampleRequest

RETRY_SECONDS = 1
Result = TypeVar("Result")


async def _admit_at_once(episode: EpisodeRef) -> None:
    pass


@dataclass(frozen=True, eq=False)
class EngineClient:
    """A rollout worker's calls to one engine. `admit` and `release` are those of its `Admission`."""

    generate: Generate
    admit: Callable[[EpisodeRef], Awaitable[None]] = _admit_at_once
    release: Callable[[EpisodeRef], object] = lambda episode: None


class EngineRouter:
    """Assigns each group to the least busy engine.

    If that engine is lost, the group's requests go to another one. If none is left, they wait for a replacement.
    """

    def __init__(self, engines: Sequence[EngineClient], worker: str = "") -> None:
        """`worker` is the name by which the engines know this rollout worker."""
        self._engines = engines
        self._worker = worker
        self._loads: Counter[EngineClient] = Counter()
        """The number of episodes that are assigned to each engine."""
        self._failing: set[EngineClient] = set()
        self._numbers = itertools.count()

    def replace(self, engines: Sequence[EngineClient]) -> None:
        """Replaces the list of engines, and forgets which ones have failed."""
        self._engines = engines
        self._failing.clear()

    @contextlib.contextmanager
    def lease(self, seed: int, size: int, environment: str) -> Iterator[list["EpisodeClient"]]:
        """Yields a client for each of a group's `size` episodes.

        The whole group stays on one engine unless that fails, so that its prompt and earlier turns are cached there.
        """
        assigned: EngineClient | None = None
        group = next(self._numbers)

        def assign(engine: EngineClient | None) -> None:
            nonlocal assigned
            if engine:
                self._loads += Counter({engine: size})
            if assigned:
                self._loads -= Counter({assigned: size})
            assigned = engine

        async def call_engine(call: Callable[[EngineClient], Awaitable[Result]]) -> Result:
            while True:
                if assigned is None or assigned in self._failing:
                    assign(self._least_busy(seed))
                engine = assigned  # Another request of the group may reassign it while this one waits.
                if engine is None:
                    await asyncio.sleep(RETRY_SECONDS)
                    self._failing.clear()  # An engine that was only unreachable may be back.
                    continue
                try:
                    return await call(engine)
                except EngineLost:
                    self._failing.add(engine)

        def new_ref(holds_room: bool) -> EpisodeRef:
            return EpisodeRef(self._worker, group, next(self._numbers), environment, holds_room)

        assign(self._least_busy(seed))
        clients = [EpisodeClient(call_engine, new_ref) for _ in range(size)]
        try:
            yield clients
        finally:
            assign(None)

    def _least_busy(self, seed: int) -> EngineClient | None:
        """Returns the healthy engine with the lowest load, if there is one. `seed` breaks ties."""
        healthy = [engine for engine in self._engines if engine not in self._failing]
        offset = seed % max(len(healthy), 1)
        rotated = healthy[offset:] + healthy[:offset]
        return min(rotated, key=lambda engine: self._loads[engine], default=None)


class CallEngine(Protocol):
    """Makes a call to a group's engine, and repeats it on another if that one is lost."""

    async def __call__(self, call: Callable[[EngineClient], Awaitable[Result]]) -> Result: ...


class EpisodeClient(Room):
    """Sends one episode's requests to its group's engine, and holds its room in that engine's cache."""

    def __init__(self, call_engine: CallEngine, new_ref: Callable[[bool], EpisodeRef]) -> None:
        self._call_engine = call_engine
        self._new_ref = new_ref
        self._held: EpisodeRef | None = None
        self._holding_engines: set[EngineClient] = set()

    async def generate(self, request: SampleRequest) -> Reply:
        return await self._call_engine(lambda engine: engine.generate(replace(request, episode=self._ref_for(engine))))

    async def acquire(self) -> None:
        self._held = self._new_ref(True)
        await self._call_engine(lambda engine: engine.admit(self._ref_for(engine)))

    def release(self) -> None:
        if self._held:
            for engine in self._holding_engines:
                engine.release(self._held)
        self._held = None
        self._holding_engines.clear()

    def _ref_for(self, engine: EngineClient) -> EpisodeRef:
        """Returns the name under which to call `engine`, and notes that it must be told when the episode ends."""
        if self._held is None:
            return self._new_ref(False)
        self._holding_engines.add(engine)
        return self._held
