"""Saving from a GPU, and resuming onto one."""

import contextlib
import dataclasses
import os

import pytest
import torch

from rljob.training.messages import STATE_KINDS
from tests.support import ranks as processes
from tests.support import reference

pytestmark = pytest.mark.gpu
GPU = not os.environ.get("RLJOB_GPU_REHEARSAL")
SETTINGS = [{"zero": 1}, {"zero": 2}, {"zero": 3}, {"zero": 2, "offload": True}, {"zero": 3, "offload": True}]


@pytest.fixture(scope="module")
def rank():
    with contextlib.closing(processes.Ranks(1, gpus=GPU)) as started:
        yield started


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: "-".join(map(str, settings.values())))
def test_a_resumed_rank_has_the_saved_state_and_takes_the_same_step(rank, tiny_model, tmp_path, settings):
    config = dataclasses.replace(reference.config(tiny_model, bf16=True, **settings), gpu=GPU)
    first, second = (reference.episodes(tiny_model, [0.5, -0.5, 0.2], seed) for seed in range(2))
    rank.start(config)
    rank.learn(first)
    saved = rank.dump()
    checkpoint = rank.save(tmp_path)
    [part] = rank.call("export_parts")
    working_weights = rank.call("dump", part)
    rank.learn(second, step=2)
    expected = {kind: rank.state(kind) for kind in STATE_KINDS}

    rank.start(config)
    assert rank.call("dump", part) != working_weights
    rank.restore(checkpoint)
    assert rank.dump() == saved
    assert rank.call("dump", part) == working_weights
    rank.learn(second, step=2)
    # A GPU's backward pass adds in no fixed order.
    for kind, tensors in expected.items():
        found = rank.state(kind)
        difference = torch.cat([(found[name] - tensor).flatten() for name, tensor in tensors.items()])
        change = torch.cat(
            [(tensor.flatten() - _as_tensor(saved["policy", kind, name])) for name, tensor in tensors.items()]
        )
        assert difference.norm() < 0.02 * change.norm()


def _as_tensor(content):
    return torch.frombuffer(bytearray(content), dtype=torch.float32)
