"""Does the trainer's memory grow linearly with a row's length? The peer is the same model under plain transformers.

The model has SmolLM2-135M's width and vocabulary, and 4 layers. Every token of the row but the first is trained. Each
figure is how far a process's resident memory rises during one step, after a short step has made the optimizer's state.
"""

import contextlib
import os
import re
import tempfile
from pathlib import Path

import numpy as np
import torch

from rljob.episodes import Row, Trajectory
from tests.support import plain, ranks, tiny

LENGTHS = (1024, 2048, 4096, 8192, 16384)
SHAPE = {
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
# The most that a token between 8,192 and 16,384 may cost, over one between 2,048 and 4,096. Quadratic growth gives 4.
MOST_BEND = 1.25


def rise(action):
    def mib(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = mib("VmRSS")
    action()
    return mib("VmHWM") - before


def ours(seat, length):
    row = Row.with_sampled_suffix(np.arange(length), length - 1)
    return rise(lambda: ranks.call(seat, "learn", [[Trajectory("a", (row,), (length - 1,), (1.0,))]], 1))


def peer(seat, folder, length):
    model, tokens = plain.load(folder), torch.arange(length)[None]
    model(tokens[:, :8], labels=tokens[:, :8]).loss.backward()
    return rise(lambda: model(tokens, labels=tokens, use_cache=False).loss.backward())


def run():
    # Else the allocator keeps what was freed, and the figures are its own.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(ranks.Ranks(1)) as rank:
        tiny.make_random(folder, "llama", **SHAPE)
        found = {}
        for checkpointing in (False, True):
            rank.start(plain.config(folder, gradient_checkpointing=checkpointing))
            rank.run(ours, 16)
            found[checkpointing] = {length: rank.run(ours, length) for length in LENGTHS}
        theirs = {length: rank.run(peer, folder, length) for length in LENGTHS}
    print("tokens  MiB  with checkpointing  transformers")
    for length in LENGTHS:
        print(f"{length:6} {found[False][length]:5.0f} {found[True][length]:12.0f} {theirs[length]:15.0f}")
    own = found[False]
    bend = (own[16384] - own[8192]) / 8192 / ((own[4096] - own[2048]) / 2048)
    yield {
        "name": "trainer memory: 1.25, over a late token's cost by an early one's",
        "ratio": MOST_BEND / bend,
        "target": 1,
    }
    yield {
        "name": "trainer memory at 16,384 tokens: transformers', over ours",
        "ratio": theirs[16384] / own[16384],
        "target": 1,
    }
