"""Advantage estimators, which turn a step's episodes into an advantage for each sampled token.

Tensor suffixes: K turn of an episode, N sampled token.
"""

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
    """What an estimator needs to know about one episode. All floats are float64."""

    environment: str
    group: int
    """The index of the episode's group within the step."""
    rewards_K: Tensor
    lengths_K: Tensor
    """The number of sampled tokens in each turn."""
    penalties_N: Tensor | None = None
    """The KL penalty of each token, which is subtracted from its reward."""
    values_N: Tensor | None = None
    """The critic's value of the state before each token."""
    last_value: float = 0.0
    """The critic's value of the state after the last token, if the episode was cut off there."""

    @property
    def ends_K(self) -> Tensor:
        """The index of each turn's last token."""
        return self.lengths_K.cumsum(0) - 1

    @property
    def rewards_N(self) -> Tensor:
        """Per-token rewards: each turn's reward on its last token, minus the penalties."""
        rewards_N = self.rewards_K.new_zeros(int(self.lengths_K.sum())).index_copy(0, self.ends_K, self.rewards_K)
        return rewards_N if self.penalties_N is None else rewards_N - self.penalties_N

    def expand_to_tokens(self, scores_K: Tensor) -> Tensor:
        """Gives each token its turn's score. A single score applies to all turns."""
        return scores_K.expand(len(self.lengths_K)).repeat_interleave(self.lengths_K)


# Takes all of a step's episodes, and returns each one's per-token advantages.
Estimator = Callable[[Sequence[Experience]], list[Tensor]]


def relative_to_baseline(
    episodes: Sequence[Experience], baseline: Baseline, divide_by_std: bool, turn_gamma: float | None = None
) -> list[Tensor]:
    """Returns each episode's total reward or, with `turn_gamma`, each turn's return, minus a baseline.

    This is the estimator of GRPO, RLOO, and REINFORCE with a return for each turn.
    """
    if turn_gamma is None:
        scores = [episode.rewards_K.sum()[None] for episode in episodes]
    else:
        scores = [advantages.discounted_returns(episode.rewards_K, turn_gamma) for episode in episodes]
    if baseline != "none":
        for indices in baseline_groups(episodes, baseline):
            pooled = torch.cat([scores[index] for index in indices])
            centred = advantages.centred(pooled, divide_by_std, leave_one_out=baseline == "leaveOneOut")
            sizes = [len(scores[index]) for index in indices]
            for index, scores_K in zip(indices, centred.split(sizes), strict=True):
                scores[index] = scores_K
    return [episode.expand_to_tokens(scores_K) for episode, scores_K in zip(episodes, scores, strict=True)]


def token_returns(episodes: Sequence[Experience], gamma: float) -> list[Tensor]:
    """Returns each token's discounted return. With whitening, this is REINFORCE++."""
    return [advantages.discounted_returns(episode.rewards_N, gamma) for episode in episodes]


def gae_with_critic(
    episodes: Sequence[Experience], gamma: float, turn_gamma: float, gae_lambda: float, bi_level: bool
) -> list[Tensor]:
    """Returns PPO's advantages. `gamma` discounts between the tokens of a turn, and `turn_gamma` between turns."""

    def estimate(episode: Experience) -> Tensor:
        assert episode.values_N is not None
        if bi_level:
            return advantages.bi_level_gae(
                episode.rewards_N, episode.values_N, episode.ends_K, episode.last_value, gamma, turn_gamma, gae_lambda
            )
        discounts_N = torch.full_like(episode.values_N, gamma).index_fill(0, episode.ends_K, turn_gamma)
        return advantages.gae(episode.rewards_N, episode.values_N, episode.last_value, discounts_N, gae_lambda)

    return [estimate(episode) for episode in episodes]


def whiten_and_clip(advantages_N: Tensor, whiten: bool, clip: float | None) -> Tensor:
    """Whitens all of a step's advantages together if `whiten` is set, and then clips them to ±`clip` if that is set."""
    if whiten:
        advantages_N = advantages.centred(advantages_N, divide_by_std=True)
    return advantages_N if clip is None else advantages_N.clamp(-clip, clip)


def baseline_groups(episodes: Sequence[Experience], baseline: Baseline) -> list[list[int]]:
    """Partitions the episodes' indices into the sets that share a baseline."""
    indices: dict[Hashable, list[int]] = defaultdict(list)
    for index, episode in enumerate(episodes):
        if baseline == "batch":
            indices[None].append(index)
        elif baseline == "environment":
            indices[episode.environment].append(index)
        else:
            indices[episode.group].append(index)
    return list(indices.values())
