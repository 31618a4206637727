"""Per-token losses. π is the trainer's probability now, π_old before this batch, μ the engine's when it sampled."""

import torch
from torch import Tensor

CLIP_LOW, CLIP_HIGH = 0.8, 1.28
MAX_IMPORTANCE = 2.0


def clipped_policy_loss(log_pi_N: Tensor, log_pi_old_N: Tensor, log_mu_N: Tensor, advantages_N: Tensor) -> Tensor:
    """-min(π_old/μ, 2) · min(r·A, clip(r)·A), with r = π/π_old."""
    importance_N = (log_pi_old_N - log_mu_N).detach().exp().clamp(max=MAX_IMPORTANCE)
    ratio_N = (log_pi_N - log_pi_old_N.detach()).exp()
    clipped_N = ratio_N.clamp(CLIP_LOW, CLIP_HIGH)
    return -importance_N * torch.minimum(ratio_N * advantages_N, clipped_N * advantages_N)


def on_policy_loss(log_pi_N: Tensor, log_mu_N: Tensor, advantages_N: Tensor) -> Tensor:
    """With one optimizer step a batch π_old is π, and needs no forward pass of its own."""
    return clipped_policy_loss(log_pi_N, log_pi_N, log_mu_N, advantages_N)


def mismatch(log_pi_N: Tensor, log_mu_N: Tensor) -> Tensor:
    """r - ln r - 1 with r = π/μ: an estimate of KL(μ‖π) that is never negative."""
    log_ratio_N = (log_pi_N - log_mu_N).detach()
    return log_ratio_N.expm1() - log_ratio_N
