"""Per-token losses. π is the trainer's probability now, π_old before this batch, μ the engine's when it sampled."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# Beyond this, exp() and its gradient are no longer safe in 32 bits.
MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class Tokens:
    """The sampled tokens of some rows. Only `log_pi_N` and `entropy_N` carry a gradient."""

    log_pi_N: Tensor
    log_pi_old_N: Tensor
    log_mu_N: Tensor
    advantages_N: Tensor
    entropy_N: Tensor
    row_lengths: list[int]


@dataclass(frozen=True)
class Clipping:
    low: float
    high: float
    max_importance: float
    dual: float | None = None


# Each token's loss, and whether clipping changed it.
PolicyLoss = Callable[[Tokens], tuple[Tensor, Tensor]]


def clipped(tokens: Tokens, clipping: Clipping) -> tuple[Tensor, Tensor]:
    """-min(π_old/μ, cap) · min(r·A, clip(r)·A), with r = π/π_old."""
    return _pessimistic(_ratio(tokens.log_pi_N - tokens.log_pi_old_N), tokens, clipping)


def gspo(tokens: Tokens, clipping: Clipping) -> tuple[Tensor, Tensor]:
    """Zheng et al. (2025): r is the geometric mean over the row. This is their form for advantages by token."""
    changes = (tokens.log_pi_N - tokens.log_pi_old_N).detach().split(tokens.row_lengths)
    of_row_N = torch.cat([each.mean().expand_as(each) for each in changes])
    return _pessimistic(_ratio(of_row_N + tokens.log_pi_N - tokens.log_pi_N.detach()), tokens, clipping)


def cispo(tokens: Tokens, clipping: Clipping) -> tuple[Tensor, Tensor]:
    """MiniMax (2025): the ratio is clipped as a weight, so no token loses its gradient."""
    ratio_N = _ratio(tokens.log_pi_N - tokens.log_pi_old_N).detach()
    weight_N = ratio_N.clamp(1 - clipping.low, 1 + clipping.high)
    return -_importance(tokens, clipping) * weight_N * tokens.advantages_N * tokens.log_pi_N, weight_N != ratio_N


def value_error(values_N: Tensor, old_values_N: Tensor, returns_N: Tensor, clip: float | None) -> Tensor:
    errors_N = (values_N - returns_N) ** 2
    if clip is not None:
        near_N = old_values_N + (values_N - old_values_N).clamp(-clip, clip)
        errors_N = torch.maximum(errors_N, (near_N - returns_N) ** 2)
    return errors_N / 2


def divergence(log_p_N: Tensor, log_q_N: Tensor) -> Tensor:
    """r - ln r - 1 with r = q/p. On tokens drawn from p it estimates KL(p‖q), and it is never negative."""
    log_ratio_N = (log_q_N - log_p_N).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return log_ratio_N.expm1() - log_ratio_N


def _pessimistic(ratio_N: Tensor, tokens: Tokens, clipping: Clipping) -> tuple[Tensor, Tensor]:
    gain_N = ratio_N * tokens.advantages_N
    objective_N = torch.minimum(gain_N, ratio_N.clamp(1 - clipping.low, 1 + clipping.high) * tokens.advantages_N)
    if clipping.dual is not None:
        floor_N = clipping.dual * tokens.advantages_N
        objective_N = torch.where(tokens.advantages_N < 0, torch.maximum(objective_N, floor_N), objective_N)
    return -_importance(tokens, clipping) * objective_N, objective_N != gain_N


def _importance(tokens: Tokens, clipping: Clipping) -> Tensor:
    return _ratio(tokens.log_pi_old_N - tokens.log_mu_N).clamp(max=clipping.max_importance)


def _ratio(log_ratio_N: Tensor) -> Tensor:
    return log_ratio_N.clamp(max=MAX_LOG_RATIO).exp()
