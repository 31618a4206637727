"""Per-token losses of the policy and the critic.

π is the trainer's policy now, π_old its policy at the start of the step, and μ the engine's policy when it sampled.
A is the advantage. Tensor suffix: N sampled token.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# Beyond this, exp() and its gradient are no longer safe in 32 bits.
MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class LossInputs:
    """A policy loss's inputs, for the sampled tokens of some rows. Only `log_pi_N` and `entropy_N` carry a gradient."""

    log_pi_N: Tensor
    log_pi_old_N: Tensor
    log_mu_N: Tensor
    advantages_N: Tensor
    entropy_N: Tensor
    row_lengths: list[int]
    """The number of sampled tokens in each row."""
    tokens_N: Tensor | None = None
    """The sampled token ids."""
    log_teacher_N: Tensor | None = None
    """The teacher's log-probabilities at temperature 1, if the job has a teacher."""
    log_reference_N: Tensor | None = None
    """The reference model's log-probabilities, if the job has loaded it."""


@dataclass(frozen=True)
class Clipping:
    """The limits of a policy loss. The ratio π/π_old is clipped to the range from 1 - `low` to 1 + `high`."""

    low: float
    high: float
    max_importance: float
    """The cap on the importance weight π_old/μ."""
    dual: float | None = None
    """Dual clipping: the cap on the ratio for tokens with a negative advantage."""


# Returns each token's loss, and whether clipping changed it.
PolicyLoss = Callable[[LossInputs], tuple[Tensor, Tensor]]


def ppo_clip(tokens: LossInputs, clipping: Clipping) -> tuple[Tensor, Tensor]:
    """Computes PPO's clipped loss, -min(π_old/μ, cap) · min(r·A, clip(r)·A), with r = π/π_old."""
    return _clipped_surrogate(_ratio(tokens.log_pi_N - tokens.log_pi_old_N), tokens, clipping)


def gspo(tokens: LossInputs, clipping: Clipping) -> tuple[Tensor, Tensor]:
    """Computes the GSPO loss (Zheng et al., 2025), in which r is the geometric mean of π/π_old over the row.

    This is the paper's variant for per-token advantages.
    """
    log_ratios = (tokens.log_pi_N - tokens.log_pi_old_N).detach().split(tokens.row_lengths)
    row_means_N = torch.cat([row.mean().expand_as(row) for row in log_ratios])
    return _clipped_surrogate(_ratio(row_means_N + tokens.log_pi_N - tokens.log_pi_N.detach()), tokens, clipping)


def cispo(tokens: LossInputs, clipping: Clipping) -> tuple[Tensor, Tensor]:
    """Computes the CISPO loss (MiniMax, 2025). The clipped ratio is only a weight, so no token loses its gradient."""
    ratio_N = _ratio(tokens.log_pi_N - tokens.log_pi_old_N).detach()
    weight_N = ratio_N.clamp(1 - clipping.low, 1 + clipping.high)
    loss_N = -_importance_weight(tokens, clipping) * weight_N * tokens.advantages_N * tokens.log_pi_N
    return loss_N, weight_N != ratio_N


def value_loss(values_N: Tensor, old_values_N: Tensor, returns_N: Tensor, clip: float | None) -> Tensor:
    """Returns the critic's loss: half the squared error, with PPO's value clipping if `clip` is set."""
    errors_N = (values_N - returns_N) ** 2
    if clip is not None:
        clipped_values_N = old_values_N + (values_N - old_values_N).clamp(-clip, clip)
        errors_N = torch.maximum(errors_N, (clipped_values_N - returns_N) ** 2)
    return errors_N / 2


def approx_kl(log_p_N: Tensor, log_q_N: Tensor) -> Tensor:
    """Returns r - ln r - 1 with r = q/p, which estimates KL(p‖q) on tokens drawn from p, and is never negative."""
    log_ratio_N = (log_q_N - log_p_N).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return log_ratio_N.expm1() - log_ratio_N


def _clipped_surrogate(ratio_N: Tensor, tokens: LossInputs, clipping: Clipping) -> tuple[Tensor, Tensor]:
    unclipped_N = ratio_N * tokens.advantages_N
    objective_N = torch.minimum(unclipped_N, ratio_N.clamp(1 - clipping.low, 1 + clipping.high) * tokens.advantages_N)
    if clipping.dual is not None:
        floor_N = clipping.dual * tokens.advantages_N
        objective_N = torch.where(tokens.advantages_N < 0, torch.maximum(objective_N, floor_N), objective_N)
    return -_importance_weight(tokens, clipping) * objective_N, objective_N != unclipped_N


def _importance_weight(tokens: LossInputs, clipping: Clipping) -> Tensor:
    """Returns min(π_old/μ, cap), which corrects for the difference between the engine's policy and the trainer's."""
    return _ratio(tokens.log_pi_old_N - tokens.log_mu_N).clamp(max=clipping.max_importance)


def _ratio(log_ratio_N: Tensor) -> Tensor:
    return log_ratio_N.clamp(max=MAX_LOG_RATIO).exp()
