"""Checks that the trainer's memory grows linearly with a row's length, and compares it with plain transformers.

The model has SmolLM2-135M's width and vocabulary, and 4 layers. Every token of the row except the first is trained.
Each measurement is the rise in a process's resident memory during one step, after a short step has created the
optimizer's state.
"""

import contextlib
import os
import re
import tempfile
from pathlib import Path

import numpy as np
import torch

from rljob.episodes import Row, Trajectory
from tests.support import ranks, reference, tiny

LENGTHS = (1024, 2048, 4096, 8192, 16384)
MODEL_SIZES = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "vocab_size": 49152,
    "max_position_embeddings": 65536,
    "tie_word_embeddings": True,
    "initializer_range": 0.02,
}
# The limit on the memory per token between lengths 8,192 and 16,384, divided by that between 2,048 and 4,096.
# Quadratic growth would give 4.
MAX_COST_GROWTH = 1.25


def memory_rise(action):
    """Returns how far this process's resident memory rises above its current level during `action`, in MiB."""

    def mib(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = mib("VmRSS")
    action()
    return mib("VmHWM") - before


def ours(group_rank, length):
    row = Row.with_sampled_suffix(np.arange(length), length - 1)
    return memory_rise(lambda: ranks.call(group_rank, "learn", [[Trajectory("a", (row,), (length - 1,), (1.0,))]], 1))


def peer(group_rank, folder, length):
    model = reference.load(folder)
    tokens = torch.arange(length)[None]
    model(tokens[:, :8], labels=tokens[:, :8]).loss.backward()
    return memory_rise(lambda: model(tokens, labels=tokens, use_cache=False).loss.backward())


def run():
    # Without this, malloc keeps freed memory, and the benchmark would measure the allocator instead of the trainer.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(ranks.Ranks(1)) as rank:
        tiny.make_random(folder, "llama", **MODEL_SIZES)
        mib_by_checkpointing = {}
        for checkpointing in (False, True):
            rank.start(reference.config(folder, gradient_checkpointing=checkpointing))
            rank.run(ours, 16)
            mib_by_checkpointing[checkpointing] = {length: rank.run(ours, length) for length in LENGTHS}
        peer_mib = {length: rank.run(peer, folder, length) for length in LENGTHS}
    our_mib = mib_by_checkpointing[False]
    checkpointed_mib = mib_by_checkpointing[True]
    print("tokens  MiB  with checkpointing  transformers")
    for length in LENGTHS:
        print(f"{length:6} {our_mib[length]:5.0f} {checkpointed_mib[length]:12.0f} {peer_mib[length]:15.0f}")
    cost_growth = (our_mib[16384] - our_mib[8192]) / 8192 / ((our_mib[4096] - our_mib[2048]) / 2048)
    yield {
        "name": "trainer memory: 1.25, over a late token's cost by an early one's",
        "ratio": MAX_COST_GROWTH / cost_growth,
        "target": 1,
    }
    yield {
        "name": "trainer memory at 16,384 tokens: transformers', over ours",
        "ratio": peer_mib[16384] / our_mib[16384],
        "target": 1,
    }
