"""A step's episodes, laid out so that each figure by token is one flat tensor."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from rljob.algorithms.estimators import Experience
from rljob.episodes import Trajectory


class Batch:
    def __init__(self, groups: Sequence[Sequence[Trajectory]], device: torch.device) -> None:
        self.episodes = [episode for group in groups for episode in group]
        self.rows = [row for episode in self.episodes for row in episode.rows]
        self.row_lengths = [len(row.log_mu_N) for row in self.rows]
        self.log_mu_N = torch.from_numpy(np.concatenate([row.log_mu_N for row in self.rows])).to(device)
        self._groups = [number for number, group in enumerate(groups) for _ in group]
        self._lengths = [sum(episode.turn_lengths) for episode in self.episodes]
        self._first_rows = [0, *itertools.accumulate(len(episode.rows) for episode in self.episodes)]
        self._places = torch.arange(len(self.log_mu_N), device=device).split(self.row_lengths)

    def tokens_of(self, rows: Sequence[int]) -> Tensor:
        """Where those rows' tokens are in a flat tensor."""
        return torch.cat([self._places[row] for row in rows])

    def rows_with_any(self, values_N: Tensor) -> set[int]:
        return {row for row, own in enumerate(values_N.cpu().split(self.row_lengths)) if own.any()}

    def experience(
        self, penalties_N: Tensor | None, values_N: Tensor | None, last_values: Sequence[float]
    ) -> list[Experience]:
        penalties, values = (
            [None] * len(self.episodes) if each is None else each.cpu().double().split(self._lengths)
            for each in (penalties_N, values_N)
        )
        return [
            Experience(
                episode.environment,
                self._groups[index],
                torch.tensor(episode.turn_rewards, dtype=torch.float64),
                torch.tensor(episode.turn_lengths),
                penalties[index],
                values[index],
                last_values[index],
            )
            for index, episode in enumerate(self.episodes)
        ]

    def untruncated_N(self) -> Tensor:
        """Whether each token belongs to an episode with no cut-off reply."""
        whole = np.repeat([not episode.truncated for episode in self.episodes], self._lengths)
        return torch.from_numpy(whole).to(self.log_mu_N.device)

    def minibatches(
        self, count: int, by_episode: bool, seed: int, mask_truncated: bool = False
    ) -> Iterator[dict[int, float]]:
        """For each optimizer step its rows, each with the weight of its tokens in that step's loss."""
        order = np.random.RandomState(seed % 2**32).permutation(len(self.episodes))
        if mask_truncated:
            order = order[[not self.episodes[index].truncated for index in order]]
        for share in np.array_split(order, min(count, len(order))) if len(order) else ():
            chosen = sorted(share.tolist())
            tokens = sum(self._lengths[episode] for episode in chosen)
            yield {
                row: 1 / (len(chosen) * self._lengths[episode] if by_episode else tokens)
                for episode in chosen
                for row in range(self._first_rows[episode], self._first_rows[episode + 1])
            }

    def weighted_sum(self, losses_N: Tensor, rows: Sequence[int], weights: dict[int, float]) -> Tensor:
        weights_N = np.repeat([weights[row] for row in rows], [self.row_lengths[row] for row in rows])
        return (losses_N * torch.from_numpy(weights_N).to(losses_N)).sum()
