"""From a step's episodes to an advantage for each of their tokens."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from rljob.algorithms import advantages

Baseline = Literal["group", "leaveOneOut", "environment", "batch", "none"]


@dataclass(frozen=True)
class Experience:
    """One episode, as far as it bears on advantages. Its floats have 64 bits."""

    environment: str
    group: int
    rewards_K: Tensor
    lengths_K: Tensor
    """The tokens that were sampled in each turn."""
    penalties_N: Tensor | None = None
    values_N: Tensor | None = None
    """The critic's, of the state before each token."""
    last_value: float = 0.0

    @property
    def ends_K(self) -> Tensor:
        return self.lengths_K.cumsum(0) - 1

    @property
    def rewards_N(self) -> Tensor:
        rewards_N = self.rewards_K.new_zeros(int(self.lengths_K.sum())).index_copy(0, self.ends_K, self.rewards_K)
        return rewards_N if self.penalties_N is None else rewards_N - self.penalties_N

    def spread(self, scores_K: Tensor) -> Tensor:
        """Gives each token its turn's score, or the episode's if there is only one."""
        return scores_K.expand(len(self.lengths_K)).repeat_interleave(self.lengths_K)


Estimator = Callable[[Sequence[Experience]], list[Tensor]]


def relative(
    episodes: Sequence[Experience], baseline: Baseline, divide_by_std: bool, turn_gamma: float | None = None
) -> list[Tensor]:
    """An episode's reward, or with `turn_gamma` each turn's return, less a baseline: GRPO, RLOO, step REINFORCE."""
    scores = [
        each.rewards_K.sum()[None] if turn_gamma is None else advantages.discounted(each.rewards_K, turn_gamma)
        for each in episodes
    ]
    for peers in () if baseline == "none" else peers_of(episodes, baseline):
        together = torch.cat([scores[index] for index in peers])
        centred = advantages.centred(together, divide_by_std, leave_one_out=baseline == "leaveOneOut")
        for index, own in zip(peers, centred.split([len(scores[index]) for index in peers]), strict=True):
            scores[index] = own
    return [each.spread(own) for each, own in zip(episodes, scores, strict=True)]


def returns(episodes: Sequence[Experience], gamma: float) -> list[Tensor]:
    """Each token's return. Whitened, this is REINFORCE++."""
    return [advantages.discounted(each.rewards_N, gamma) for each in episodes]


def with_critic(
    episodes: Sequence[Experience], gamma: float, turn_gamma: float, trace: float, bi_level: bool
) -> list[Tensor]:
    def estimate(each: Experience) -> Tensor:
        assert each.values_N is not None
        if bi_level:
            return advantages.bi_level_gae(
                each.rewards_N, each.values_N, each.ends_K, each.last_value, gamma, turn_gamma, trace
            )
        discounts_N = torch.full_like(each.values_N, gamma).index_fill(0, each.ends_K, turn_gamma)
        return advantages.gae(each.rewards_N, each.values_N, each.last_value, discounts_N, trace)

    return [estimate(each) for each in episodes]


def finish(advantages_N: Tensor, whiten: bool, clip: float | None) -> Tensor:
    if whiten:
        advantages_N = advantages.centred(advantages_N, divide_by_std=True)
    return advantages_N if clip is None else advantages_N.clamp(-clip, clip)


def peers_of(episodes: Sequence[Experience], baseline: Baseline) -> list[list[int]]:
    peers: dict[Hashable, list[int]] = defaultdict(list)
    for index, each in enumerate(episodes):
        peers[{"environment": each.environment, "batch": None}.get(baseline, each.group)].append(index)
    return list(peers.values())
