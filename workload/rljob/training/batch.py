"""The episodes of one step, laid out for training.

Tensor suffix: N sampled token.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from rljob.algorithms.estimators import Experience
from rljob.episodes import Trajectory

# The rows of one optimizer step: each row's index, with the weight that each of its tokens has in the loss.
Minibatch = dict[int, float]


class Batch:
    """A step's episodes and their rows. Every per-token quantity is one flat tensor, with the rows in order."""

    def __init__(self, groups: Sequence[Sequence[Trajectory]], device: torch.device) -> None:
        self.episodes = [episode for group in groups for episode in group]
        self.rows = [row for episode in self.episodes for row in episode.rows]
        self.row_lengths = [len(row.log_mu_N) for row in self.rows]
        """The number of sampled tokens in each row."""
        self.log_mu_N = torch.from_numpy(np.concatenate([row.log_mu_N for row in self.rows])).to(device)
        """The log-probabilities that the engine reported when it sampled."""
        self.tokens_N = torch.from_numpy(np.concatenate([row.tokens_T[row.sampled_T] for row in self.rows])).to(
            device, torch.long
        )
        """The sampled token ids."""
        self._episode_groups = [number for number, group in enumerate(groups) for _ in group]
        self._episode_lengths = [sum(episode.turn_lengths) for episode in self.episodes]
        self._first_rows = [0, *itertools.accumulate(len(episode.rows) for episode in self.episodes)]
        self._token_indices = torch.arange(len(self.log_mu_N), device=device).split(self.row_lengths)

    def token_indices(self, rows: Sequence[int]) -> Tensor:
        """Returns the indices of those rows' sampled tokens in a flat tensor."""
        return torch.cat([self._token_indices[row] for row in rows])

    def nonzero_rows(self, values_N: Tensor) -> set[int]:
        """Returns the indices of the rows in which any token has a nonzero value."""
        return {row for row, values in enumerate(values_N.cpu().split(self.row_lengths)) if values.any()}

    def experience(
        self, penalties_N: Tensor | None, values_N: Tensor | None, last_values: Sequence[float]
    ) -> list[Experience]:
        """Returns the advantage estimator's input for each episode."""
        penalties = self._split_by_episode(penalties_N)
        values = self._split_by_episode(values_N)
        return [
            Experience(
                episode.environment,
                self._episode_groups[index],
                torch.tensor(episode.turn_rewards, dtype=torch.float64),
                torch.tensor(episode.turn_lengths),
                penalties[index],
                values[index],
                last_values[index],
            )
            for index, episode in enumerate(self.episodes)
        ]

    def log_teacher_N(self) -> Tensor | None:
        """Returns the log-probabilities that the teacher's engines have given the episodes, or None if it has none."""
        scores = [episode.log_teacher_N for episode in self.episodes if episode.log_teacher_N is not None]
        if not scores:
            return None
        assert len(scores) == len(self.episodes)
        return torch.from_numpy(np.concatenate(scores)).to(self.log_mu_N.device)

    def untruncated_N(self) -> Tensor:
        """Returns a mask of the tokens that belong to episodes in which no reply was truncated."""
        mask_N = np.repeat([not episode.truncated for episode in self.episodes], self._episode_lengths)
        return torch.from_numpy(mask_N).to(self.log_mu_N.device)

    def minibatches(self, count: int, by_episode: bool, seed: int, mask_truncated: bool = False) -> Iterator[Minibatch]:
        """Shuffles the episodes, and splits them into at most `count` minibatches.

        The weights make the loss a mean over all tokens or, with `by_episode`, a mean of the episodes' own means.
        With `mask_truncated`, episodes in which a reply reached its token limit are left out.
        """
        order = np.random.RandomState(seed % 2**32).permutation(len(self.episodes))
        if mask_truncated:
            order = order[[not self.episodes[index].truncated for index in order]]
        if len(order) == 0:
            return
        for split in np.array_split(order, min(count, len(order))):
            episodes = sorted(split.tolist())
            tokens = sum(self._episode_lengths[episode] for episode in episodes)
            yield {
                row: 1 / (len(episodes) * self._episode_lengths[episode] if by_episode else tokens)
                for episode in episodes
                for row in range(self._first_rows[episode], self._first_rows[episode + 1])
            }

    def weighted_sum(self, losses_N: Tensor, rows: Sequence[int], weights: Minibatch) -> Tensor:
        """Returns one micro-batch's contribution to a minibatch's loss. `losses_N` covers only `rows`."""
        weights_N = np.repeat([weights[row] for row in rows], [self.row_lengths[row] for row in rows])
        return (losses_N * torch.from_numpy(weights_N).to(losses_N)).sum()

    def _split_by_episode(self, values_N: Tensor | None) -> Sequence[Tensor | None]:
        if values_N is None:
            return [None] * len(self.episodes)
        return values_N.cpu().double().split(self._episode_lengths)  # type: ignore[no-any-return]
