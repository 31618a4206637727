"""Building blocks of the advantage estimators: centring, discounting and GAE.

Tensor suffixes: K turn of an episode, N sampled token.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

EPSILON = 1e-6


def centred(scores: Tensor, divide_by_std: bool = False, leave_one_out: bool = False) -> Tensor:
    """Returns each score minus the mean of all scores or, with `leave_one_out`, minus the mean of the others.

    With `divide_by_std`, the results are divided by the standard deviation of all scores.
    """
    # The mean of equal floats may differ from them in the last bit, and Adam would amplify that to a full-size update.
    if (scores == scores[0]).all():
        return torch.zeros_like(scores)
    differences = scores - scores.mean()
    if leave_one_out:
        differences *= len(scores) / (len(scores) - 1)
    return differences / (scores.std() + EPSILON) if divide_by_std else differences


def discounted_returns(rewards: Tensor, discounts: Tensor | float) -> Tensor:
    """Returns G_t = r_t + discount_t · G_{t+1} for every t."""
    factors = discounts.tolist() if isinstance(discounts, Tensor) else [discounts] * len(rewards)
    total = 0.0
    totals = []
    for reward, factor in zip(reversed(rewards.tolist()), reversed(factors), strict=True):
        total = reward + factor * total
        totals.append(total)
    return rewards.new_tensor(totals[::-1])


def gae(rewards: Tensor, values: Tensor, last_value: float, discounts: Tensor | float, gae_lambda: float) -> Tensor:
    """Returns generalized advantage estimates (Schulman et al., 2016).

    `last_value` is the value of the state after the last reward, which is 0 unless the episode was cut off.
    """
    next_values = torch.cat([values[1:], values.new_tensor([last_value])])
    return discounted_returns(rewards + discounts * next_values - values, discounts * gae_lambda)


def bi_level_gae(
    rewards_N: Tensor,
    values_N: Tensor,
    ends_K: Tensor,
    last_value: float,
    gamma: float,
    turn_gamma: float,
    gae_lambda: float,
) -> Tensor:
    """Returns RAGEN's bi-level GAE.

    GAE first runs across the turns' last tokens, whose indices are `ends_K`. The resulting returns then serve as the
    rewards of a second GAE within each turn.
    """
    turn_returns_K = gae(rewards_N[ends_K], values_N[ends_K], last_value, turn_gamma, gae_lambda) + values_N[ends_K]
    discounts_N = torch.full_like(values_N, gamma).index_fill(0, ends_K, 0.0)
    return gae(rewards_N.index_copy(0, ends_K, turn_returns_K), values_N, 0.0, discounts_N, gae_lambda)


def highest_variance_groups(rewards: Sequence[Sequence[float]], fraction: float) -> list[int]:
    """Returns the ascending indices of the `fraction` of groups whose rewards vary most: RAGEN's variance filter."""
    variances = [torch.tensor(group, dtype=torch.float64).var(correction=0).item() for group in rewards]
    count = max(1, math.floor(round(fraction * len(rewards), 6)))
    highest_first = sorted(range(len(rewards)), key=lambda index: -variances[index])
    return sorted(highest_first[:count])
