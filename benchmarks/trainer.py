"""Times whole optimizer steps of the trainer alone, under DeepSpeed, on a random model with Qwen3-0.6B's architecture.

On a CPU, the model has 4 of the 28 layers and a seventh of the vocabulary, and rows have 4,096 tokens instead of
16,384.
"""

import contextlib
import dataclasses
import tempfile
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks import comparison
from rljob import machine
from rljob.episodes import Row, Trajectory
from tests.support import model_configs, ranks, reference
from tests.support.recipes import algorithm

LAYERS = 28 if comparison.GPU else 4
VOCABULARY = 151936 if comparison.GPU else 21696
LONG_ROW_TOKENS = 16384 if comparison.GPU else 4096
CONFIG = model_configs.config("Qwen3-0.6B", num_hidden_layers=LAYERS, vocab_size=VOCABULARY)
PROMPT_TOKENS = 2048
REPLY_TOKENS = 32
GROUP_SIZE = 8
# How far rounding alone moves a gradient, as a fraction of its norm. The key is whether bf16 is used.
ROUNDING = {False: 1e-3, True: 0.05}


def timed(action):
    """Returns the seconds that `action` takes, including the GPU work that it queues."""
    if comparison.GPU:
        torch.cuda.synchronize()
    started = time.perf_counter()
    action()
    if comparison.GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - started


def learn(group_rank, rows, share):
    """Returns the seconds of one step on the rows, with or without shared prefixes. Runs in the rank's process."""
    trainer = ranks.process_state["rank"].trainers["policy"]
    trainer.network.pack(enabled=True, share=share)
    trainer.reset_optimizer(0)
    group = [Trajectory("a", (row,), (len(row.log_mu_N),), ((-1) ** index,)) for index, row in enumerate(rows)]
    return timed(lambda: ranks.call(group_rank, "learn", [group], 1))


def product_flops(group_rank, bf16):
    """Returns the best FLOP/s of a matrix product, over several sizes and repeats."""
    tensor_options = {"dtype": torch.bfloat16 if bf16 else torch.float32, "device": "cuda" if comparison.GPU else "cpu"}

    def rate(size):
        left, right, result = (torch.randn(size, size, **tensor_options) for _ in range(3))
        return 2 * size**3 / min(timed(lambda: torch.mm(left, right.T, out=result)) for _ in range(5))

    return max(map(rate, (4096, 8192) if comparison.GPU else (1024, 2048, 4096)))


def prompts(rank, bf16):
    """Compares a step that computes each group's prompt once with one that computes it for every row."""
    rng = np.random.default_rng(0)
    gradients = {}
    prompt_ids = rng.integers(VOCABULARY, size=(8 if comparison.GPU else 1, PROMPT_TOKENS))
    rows = [
        Row.with_sampled_suffix([*prompt, *rng.integers(VOCABULARY, size=REPLY_TOKENS)], REPLY_TOKENS)
        for prompt in prompt_ids
        for _ in range(GROUP_SIZE)
    ]

    def step(share):
        seconds = rank.run(learn, rows, share)
        gradients[share] = torch.cat([tensor.flatten() for _, tensor in sorted(rank.gradient().items())])
        return seconds

    def shared(_):
        return step(share=True)

    def unshared(_):
        return step(share=False)

    shared_seconds, unshared_seconds = comparison.alternate(shared, unshared)
    difference = float((gradients[True] - gradients[False]).norm() / gradients[False].norm())
    print(f"The gradients differ by {difference:.2%} of their norm.")
    assert difference < ROUNDING[bf16]
    return comparison.median_ratio(
        "trainer: seconds with plain rows, over shared prompts", unshared_seconds, shared_seconds, 4
    )


def long_rows(rank, bf16):
    """Compares the model's FLOP/s on long rows with those of a matrix product."""
    rng = np.random.default_rng(0)
    rows = [
        Row.with_sampled_suffix(rng.integers(VOCABULARY, size=LONG_ROW_TOKENS), LONG_ROW_TOKENS - 1)
        for _ in range(8 if comparison.GPU else 2)
    ]

    def trainer(_):
        seconds = rank.run(learn, rows, True)
        print(f"  {len(rows) * LONG_ROW_TOKENS / seconds:,.0f} tokens a second")
        return len(rows) * model_configs.row_flops(CONFIG, LONG_ROW_TOKENS) / seconds / 1e9

    def product(_):
        return rank.run(product_flops, bf16) / 1e9

    return comparison.median_ratio(
        "trainer: GFLOP/s of the model, over a matrix product's", *comparison.alternate(trainer, product), 0.4
    )


def run(*cases):
    host = machine.describe(comparison.GPU)
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(ranks.Ranks(1, comparison.GPU)) as rank:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(CONFIG).save_pretrained(folder)
        # At this learning rate no weight changes, so every step runs on the same model.
        recipe = algorithm(advantage={"baseline": "none"}, learningRate=1e-30)
        config = reference.config(folder, recipe, bf16=host.native_bf16, micro_batch_tokens=LONG_ROW_TOKENS)
        rank.start(
            dataclasses.replace(
                config, max_length=LONG_ROW_TOKENS, gpu=comparison.GPU, threads=machine.thread_counts([host])[0]
            )
        )
        for case in cases or ("prompts", "long"):
            yield {"prompts": prompts, "long": long_rows}[case](rank, host.native_bf16)
