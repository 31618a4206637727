"""Admits episodes to an engine only as far as its KV cache has room for them.

Beyond that, the engine would drop one episode's context to make room for another's, and compute it again at each turn.
"""

import asyncio
import contextlib
import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import numpy as np

from rljob.episodes import ModelInput, Reply
from rljob.inference.engine import EpisodeRef, SampleRequest
from rljob.inference.forecast import EpisodeSize, ForecastEpisode, GrowthHistory, peak_blocks
from rljob.inference.kv_cache import KvCache

# The interval between forecasts while episodes wait, unless that would take more than a share of the engine's time.
FORECAST_SECONDS = 0.05
MAX_FORECAST_SHARE = 0.1
# The number of waiting episodes that one forecast considers.
FORECAST_CANDIDATES = 256


@dataclass(eq=False)
class _Group:
    prompt: ModelInput | None = None
    """The first prompt that any of the group's episodes has sent."""


@dataclass(eq=False)
class _Episode:
    """An episode that has room, or waits for it. Lengths are those of `EpisodeSize`."""

    group: _Group
    history: GrowthHistory
    limit: int
    worst_case_blocks: float
    prompt: int | None = None
    shared: int = 0
    length: int = 0
    """The longest context so far, without a reply that is being sampled."""
    replying_since: int | None = None
    """`CacheMeter.total_passes` at the start of the reply that is being sampled."""
    max_new_tokens: int = 0
    """The limit of that reply."""
    created_at: float = field(default_factory=time.monotonic)
    done_waiting: asyncio.Event = field(default_factory=asyncio.Event)

    def read(self, prompt: ModelInput) -> None:
        """Records a prompt that the episode has sent."""
        self.length = max(self.length, len(prompt))
        if self.prompt is None:
            self.group.prompt = self.group.prompt or prompt
            self.prompt = len(prompt)
            self.shared = prompt.common_prefix_length(self.group.prompt)

    def size(self, total_passes: int) -> EpisodeSize | None:
        """Returns the size now, or None before the first prompt."""
        if self.prompt is None:
            return None
        sampled = 0 if self.replying_since is None else min(total_passes - self.replying_since, self.max_new_tokens)
        return EpisodeSize(self.prompt, self.shared, min(self.length + sampled, self.limit) - self.prompt, self.limit)


