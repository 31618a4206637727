"""The trainer alone, for whole optimizer steps under DeepSpeed, on a random model of Qwen3-0.6B's shape.

A CPU gets 4 of its 28 layers, a seventh of its vocabulary, and rows of 4,096 tokens in place of 16,384.
"""

import contextlib
import dataclasses
import tempfile
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks import turns
from rljob import machine
from rljob.episodes import Row, Trajectory
from tests.support import plain, ranks, shapes
from tests.support.recipes import algorithm

LAYERS, VOCABULARY, LONG = (28, 151936, 16384) if turns.GPU else (4, 21696, 4096)
CONFIG = shapes.config("Qwen3-0.6B", num_hidden_layers=LAYERS, vocab_size=VOCABULARY)
PROMPT, REPLY, REPLIES = 2048, 32, 8
# How far rounding alone moves a gradient, as a share of its norm.
ROUNDING = {False: 1e-3, True: 0.05}


def timed(action):
    wait = torch.cuda.synchronize if turns.GPU else bool
    wait()
    started = time.perf_counter()
    action()
    wait()
    return time.perf_counter() - started


def learn(seat, rows, share):
    trainer = ranks.newest["rank"].trainers["policy"]
    trainer.network.pack(True, share)
    trainer.reset_optimizer(0)
    group = [Trajectory("a", (row,), (len(row.log_mu_N),), ((-1) ** n,)) for n, row in enumerate(rows)]
    return timed(lambda: ranks.call(seat, "learn", [group], 1))


def product_flops(seat, bf16):
    """A second, at the best of several sizes and tries."""
    kind = {"dtype": torch.bfloat16 if bf16 else torch.float32, "device": "cuda" if turns.GPU else "cpu"}

    def rate(size):
        left, right, result = (torch.randn(size, size, **kind) for _ in range(3))
        return 2 * size**3 / min(timed(lambda: torch.mm(left, right.T, out=result)) for _ in range(5))

    return max(map(rate, (4096, 8192) if turns.GPU else (1024, 2048, 4096)))


def prompts(rank, bf16):
    chance, gradients = np.random.default_rng(0), {}
    stems = chance.integers(VOCABULARY, size=(8 if turns.GPU else 1, PROMPT))
    rows = [
        Row.with_sampled_suffix([*stem, *chance.integers(VOCABULARY, size=REPLY)], REPLY)
        for stem in stems
        for _ in range(REPLIES)
    ]

    def step(share):
        seconds = rank.run(learn, rows, share)
        gradients[share] = torch.cat([each.flatten() for _, each in sorted(rank.gradient().items())])
        return seconds

    def shared(_):
        return step(True)

    def apart(_):
        return step(False)

    quick, slow = turns.in_turn(shared, apart)
    difference = float((gradients[True] - gradients[False]).norm() / gradients[False].norm())
    print(f"The gradients differ by {difference:.2%} of their norm.")
    assert difference < ROUNDING[bf16]
    return turns.ratio("trainer: seconds with plain rows, over shared prompts", slow, quick, 4)


def long_rows(rank, bf16):
    chance = np.random.default_rng(0)
    rows = [
        Row.with_sampled_suffix(chance.integers(VOCABULARY, size=LONG), LONG - 1) for _ in range(8 if turns.GPU else 2)
    ]

    def trainer(_):
        seconds = rank.run(learn, rows, True)
        print(f"  {len(rows) * LONG / seconds:,.0f} tokens a second")
        return len(rows) * shapes.row_flops(CONFIG, LONG) / seconds / 1e9

    def product(_):
        return rank.run(product_flops, bf16) / 1e9

    return turns.ratio("trainer: GFLOP/s of the model, over a matrix product's", *turns.in_turn(trainer, product), 0.4)


def run(*cases):
    found = machine.describe(turns.GPU)
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(ranks.Ranks(1, turns.GPU)) as rank:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(CONFIG).save_pretrained(folder)
        # At this rate no weight moves, so that every step meets the same model.
        recipe = algorithm(advantage={"baseline": "none"}, learningRate=1e-30)
        config = plain.config(folder, recipe, bf16=found.native_bf16, micro_batch_tokens=LONG)
        rank.start(
            dataclasses.replace(config, max_length=LONG, gpu=turns.GPU, threads=machine.thread_counts([found])[0])
        )
        for case in cases or ("prompts", "long"):
            yield {"prompts": prompts, "long": long_rows}[case](rank, found.native_bf16)
