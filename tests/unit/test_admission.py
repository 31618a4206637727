"""Which episodes an engine admits to its KV cache, and when."""

import asyncio
import itertools
import math

import pytest

from rljob.algorithms.distribution import Distribution
from rljob.episodes import ModelInput, Reply
from rljob.inference import admission, vllm_cache
from rljob.inference.engine import Decoding, EpisodeRef, SampleRequest
from rljob.inference.kv_cache import CacheCapacity, CacheMeter, CacheUsage, KvCache, LayerGroup
from rljob.jobs.language import engine_usage
from tests.support import crowding

BLOCK_TOKENS = 16
MAX_LENGTH = 4096


class Engine:
    """An `Admission` with room for that many episodes of the maximum length, before an engine that replies at once."""

    def __init__(self, episodes):
        self.meter = CacheMeter()
        capacity = CacheCapacity(int(episodes * MAX_LENGTH / BLOCK_TOKENS), (LayerGroup(BLOCK_TOKENS),))
        self.admission = admission.Admission(KvCache(capacity, self.meter, keeps_prefixes=True), MAX_LENGTH)
        self._numbers = itertools.count()

    async def sample(self, request):
        await asyncio.sleep(0)
        count = request.decoding.max_new_tokens
        return Reply((0,) * count, (0.0,) * count, "length", 0)

    async def offer(self, count, worker="a", group=None, environment="x"):
        """Has episodes ask for room. Returns each one's call by its name, once the forecast has run."""
        numbers = itertools.islice(self._numbers, count)
        refs = [EpisodeRef(worker, number if group is None else group, number, environment, True) for number in numbers]
        calls = {ref: asyncio.create_task(self.admission.admit(ref)) for ref in refs}
        await settle()
        return calls

    async def grow(self, ref, prompt, growth):
        request = SampleRequest(ModelInput(tuple(range(prompt))), Decoding(Distribution(), growth), 0, episode=ref)
        await self.admission.generate(request, self.sample)

    async def learn(self, count, prompt, growth, group=None):
        """Runs episodes one after another."""
        for _ in range(count):
            number = next(self._numbers)
            ref = EpisodeRef("a", number if group is None else group, number, "x", True)
            await self.admission.admit(ref)
            await self.grow(ref, prompt, growth)
            self.admission.release(ref)


async def settle():
    """Lets the event loop run until a forecast has been made, and the episodes that it admits have noticed."""
    for _ in range(12):
        await asyncio.sleep(0)


def admitted(calls):
    return [ref for ref, call in calls.items() if call.done()]


@pytest.fixture(autouse=True)
def continuous_forecasts(monkeypatch):
    monkeypatch.setattr(admission, "FORECAST_SECONDS", 0)
    monkeypatch.setattr(admission, "MAX_FORECAST_SHARE", math.inf)


def test_unknown_episodes_get_room_for_the_worst_case_in_order_whatever_their_worker():
    async def scenario():
        engine = Engine(2.6)
        calls = await engine.offer(1, "a") | await engine.offer(3, "b")
        assert admitted(calls) == list(calls)[:2]
        engine.admission.release(next(iter(calls)))
        await settle()
        assert admitted(calls) == list(calls)[:3]

    asyncio.run(scenario())


def test_short_episodes_are_not_held_to_the_maximum_length():
    async def scenario():
        engine = Engine(4)
        await engine.learn(200, prompt=32, growth=32)
        assert len(admitted(await engine.offer(128))) == 128
        assert not admitted(await engine.offer(4, environment="unknown"))[3:]

    asyncio.run(scenario())


def test_long_episodes_fill_the_cache_and_no_more():
    async def scenario():
        engine = Engine(4)
        await engine.learn(200, prompt=24, growth=1000)
        assert 13 <= len(admitted(await engine.offer(40))) <= 16

    asyncio.run(scenario())


def test_a_groups_prompt_counts_once():
    async def count(group):
        engine = Engine(4)
        await engine.learn(200, prompt=2048, growth=128, group=group)
        return len(admitted(await engine.offer(64, group=group)))

    # Alone, an episode takes 136 of the 1,024 blocks, and a tenth more as a margin.
    assert (asyncio.run(count(None)), asyncio.run(count(group=-1))) == (6, 64)


def test_an_episode_that_ends_early_does_not_make_the_others_seem_short():
    async def scenario():
        engine = Engine(4)
        calls = await engine.offer(40)
        first, *others = admitted(calls)
        for ref in others:
            await engine.grow(ref, 16, 500)
        await engine.grow(first, 16, 20)
        engine.admission.release(first)
        await settle()
        assert 5 <= len(admitted(calls)) <= 6

    asyncio.run(scenario())