class Admission:
    """Gives episodes room in the order of their arrival, while `forecast` expects all that have room to fit.

    An episode with room is never made to wait again, and an empty cache admits any episode, so there is no deadlock.
    """

    def __init__(self, cache: KvCache, max_length: int) -> None:
        self._capacity = cache.capacity
        self._meter = cache.meter
        self._max_length = max_length
        self._admitted: dict[EpisodeRef, _Episode] = {}
        self._waiting: dict[EpisodeRef, _Episode] = {}
        self._worst_case_blocks = 0.0
        """The blocks that the admitted episodes would take if all grew to their limits."""
        self._groups: WeakValueDictionary[Hashable, _Group] = WeakValueDictionary()
        self._histories: defaultdict[Hashable, GrowthHistory] = defaultdict(GrowthHistory)
        self._lost_workers: set[str] = set()
        self._forecaster: asyncio.Task[None] | None = None

    async def admit(self, ref: EpisodeRef) -> None:
        """Waits until there is room for an episode that `holds_room`. It keeps that until `release`."""
        self._remove(ref)  # A worker repeats a call whose answer it did not get.
        if ref.worker not in self._lost_workers:
            await self._wait_for_room(ref, self._new_episode(ref, self._max_length))

    async def generate(self, request: SampleRequest, sample: Callable[[SampleRequest], Awaitable[Reply]]) -> Reply:
        """Calls `sample`. A request whose episode holds no room first waits for room of its own."""
        ref = request.episode
        if ref is None or ref.worker in self._lost_workers:
            return await sample(request)
        if ref.holds_room:
            if ref not in self._admitted:  # It comes from a lost engine, and may be under a time limit by now.
                self._give_room(ref, self._new_episode(ref, self._max_length))
            return await self._sample(self._admitted[ref], request, sample)
        episode = self._new_episode(ref, len(request.prompt) + request.decoding.max_new_tokens)
        episode.read(request.prompt)
        try:
            await self._wait_for_room(ref, episode)
            return await self._sample(episode, request, sample)
        finally:
            self.release(ref)

    def release(self, ref: EpisodeRef) -> None:
        """Takes back an ended episode's room, or ends its wait."""
        episode = self._remove(ref)
        if episode and (size := episode.size(self._meter.total_passes)) and size.growth:
            episode.history.add(size)

    def forget_worker(self, worker: str) -> None:
        """Takes back the room that a lost rollout worker's episodes hold."""
        self._lost_workers.add(worker)
        for ref in [*self._admitted, *self._waiting]:
            if ref.worker == worker and ref.holds_room:
                self._remove(ref)

    def _new_episode(self, ref: EpisodeRef, limit: int) -> _Episode:
        group = self._groups.setdefault((ref.worker, ref.group), _Group())
        history = self._histories[ref.environment, ref.holds_room]
        return _Episode(group, history, limit, float(self._capacity.blocks_for(limit)))

    async def _sample(
        self, episode: _Episode, request: SampleRequest, sample: Callable[[SampleRequest], Awaitable[Reply]]
    ) -> Reply:
        episode.read(request.prompt)
        episode.replying_since = self._meter.total_passes
        episode.max_new_tokens = request.decoding.max_new_tokens
        try:
            reply = await sample(request)
        finally:
            episode.replying_since = None
        episode.length = max(episode.length, len(request.prompt) + len(reply.tokens))
        return reply

    async def _wait_for_room(self, ref: EpisodeRef, episode: _Episode) -> None:
        certainly_fits = self._worst_case_blocks + episode.worst_case_blocks <= self._capacity.blocks
        if certainly_fits and not self._waiting:
            self._give_room(ref, episode)
            return
        self._waiting[ref] = episode
        if self._forecaster is None or self._forecaster.done():
            self._forecaster = asyncio.create_task(self._admit_while_any_waits())
        await episode.done_waiting.wait()

    def _give_room(self, ref: EpisodeRef, episode: _Episode) -> None:
        self._admitted[ref] = episode
        self._worst_case_blocks += episode.worst_case_blocks
        self._meter.usage.admitted += 1
        self._meter.usage.wait_seconds += time.monotonic() - episode.created_at
        episode.done_waiting.set()

    def _remove(self, ref: EpisodeRef) -> _Episode | None:
        """Forgets an episode. Returns it if it had room."""
        with contextlib.suppress(KeyError):
            self._waiting.pop(ref).done_waiting.set()
        episode = self._admitted.pop(ref, None)
        if episode:
            self._worst_case_blocks -= episode.worst_case_blocks
        return episode

    async def _admit_while_any_waits(self) -> None:
        try:
            while self._waiting:
                started = time.thread_time()
                candidates = list(itertools.islice(self._waiting, FORECAST_CANDIDATES))
                count = self._count_fitting([self._waiting[ref] for ref in candidates])
                for ref in candidates[:count]:
                    self._give_room(ref, self._waiting.pop(ref))
                interval = max(FORECAST_SECONDS, (time.thread_time() - started) / MAX_FORECAST_SHARE)
                await asyncio.sleep(0 if count == FORECAST_CANDIDATES else interval)
        finally:  # After an error here, which asyncio logs, nothing else would end the episodes' wait.
            for ref in list(self._waiting):
                self._give_room(ref, self._waiting.pop(ref))

    def _count_fitting(self, candidates: list[_Episode]) -> int:
        """Returns how many of the first candidates fit beside the admitted episodes."""
        if self._admitted and self._meter.queued_requests:
            return 0  # The engine is full already, and its queued replies are further from their end than they seem.
        size_before_start = functools.cache(lambda history: history.size_before_start(self._max_length))
        episodes = [
            ForecastEpisode(
                episode.size(self._meter.total_passes) or size_before_start(episode.history),
                episode.group,
                episode.history,
            )
            for episode in (*self._admitted.values(), *candidates)
        ]
        peaks = peak_blocks(episodes, self._capacity)[len(self._admitted) :]
        fitting = int(np.searchsorted(peaks, self._capacity.blocks, side="right"))
        return fitting if self._admitted else max(fitting, 1)
