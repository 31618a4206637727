"""One distribution over any action space: a choice for each discrete part, and a Gaussian for each number."""

import math
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor, nn

from rljob.gym import spaces

# Finite, so that a choice which does not exist adds 0 to the entropy, and not NaN.
NEVER = -1e9


class SampledAction(NamedTuple):
    """Actions as they were drawn, before any was moved into its bounds."""

    choices_BK: Tensor
    numbers_BD: Tensor


class ActionDistribution(nn.Module):
    places_KN: Tensor
    absent_KN: Tensor
    starts_K: Tensor
    low_D: Tensor
    high_D: Tensor
    centre_D: Tensor
    radius_D: Tensor

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self._leaves = spaces.leaves(space)
        boxes = [leaf for leaf in self._leaves if isinstance(leaf, gym.Box)]
        low, high = (np.concatenate([[], *(getattr(box, name).ravel() for box in boxes)]) for name in ("low", "high"))
        # An end without a bound is taken to be 2 from the other.
        has_low, has_high = np.abs(low) < spaces.NO_BOUND, np.abs(high) < spaces.NO_BOUND
        least = np.where(has_low, low, np.where(has_high, high - 2, -1))
        ends = least, np.where(has_high, high, least + 2)
        parts = [_choices(leaf) for leaf in self._leaves if not isinstance(leaf, gym.Box)]
        counts, starts = (
            np.concatenate([[], *(each[side].ravel() for each in parts)]).astype(np.int64) for side in (0, 1)
        )
        columns = np.arange(counts.max(initial=1))
        absent = columns >= counts[:, None]
        buffers = {
            "places_KN": np.where(absent, 0, len(low) + (counts.cumsum() - counts)[:, None] + columns),
            "absent_KN": absent,
            "starts_K": starts,
            "low_D": low,
            "high_D": high,
            "centre_D": (ends[0] + ends[1]) / 2,
            "radius_D": (ends[1] - ends[0]) / 2,
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)
        self.log_deviation_D = nn.Parameter(torch.zeros(len(low)))
        self._numbers, self._choices = len(low), len(counts)
        self.width = len(low) + int(counts.sum())
        """How many outputs of the network it takes."""

    def draw(self, outputs_BW: Tensor, chance: torch.Generator | None) -> SampledAction:
        """Without `chance`, the likeliest."""
        numbers_BD, logits_BKN = outputs_BW[:, : self._numbers], self._logits(outputs_BW)
        if chance and self._numbers:
            numbers_BD = numbers_BD + self.log_deviation_D.exp() * torch.randn(numbers_BD.shape, generator=chance)
        if chance and self._choices:
            logits_BKN = logits_BKN - torch.empty_like(logits_BKN).exponential_(generator=chance).log()
        return SampledAction(logits_BKN.argmax(-1), numbers_BD)

    def log_probability(self, outputs_BW: Tensor, draw: SampledAction) -> Tensor:
        parts = []
        if self._choices:
            parts.append(self._logits(outputs_BW).log_softmax(-1).gather(2, draw.choices_BK.unsqueeze(2)).sum((1, 2)))
        if self._numbers:
            distance_BD = (draw.numbers_BD - outputs_BW[:, : self._numbers]) * (-self.log_deviation_D).exp()
            parts.append(-distance_BD.square().sum(1) / 2 - self._spread())
        return sum(parts[1:], parts[0])

    def entropy(self, outputs_BW: Tensor) -> Tensor:
        entropy_B = outputs_BW.new_zeros(len(outputs_BW))
        if self._choices:
            log_p_BKN = self._logits(outputs_BW).log_softmax(-1)
            entropy_B = -(log_p_BKN.exp() * log_p_BKN).sum((1, 2))
        return entropy_B + (self._spread() + self._numbers / 2) if self._numbers else entropy_B

    def in_space(self, draw: SampledAction) -> list[Tensor]:
        """A batch for each leaf, of its shape and type, and within its bounds."""
        choices_BK, numbers_BD = draw
        if self._choices:
            choices_BK = choices_BK + self.starts_K
        if self._numbers:
            numbers_BD = (self.centre_D + self.radius_D * numbers_BD).clamp(self.low_D, self.high_D)
        found = []
        for leaf in self._leaves:
            size, kind = math.prod(shape := leaf.shape or ()), np.dtype(leaf.dtype)
            if isinstance(leaf, gym.Box):
                own, numbers_BD = numbers_BD[:, :size], numbers_BD[:, size:]
                own = own if kind.kind == "f" else own.round()
            else:
                own, choices_BK = choices_BK[:, :size], choices_BK[:, size:]
            found.append(own.reshape(own.shape[0], *shape).to(getattr(torch, kind.name)))
        return found

    def _spread(self) -> Tensor:
        return self.log_deviation_D.sum() + self._numbers * math.log(2 * math.pi) / 2

    def _logits(self, outputs_BW: Tensor) -> Tensor:
        if self._choices == 1:
            return (outputs_BW[:, self._numbers :] if self._numbers else outputs_BW).unsqueeze(1)
        return outputs_BW[:, self.places_KN].masked_fill(self.absent_KN, NEVER)


def _choices(leaf: spaces.Leaf) -> tuple[spaces.Array, spaces.Array]:
    """How many values each part has, and its first."""
    if isinstance(leaf, gym.Discrete):
        return np.array(leaf.n), np.array(leaf.start)
    if isinstance(leaf, gym.MultiDiscrete):
        return leaf.nvec, leaf.start
    return np.full(leaf.shape, 2), np.zeros(leaf.shape)
