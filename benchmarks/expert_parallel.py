"""Compares a step of two ZeRO-3 ranks with and without expert parallelism: its time, and the rise in a rank's memory.

The model is a Qwen3-MoE with 4 layers of 64 experts, of which a token uses 8. Each rank gets one row to a pass.
"""

import contextlib
import dataclasses
import os
import statistics
import tempfile
import time

import numpy as np

from benchmarks.trainer_memory import memory_rise
from rljob.episodes import Row
from tests.support import ranks, reference, tiny

RANKS = 2
PASSES = 2
REPEATS = 3
ROW_TOKENS = 512
MODEL_SIZES = {
    "hidden_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "head_dim": 64,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 192,
    "initializer_range": 0.02,
}
# ZeRO-3's defaults would keep all of so small a model gathered, which they cannot do with a large one.
NOTHING_GATHERED = {"zero_optimization": {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}}


def passes(group_rank):
    """Returns the seconds of a step's forward and backward passes, and the rise in memory during them, in MiB."""
    trainer = ranks.process_state["rank"].trainers["policy"]
    tokens = np.random.default_rng(0).integers(250, size=(RANKS * PASSES, ROW_TOKENS))
    rows = [Row.with_sampled_suffix(row_tokens, ROW_TOKENS - 1) for row_tokens in tokens]
    started = time.monotonic()
    mib = memory_rise(lambda: trainer.accumulate(rows, range(len(rows)), lambda output, _: (output[:, 0].mean(), {})))
    seconds = time.monotonic() - started
    trainer.sharded.step(learning_rate=0.0)
    return seconds, mib


def measure(group, folder, expert_parallel):
    """Returns the median seconds and MiB of the rank that needs the most."""
    settings = {"micro_batch_tokens": ROW_TOKENS, "gradient_checkpointing": True, "config": NOTHING_GATHERED}
    config = reference.config(folder, zero=3, expert_parallel=expert_parallel, **settings)
    group.start(dataclasses.replace(config, max_length=ROW_TOKENS))
    repeats = [np.max([future.result() for future in group.submit(passes)], axis=0) for _ in range(REPEATS)]
    seconds, mib = map(statistics.median, zip(*repeats, strict=True))
    print(f"expertParallel {expert_parallel or 1}: {seconds:.2f} s, {mib:.0f} MiB")
    return seconds, mib


def run():
    # Without this, malloc keeps freed memory, and the benchmark would measure the allocator instead of the trainer.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(ranks.Ranks(RANKS)) as group:
        tiny.make_random(folder, "qwen3_moe", **MODEL_SIZES)
        plain_seconds, plain_mib = measure(group, folder, None)
        seconds, mib = measure(group, folder, RANKS)
    yield {"name": "expert parallelism: ZeRO-3's time alone, over ours", "ratio": plain_seconds / seconds, "target": 1}
    yield {"name": "expert parallelism: ZeRO-3's memory alone, over ours", "ratio": plain_mib / mib, "target": 1}
