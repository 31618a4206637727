"""Expert parallelism on one GPU: a group of one rank still runs the exchange over NCCL, and the grouped kernels."""

import contextlib
import dataclasses
import os

import pytest

from tests.support import ranks as processes
from tests.support import reference, tiny

pytestmark = pytest.mark.gpu
GPU = not os.environ.get("RLJOB_GPU_REHEARSAL")


@pytest.fixture(scope="module")
def rank():
    with contextlib.closing(processes.Ranks(1, gpus=GPU)) as started:
        yield started


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 16}),
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 4, "sliding_window": 5}),
    ],
)
def test_exchanged_tokens_give_the_models_own_gradient_in_bf16(rank, tmp_path, model_type, sizes):
    """Every token uses every expert, so that rounding cannot change the routing from the fp32 reference's."""
    folder = tiny.make_random(tmp_path, model_type, **sizes)
    batch = reference.episodes(folder, [0.05, -0.02, 0.03, -0.04], noise=0)
    config = reference.config(folder, zero=3, bf16=True, expert_parallel=1, gradient_checkpointing=True)
    rank.start(dataclasses.replace(config, gpu=GPU))
    assert rank.learn(batch)["mismatch"] < 0.01
    reference.assert_close(rank.gradient(), reference.expected_gradient(folder, batch)[0], 0.15)


def test_experts_without_a_token_get_a_gradient_of_zero(rank, tmp_path):
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
    folder = tiny.make_random(tmp_path, "glm4_moe", **sizes)
    model = reference.load(folder)
    model.model.layers[1].mlp.gate.e_score_correction_bias[1:3] = 10
    model.save_pretrained(folder)
    batch = reference.episodes(folder, [0.05, -0.02, 0.03, -0.04], noise=0)
    rank.start(dataclasses.replace(reference.config(folder, zero=3, bf16=True, expert_parallel=1), gpu=GPU))
    rank.learn(batch)

    gradient = rank.gradient()
    by_expert = gradient["model.layers.1.mlp.experts.down_proj"].flatten(1).any(dim=1)
    assert by_expert.tolist() == [False, True, True, False]
    reference.assert_close(gradient, reference.expected_gradient(folder, batch)[0], 0.15)
