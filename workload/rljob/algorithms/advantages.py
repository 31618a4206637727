"""The pieces that advantages are made of."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

EPSILON = 1e-6


def centred(scores: Tensor, divide_by_std: bool = False, leave_one_out: bool = False) -> Tensor:
    """Each score less the mean of them all, or of the others."""
    # The mean of equal floats may differ from them in the last bit, and Adam would scale that noise up to a full step.
    if (scores == scores[0]).all():
        return torch.zeros_like(scores)
    differences = scores - scores.mean()
    if leave_one_out:
        differences *= len(scores) / (len(scores) - 1)
    return differences / (scores.std() + EPSILON) if divide_by_std else differences


def discounted(rewards: Tensor, discounts: Tensor | float) -> Tensor:
    """G_t = r_t + discount_t · G_{t+1}."""
    factors = discounts.tolist() if isinstance(discounts, Tensor) else [discounts] * len(rewards)
    total, totals = 0.0, []
    for reward, factor in zip(reversed(rewards.tolist()), reversed(factors), strict=True):
        total = reward + factor * total
        totals.append(total)
    return rewards.new_tensor(totals[::-1])


def gae(rewards: Tensor, values: Tensor, last_value: float, discounts: Tensor | float, trace: float) -> Tensor:
    """Schulman et al. (2016). `last_value` is that of the state after the end: 0 unless the episode was cut off."""
    next_values = torch.cat([values[1:], values.new_tensor([last_value])])
    return discounted(rewards + discounts * next_values - values, discounts * trace)


def bi_level_gae(
    rewards_N: Tensor,
    values_N: Tensor,
    ends_K: Tensor,
    last_value: float,
    gamma: float,
    turn_gamma: float,
    trace: float,
) -> Tensor:
    """RAGEN's: GAE over the turns' last tokens, whose returns then reward GAE within each turn."""
    turn_returns_K = gae(rewards_N[ends_K], values_N[ends_K], last_value, turn_gamma, trace) + values_N[ends_K]
    within_N = torch.full_like(values_N, gamma).index_fill(0, ends_K, 0.0)
    return gae(rewards_N.index_copy(0, ends_K, turn_returns_K), values_N, 0.0, within_N, trace)


def most_varied(rewards: Sequence[Sequence[float]], share: float) -> list[int]:
    """The groups that RAGEN's variance filter keeps, in their order."""
    spreads = [torch.tensor(group, dtype=torch.float64).var(correction=0).item() for group in rewards]
    kept = max(1, math.floor(round(share * len(rewards), 6)))
    return sorted(sorted(range(len(rewards)), key=lambda index: -spreads[index])[:kept])
