"""How a rollout worker spreads its requests, and what it does when an engine is lost."""

import asyncio
from types import SimpleNamespace

from rljob.actors.base import ActorDied
from rljob.algorithms.distribution import Distribution
from rljob.episodes import ModelInput
from rljob.inference.engine import Decoding, EngineLost, SampleRequest
from rljob.jobs.language import rollout_actor
from rljob.rollout import engine_router

REQUEST = SampleRequest(ModelInput((1,)), Decoding(Distribution(), 1), 0)


def engine(name, dead=(), calls=None):
    calls = [] if calls is None else calls

    async def call(method, episode):
        await asyncio.sleep(0)
        if name in dead:
            raise EngineLost("WorkerLost", "gone", False)
        calls.append((name, method, episode))
        return name

    return engine_router.EngineClient(
        lambda request: call("generate", request.episode),
        lambda episode: call("admit", episode),
        lambda episode: calls.append((name, "release", episode)),
    )


def test_groups_go_to_the_least_busy_engine_and_move_whole_when_it_is_lost():
    async def scenario():
        dead = set()
        router = engine_router.EngineRouter([engine(name, dead) for name in "abc"])
        with router.lease(0, 8, "x") as first, router.lease(0, 2, "x") as second, router.lease(0, 4, "x") as third:
            assert [await group[0].generate(REQUEST) for group in (first, second, third, first)] == list("abca")
            dead.add("a")
            assert await asyncio.gather(*(episode.generate(REQUEST) for episode in first)) == ["b"] * 8
            with router.lease(0, 1, "x") as [fourth]:
                assert await fourth.generate(REQUEST) == "c"

    asyncio.run(scenario())


def test_a_request_waits_for_a_replacement_when_no_engine_is_left(monkeypatch):
    async def scenario():
        router = engine_router.EngineRouter([engine("old", {"old"})])
        with router.lease(0, 1, "x") as [episode]:
            reply = asyncio.create_task(episode.generate(REQUEST))
            await asyncio.sleep(0.05)
            assert not reply.done()
            router.replace([engine("new")])
            assert await reply == "new"

    monkeypatch.setattr(engine_router, "RETRY_SECONDS", 0.01)
    asyncio.run(scenario())


def test_an_episode_that_moves_does_not_wait_again_and_gives_its_room_back_to_both_engines():
    async def scenario():
        router = engine_router.EngineRouter([engine(name, dead, calls) for name in "ab"])
        with router.lease(0, 1, "x") as [episode]:
            async with episode.held():
                dead.add("a")
                await episode.generate(REQUEST)
            await episode.generate(REQUEST)

    dead = set()
    calls = []
    asyncio.run(scenario())
    *held, (_, _, afterwards) = calls
    assert sorted(call[:2] for call in held) == [("a", "admit"), ("a", "release"), ("b", "generate"), ("b", "release")]
    [ref] = {call[2] for call in held}
    assert ref.holds_room and not afterwards.holds_room


def test_a_release_that_a_broken_connection_loses_is_sent_again(monkeypatch):
    async def scenario():
        async def call(method, episode):
            attempts.append(episode)
            if len(attempts) < 3:
                raise ActorDied
            received.set()

        received = asyncio.Event()
        actor = rollout_actor.RolloutActor(SimpleNamespace(executor=lambda: None))
        [client] = actor._clients([SimpleNamespace(id="engine", call=call)])
        client.release("episode")
        await asyncio.wait_for(received.wait(), 10)

    attempts = []
    monkeypatch.setattr(rollout_actor, "RELEASE_RETRY_SECONDS", 0)
    asyncio.run(scenario())
    assert attempts == ["episode"] * 3
