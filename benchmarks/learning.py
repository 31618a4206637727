"""Does held-out reward rise on a multi-turn environment, and only when the rewards mean something?

A tiny model is first taught FrozenLake's format on random walks. It is then trained with GRPO, and again with the
rewards shuffled within each group. The rollout worker, the engine and the DeepSpeed trainer are the product's, joined
here without Ray, so that the rewards can be shuffled between them.
"""

import asyncio
import dataclasses
import os
import random
import tempfile
from pathlib import Path

from rljob import machine, seeds
from rljob.algorithms.distribution import Distribution
from rljob.algorithms.losses import on_policy_loss
from rljob.driver import figures, preflight
from rljob.driver.workspace import Workspace
from rljob.envs.mixture import Mixture
from rljob.envs.text.frozenlake import FrozenLake
from rljob.envs.text.grids import MOVES
from rljob.inference.engine import Decoding, EngineConfig
from rljob.inference.with_transformers import TransformersEngine
from rljob.rollout.episodes import rows_of_group
from rljob.rollout.worker import Group, RolloutConfig, RolloutWorker
from rljob.training.messages import TrainerConfig
from rljob.training.trainer import Trainer
from rljob.training.transfer import MeetingPoint, Seat
from tests.support import jobs, tiny

SEEDS = (0, 1, 2)
STEPS, GROUPS, GROUP_SIZE, LEARNING_RATE = 20, 8, 16, 1e-3
SIZE, TURNS, HELD_OUT = 3, 6, 256
LEAST_GAIN = 0.2


def random_walk(chance):
    lake = FrozenLake(SIZE)
    text = f"<|user|>{lake.reset(seed=chance.randrange(2**30), options={'split': 'train'})[0]}<|end|>"
    for _ in range(TURNS):
        observation, _, over, *_ = lake.step(move := chance.choice(list(MOVES)))
        text += f"<|assistant|>{move}<|end|><|user|>{observation}<|end|>"
        if over:
            break
    return text


def shuffled(members, chance):
    rewards = chance.sample([episode.reward for episode, _ in members], len(members))
    return [
        (dataclasses.replace(episode, reward=each), turns)
        for (episode, turns), each in zip(members, rewards, strict=True)
    ]


async def train(plan, ranks, seed, shuffle):
    """Held-out reward before and after."""
    trainer = Trainer(
        TrainerConfig(plan.model, on_policy_loss, Distribution(), LEARNING_RATE, micro_batch_tokens=4096), ranks
    )
    engine = TransformersEngine(EngineConfig(plan.model, plan.resolved.max_length))
    place = MeetingPoint("127.0.0.1")
    await asyncio.gather(
        asyncio.to_thread(trainer.open_channel, Seat(place.address, 0, 2)), engine.join(Seat(place.address, 1, 2))
    )
    worker = RolloutWorker(
        RolloutConfig(plan.spec, plan.model, plan.resolved.max_length, plan.bundle), [engine.generate]
    )
    supply, decoding = plan.supplies["lake"], Decoding(Distribution(), 4, plan.chat.end_tokens)
    mixture, chance = Mixture({"lake": supply.train}, {"lake": 1}, seed), random.Random(seed)

    async def play(tasks, size, step):
        groups = [Group(task, size, decoding, seeds.derive(seed, step, number)) for number, task in enumerate(tasks)]
        return await asyncio.gather(*map(worker.play, groups))

    async def evaluate():
        groups = await play([supply.held_out[index] for index in range(HELD_OUT)], 1, 0)
        return figures.summarise([[episode for episode, _ in members] for members in groups])["reward"]

    before = await evaluate()
    for step in range(1, STEPS + 1):
        groups = await play([mixture.draw() for _ in range(GROUPS)], GROUP_SIZE, step)
        trainer.learn(
            [row for members in groups for row in rows_of_group(shuffled(members, chance) if shuffle else members)]
        )
        await asyncio.gather(asyncio.to_thread(trainer.send_weights, False), engine.receive_weights(step))
    after = await evaluate()
    await worker.close()
    return before, after


def run():
    os.environ["DS_ACCELERATOR"] = "cpu"
    machine.use_interface_of("127.0.0.1")
    place, chance = MeetingPoint("127.0.0.1"), random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = tiny.make_tokenizer([random_walk(chance) for _ in range(200)], merges=200)
        tiny.make_model(folder, tokenizer, random_walk)
        lake = {"name": "lake", "text": {"id": "frozenlake", "config": {"size": SIZE}, "maxTurns": TURNS}}
        spec = jobs.spec(model={"name": folder}, environments=[lake], evaluation={"episodes": HELD_OUT})
        plan, _ = preflight.check(spec, Workspace(Path(folder), local=True), print)
        gains = {False: [], True: []}
        for seed in SEEDS:
            for shuffle, found in gains.items():
                before, after = asyncio.run(train(plan, Seat(place.address, 0, 1), seed, shuffle))
                print(
                    f"seed {seed}, {'shuffled' if shuffle else 'true'} rewards: held-out {before:.3f} to {after:.3f}",
                    flush=True,
                )
                found.append(after - before)
    # The control must gain under half of the least gain. A gain of under one episode counts as one.
    control = max(*gains[True], 1 / HELD_OUT)
    return [
        {"name": "frozenlake: the least gain, over 0.2", "ratio": min(gains[False]) / LEAST_GAIN, "target": 1},
        {
            "name": "frozenlake: 0.1, over the most gain with shuffled rewards",
            "ratio": LEAST_GAIN / 2 / control,
            "target": 1,
        },
    ]
