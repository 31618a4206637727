"""Checks of the fused kernels that run alike on a GPU and, through Triton's interpreter, on a CPU."""

import torch

from rljob.algorithms.distribution import Distribution
from rljob.training import networks
from rljob.training.kernels.base import is_correct
from tests.support import reference


def policy_for(folder, device="cpu", dtype=torch.float32):
    model = reference.load(folder, dtype=dtype).eval()
    for name, weight in model.named_parameters():
        if "norm" in name:  # As initialized, they would hide a missing offset or factor.
            weight.data += 0.2 * torch.randn_like(weight)
    return networks.Policy(model.to(device), torch.device(device), Distribution(0.7), entropy_gradient=True)


def correct_kernels(policy):
    return [kernel for kernel in policy.candidate_kernels if is_correct(kernel, policy.device, policy.model.dtype)]


def scores_and_gradients(policy, rows):
    policy.zero_grad()
    scores = policy(rows)
    (scores * torch.tensor([1, 0.3], device=scores.device)).sum().backward()
    gradients = {name: weight.grad.float() for name, weight in policy.named_parameters() if weight.grad is not None}
    return scores.detach(), gradients
