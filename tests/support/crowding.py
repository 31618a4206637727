"""Runs made-up episodes against one engine, through the rollout workers' routers and with or without admission."""

import asyncio
import contextlib
import functools
import random
from dataclasses import dataclass

from rljob.algorithms.distribution import Distribution
from rljob.episodes import ModelInput
from rljob.inference.engine import Decoding, SampleRequest
from rljob.rollout.engine_router import EngineClient, EngineRouter

WORKERS = 2


@dataclass(frozen=True)
class Workload:
    """A step's episodes. Lengths are in tokens, and each episode has between `min_turns` and `max_turns` replies."""

    groups: int
    group_size: int
    prompt: int
    reply: int
    observation: int = 0
    min_turns: int = 1
    max_turns: int = 1
    tool_seconds: float = 0.0


def client(generate, admission):
    """Returns an `EngineClient` that calls `generate`, through `admission` unless that is None."""
    if admission is None:
        return EngineClient(generate)
    return EngineClient(functools.partial(admission.generate, sample=generate), admission.admit, admission.release)


async def run_step(engine, workload, seed):
    """Starts all episodes at once on several workers, and returns when they have ended."""
    routers = [EngineRouter([engine], f"worker {number} of step {seed}") for number in range(WORKERS)]

    async def run_group(number):
        rng = random.Random(f"{seed} {number}")
        prompt = _tokens(rng, workload.prompt)
        with routers[number % WORKERS].lease(number, workload.group_size, "made-up") as episodes:
            seeds = [rng.randrange(2**31) for _ in episodes]
            await asyncio.gather(*map(functools.partial(_run_episode, workload, prompt), episodes, seeds))

    await asyncio.gather(*map(run_group, range(workload.groups)))


async def _run_episode(workload, tokens, episode, seed):
    rng = random.Random(seed)
    decoding = Decoding(Distribution(), workload.reply)
    async with episode.held() if workload.max_turns > 1 else contextlib.nullcontext():
        for _ in range(rng.randint(workload.min_turns, workload.max_turns)):
            reply = await episode.generate(SampleRequest(ModelInput(tokens), decoding, seed))
            tokens += reply.tokens + _tokens(rng, workload.observation)
            await asyncio.sleep(workload.tool_seconds)


def _tokens(rng, count):
    return tuple(rng.choices(range(256), k=count))
