"""The probes with which the trainer compares an optimization with the plain code."""

from types import SimpleNamespace

import torch

from rljob.algorithms.distribution import Distribution
from rljob.models import network
from rljob.models.files import ModelFiles
from rljob.training import probes
from rljob.training.networks import Policy
from tests.support import tiny


def test_a_steady_policy_does_not_magnify_rounding_in_its_routers(tmp_path):
    """A GPU's kernels round differently from each other, and a CPU's hardly do, so the test rounds the routers."""
    sizes = {"num_hidden_layers": 8, "num_experts": 64, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    folder = tiny.make_random(tmp_path, "qwen3_moe", **sizes, norm_topk_prob=True, initializer_range=0.2)
    model = network.load(ModelFiles(str(folder)), bf16=False).requires_grad_(False)
    policy = Policy(model, torch.device("cpu"), Distribution(), entropy_gradient=False)
    trainer = SimpleNamespace(network=policy, predict=policy)
    rows = [probes.random_row(trainer, probes.PROBE_TOKENS, seed) for seed in range(16)]
    routers = [layer.mlp.gate.weight for layer in model.model.layers]
    exact = [weight.clone() for weight in routers]

    def scores(dtype):
        for weight, values in zip(routers, exact, strict=True):
            weight.copy_(values.to(dtype))
        return torch.cat([policy([row])[:, 0] for row in rows])

    def largest_error():
        return (scores(torch.bfloat16) - scores(torch.float32)).abs().max()

    with probes.steady(trainer):
        steady_error = largest_error()
    assert 0 < steady_error < largest_error() / 4
