"""The policy's distribution over any action space: a categorical for each discrete part, a Gaussian for each number.

Tensor suffixes: B row of the batch, K discrete part of the action, N option of a discrete part (padded to the largest),
D continuous part, W output of the actor.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor, nn

from rljob.gym import spaces

# The logit of a padding option. It is finite so that the option adds 0 to the entropy, and not NaN.
MASKED_LOGIT = -1e9


class SampledAction(NamedTuple):
    """A batch of actions as they were sampled, before `ActionDistribution.in_space` shifts, scales and clips them."""

    choices_BK: Tensor
    """The index of the option that was chosen for each discrete part."""
    numbers_BD: Tensor
    """The value of each continuous part, on a scale on which its bounds are -1 and 1."""


class ActionDistribution(nn.Module):
    """Interprets the actor's outputs: first the mean of each continuous part, then the logits of each discrete part.

    The Gaussians' standard deviations are learned parameters that do not depend on the observation.
    """

    places_KN: Tensor
    """The index of each option's logit among the actor's outputs."""
    absent_KN: Tensor
    """Whether an option is only padding."""
    starts_K: Tensor
    """The value of each discrete part's first option."""
    low_D: Tensor
    high_D: Tensor
    centre_D: Tensor
    radius_D: Tensor
    """With `centre_D`, maps the range from -1 to 1 onto each continuous part's bounds."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self._leaves = spaces.leaves(space)

        boxes = [leaf for leaf in self._leaves if isinstance(leaf, gym.Box)]
        low = _concatenate([box.low for box in boxes])
        high = _concatenate([box.high for box in boxes])
        # For scaling, a missing bound is placed at a distance of 2 from the other, or at ±1 if both are missing.
        has_low = np.abs(low) < spaces.NO_BOUND
        has_high = np.abs(high) < spaces.NO_BOUND
        finite_low = np.where(has_low, low, np.where(has_high, high - 2, -1))
        finite_high = np.where(has_high, high, finite_low + 2)

        discrete = [_discrete_options(leaf) for leaf in self._leaves if not isinstance(leaf, gym.Box)]
        counts = _concatenate([count for count, _ in discrete]).astype(np.int64)
        starts = _concatenate([start for _, start in discrete]).astype(np.int64)
        options = np.arange(counts.max(initial=1))
        absent = options >= counts[:, None]
        first_logits = len(low) + (counts.cumsum() - counts)

        buffers = {
            "places_KN": np.where(absent, 0, first_logits[:, None] + options),
            "absent_KN": absent,
            "starts_K": starts,
            "low_D": low,
            "high_D": high,
            "centre_D": (finite_low + finite_high) / 2,
            "radius_D": (finite_high - finite_low) / 2,
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)
        self.log_deviation_D = nn.Parameter(torch.zeros(len(low)))
        self._continuous_count = len(low)
        self._discrete_count = len(counts)
        self.width = len(low) + int(counts.sum())
        """The number of outputs that the actor must have."""

    def draw(self, outputs_BW: Tensor, generator: torch.Generator | None) -> SampledAction:
        """Samples actions. Without a generator, returns the most likely ones."""
        numbers_BD = outputs_BW[:, : self._continuous_count]
        logits_BKN = self._logits(outputs_BW)
        if generator and self._continuous_count:
            numbers_BD = numbers_BD + self.log_deviation_D.exp() * torch.randn(numbers_BD.shape, generator=generator)
        if generator and self._discrete_count:
            # The Gumbel-max trick: the argmax of the noisy logits is a sample from their softmax.
            logits_BKN = logits_BKN - torch.empty_like(logits_BKN).exponential_(generator=generator).log()
        return SampledAction(logits_BKN.argmax(-1), numbers_BD)

    def log_probability(self, outputs_BW: Tensor, actions: SampledAction) -> Tensor:
        """Returns each action's log-probability, summed over its parts."""
        terms = []
        if self._discrete_count:
            log_p_BKN = self._logits(outputs_BW).log_softmax(-1)
            terms.append(log_p_BKN.gather(2, actions.choices_BK.unsqueeze(2)).sum((1, 2)))
        if self._continuous_count:
            z_scores_BD = (actions.numbers_BD - outputs_BW[:, : self._continuous_count]) * (-self.log_deviation_D).exp()
            terms.append(-z_scores_BD.square().sum(1) / 2 - self._log_normalizer())
        return sum(terms[1:], terms[0])

    def entropy(self, outputs_BW: Tensor) -> Tensor:
        entropy_B = outputs_BW.new_zeros(len(outputs_BW))
        if self._discrete_count:
            log_p_BKN = self._logits(outputs_BW).log_softmax(-1)
            entropy_B = -(log_p_BKN.exp() * log_p_BKN).sum((1, 2))
        if self._continuous_count:
            entropy_B = entropy_B + (self._log_normalizer() + self._continuous_count / 2)
        return entropy_B

    def in_space(self, actions: SampledAction) -> list[Tensor]:
        """Converts sampled actions to a batch for each leaf of the space, with the leaf's shape, dtype and bounds."""
        choices_BK, numbers_BD = actions
        if self._discrete_count:
            choices_BK = choices_BK + self.starts_K
        if self._continuous_count:
            numbers_BD = (self.centre_D + self.radius_D * numbers_BD).clamp(self.low_D, self.high_D)
        batches = []
        for leaf in self._leaves:
            shape = leaf.shape or ()
            size = math.prod(shape)
            dtype = np.dtype(leaf.dtype)
            if isinstance(leaf, gym.Box):
                values = numbers_BD[:, :size]
                numbers_BD = numbers_BD[:, size:]
                if dtype.kind != "f":
                    values = values.round()
            else:
                values = choices_BK[:, :size]
                choices_BK = choices_BK[:, size:]
            batches.append(values.reshape(values.shape[0], *shape).to(getattr(torch, dtype.name)))
        return batches

    def _log_normalizer(self) -> Tensor:
        """Returns the log of the Gaussians' joint normalizing constant."""
        return self.log_deviation_D.sum() + self._continuous_count * math.log(2 * math.pi) / 2

    def _logits(self, outputs_BW: Tensor) -> Tensor:
        """Returns the discrete parts' logits, with the axes BKN."""
        if self._discrete_count == 1:  # A single part needs no padding.
            logits_BN = outputs_BW[:, self._continuous_count :] if self._continuous_count else outputs_BW
            return logits_BN.unsqueeze(1)
        return outputs_BW[:, self.places_KN].masked_fill(self.absent_KN, MASKED_LOGIT)


def _discrete_options(leaf: spaces.Leaf) -> tuple[spaces.Array, spaces.Array]:
    """Returns the number of options of each part of a discrete leaf, and the value of each part's first option."""
    if isinstance(leaf, gym.Discrete):
        return np.array(leaf.n), np.array(leaf.start)
    if isinstance(leaf, gym.MultiDiscrete):
        return leaf.nvec, leaf.start
    return np.full(leaf.shape, 2), np.zeros(leaf.shape)


def _concatenate(arrays: list[spaces.Array]) -> spaces.Array:
    """Flattens any number of arrays, including none, into one float64 vector."""
    return np.concatenate([[], *(array.ravel() for array in arrays)])