def test_episodes_that_outgrow_the_forecast_keep_sampling_and_hold_new_ones_back():
    async def scenario():
        engine = Engine(1)
        await engine.learn(200, prompt=16, growth=16)
        for ref in admitted(await engine.offer(8)):
            await engine.grow(ref, 16, 1000)
        assert not admitted(await engine.offer(1))

    asyncio.run(scenario())


def test_a_reply_counts_while_it_is_being_sampled():
    async def scenario():
        async def never_ends(request):
            await asyncio.Event().wait()

        engine = Engine(1)
        await engine.learn(200, prompt=16, growth=16)
        requests = [
            SampleRequest(ModelInput((1,)), Decoding(Distribution(), 2000), 0, episode=ref)
            for ref in await engine.offer(8)
        ]
        replies = [asyncio.create_task(engine.admission.generate(request, never_ends)) for request in requests]
        assert admitted(await engine.offer(1))
        for _ in range(1000):
            engine.meter.record_pass(0.5)
        assert not admitted(await engine.offer(1)) and not any(reply.done() for reply in replies)

    asyncio.run(scenario())


def test_nothing_is_admitted_on_a_forecast_while_the_engine_has_a_queue():
    async def scenario():
        engine = Engine(1)
        await engine.learn(200, prompt=16, growth=16)
        engine.meter.queued_requests = 1
        calls = await engine.offer(3)
        assert len(admitted(calls)) == 1
        engine.meter.queued_requests = 0
        await settle()
        assert len(admitted(calls)) == 3

    asyncio.run(scenario())


def test_a_lost_workers_room_is_taken_back():
    async def scenario():
        engine = Engine(2)
        await engine.offer(3, "lost")
        calls = await engine.offer(2, "alive")
        assert not admitted(calls)
        engine.admission.forget_worker("lost")
        await engine.offer(1, "lost")  # This call was still on its way.
        assert len(admitted(calls)) == 2

    asyncio.run(scenario())


def test_an_episode_from_another_engine_samples_without_waiting():
    async def scenario():
        engine = Engine(1)
        await engine.offer(2)
        await asyncio.wait_for(engine.grow(EpisodeRef("b", 0, 0, "x", True), 16, 16), 10)

    asyncio.run(scenario())


@pytest.mark.parametrize("turns", [1, 3])
def test_groups_that_are_larger_than_the_cache_finish(turns):
    async def sample(request):
        running.add(request.episode)
        peaks.append(len(running))
        reply = await engine.sample(request)
        running.remove(request.episode)
        return reply

    running = set()
    peaks = []
    engine = Engine(0.9)
    workload = crowding.Workload(3, 4, prompt=8, reply=4000 // turns, min_turns=turns, max_turns=turns)
    step = crowding.run_step(crowding.client(sample, engine.admission), workload, seed=0)
    asyncio.run(asyncio.wait_for(step, 30))
    assert (peaks, engine.meter.usage.admitted) == ([1] * 12 * turns, 12)


@pytest.mark.parametrize(
    ("other", "longest_request_blocks", "expected"),
    [
        ({"kind": "mla_attention"}, 512, [4, 512]),
        ({"kind": "sliding_window", "sliding_window": 128}, 400, [4, 256 + 9]),
        ({"kind": "mamba"}, 258, [4, 258]),
        ({"kind": "chunked_local_attention"}, 300, [4, 300]),
    ],
)
def test_layers_that_keep_few_tokens_take_few_blocks(other, longest_request_blocks, expected):
    full = {"kind": "full_attention", "block_size": BLOCK_TOKENS, "sliding_window": None}
    capacity = vllm_cache.capacity_of([full, full | other], 1000, MAX_LENGTH, longest_request_blocks)
    assert capacity.blocks_for([32, MAX_LENGTH]).tolist() == expected


def test_metrics_weigh_each_engine_by_its_work():
    busy = CacheUsage(30, 24.0, prompt_tokens=900, cached_tokens=800, preemptions=2, admitted=3, wait_seconds=6.0)
    quiet = CacheUsage(10, 1.0, prompt_tokens=100, cached_tokens=0, preemptions=1, admitted=1)
    usages = [engine_usage.EngineUsage(0.1, busy), engine_usage.EngineUsage(0.7, quiet)]
    assert engine_usage.metrics(usages) == {
        "enginesIdleShare": 0.4,
        "preemptions": 3,
        "cacheUsedShare": 0.625,
        "prefixHitShare": 0.8,
        "roomWaitSeconds": 1.5,
    }
    assert engine_usage.metrics([engine_usage.EngineUsage(0.5)]) == {"enginesIdleShare": 0.5}
