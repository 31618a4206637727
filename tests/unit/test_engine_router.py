"""How a rollout worker spreads its requests, and what it does when an engine is lost."""

import asyncio

from rljob.inference.engine import EngineLost
from rljob.rollout import engine_router


def engine(name, dead=()):
    async def generate(request):
        await asyncio.sleep(0)
        if name in dead:
            raise EngineLost("WorkerLost", "gone", False)
        return name

    return generate


def test_groups_go_to_the_least_busy_engine_and_move_whole_when_it_is_lost():
    async def scenario():
        dead = set()
        router = engine_router.EngineRouter([engine(name, dead) for name in "abc"])
        with router.lease(0, 8) as first, router.lease(0, 2) as second, router.lease(0, 4) as third:
            assert [await generate(None) for generate in (first, second, third, first)] == list("abca")
            dead.add("a")
            assert await asyncio.gather(*(first(None) for _ in range(8))) == ["b"] * 8
            with router.lease(0, 1) as fourth:
                assert await fourth(None) == "c"

    asyncio.run(scenario())


def test_a_request_waits_for_a_replacement_when_no_engine_is_left(monkeypatch):
    async def scenario():
        router = engine_router.EngineRouter([engine("old", {"old"})])
        with router.lease(0, 1) as generate:
            reply = asyncio.create_task(generate(None))
            await asyncio.sleep(0.05)
            assert not reply.done()
            router.replace([engine("new")])
            assert await reply == "new"

    monkeypatch.setattr(engine_router, "RETRY_SECONDS", 0.01)
    asyncio.run(scenario())
