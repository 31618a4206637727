"""Compares the time and the memory of two ZeRO-3 ranks' passes, with and without expert parallelism.

The model is a Qwen3-MoE with 4 layers of 64 experts, of which a token uses 8. Each rank gets one row to a pass.
"""

import contextlib
import dataclasses
import os
import tempfile
import time

import numpy as np

from benchmarks import comparison
from benchmarks.trainer_memory import memory_rise
from rljob.episodes import Row
from tests.support import ranks, reference, tiny

RANKS = 2
PASSES = 2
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


def start(group_rank, config):
    """Starts a rank without the rehearsal, which takes longer than the measurement, and allocates its optimizer."""
    from rljob.training.rank import TrainerRank

    if "rank" in ranks.process_state:
        ranks.process_state.pop("rank").close()
    ranks.process_state["rank"] = TrainerRank(config, group_rank)
    ranks.process_state["rank"].trainers["policy"].reset_optimizer(0)


def passes(group_rank):
    """Returns the seconds of a step's forward and backward passes, and the rise in memory during them, in MiB."""
    trainer = ranks.process_state["rank"].trainers["policy"]
    tokens = np.random.default_rng(0).integers(250, size=(RANKS * PASSES, ROW_TOKENS))
    rows = [Row.with_sampled_suffix(row_tokens, ROW_TOKENS - 1) for row_tokens in tokens]
    started = time.monotonic()
    mib = memory_rise(lambda: trainer.accumulate(rows, range(len(rows)), lambda output, _: (output[:, 0].mean(), {})))
    return time.monotonic() - started, mib


def measure(group, folder, expert_parallel):
    """Starts the ranks, and returns the seconds and MiB of the rank that needs the most."""
    settings = {"micro_batch_tokens": ROW_TOKENS, "gradient_checkpointing": True, "config": NOTHING_GATHERED}
    config = reference.config(folder, zero=3, expert_parallel=expert_parallel, **settings)
    group.run(start, dataclasses.replace(config, max_length=ROW_TOKENS))
    seconds, mib = zip(*(future.result() for future in group.submit(passes)), strict=True)
    return max(seconds), max(mib)


def run():
    # Without this, malloc keeps freed memory, and the benchmark would measure the allocator instead of the trainer.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(ranks.Ranks(RANKS)) as group:
        tiny.make_random(folder, "qwen3_moe", **MODEL_SIZES)

        def zero_alone(seed):
            return measure(group, folder, None)

        def expert_parallel(seed):
            return measure(group, folder, RANKS)

        plain, spread = comparison.alternate(zero_alone, expert_parallel)
    for index, quantity in enumerate(("seconds", "MiB")):
        name = f"expert parallelism: {quantity} with ZeRO-3 alone, over ours"
        yield comparison.median_ratio(
            name, [result[index] for result in plain], [result[index] for result in spread], 1
        )
