"""What a runner plays in one step, for one policy. Observations leave early, in chunks; the rest at the end."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rljob.gym.actions import SampledAction
from rljob.gym.policy import ActorCritic
from rljob.gym.spaces import Array

CHUNK_BYTES = 8 * 2**20
Send = Callable[[list[Array]], None]


class End(enum.IntEnum):
    """What follows a row."""

    UNKNOWN = 0
    """Its outcome was a fault, or is not yet in. It is not trained on, but gives the row before it a value."""
    ROW = 1
    TERMINAL = 2
    CUT = 3
    """The episode could have gone on, so a value stands for the rest."""


@dataclass(frozen=True)
class Fragment:
    """A row for each time that an agent acted, in the order of time."""

    choices_NK: Array
    numbers_ND: Array
    log_mu_N: Array
    values_N: Array
    rewards_N: Array
    returns_N: Array
    """The discounted sum of the agent's rewards so far."""
    ends_N: Array
    next_rows_N: Array
    last_values_N: Array


class Recording:
    def __init__(self, policy: ActorCritic, send: Send) -> None:
        self._policy, self._send = policy, send
        self._waiting: list[Sequence[Array]] = []
        self._unscored: list[tuple[Tensor, ...]] = []
        self._waiting_bytes = 0
        self._acts: list[Sequence[Array]] = []
        self.rewards: list[float] = []
        self.returns: list[float] = []
        self.ends: list[End] = []
        self.next_rows: list[int] = []
        self.last_values: list[float] = []

    def add(self, observations: Sequence[Array], features_BF: Tensor, outputs_BW: Tensor, draw: SampledAction) -> range:
        """Returns the new rows."""
        rows = range(len(self.ends), len(self.ends) + len(observations[0]))
        self._unscored.append((features_BF, outputs_BW, *draw))
        for column in (self.rewards, self.returns, self.last_values):
            column.extend([0.0] * len(rows))
        self.next_rows.extend(rows)
        self.ends.extend([End.UNKNOWN] * len(rows))
        self._waiting.append(observations)
        self._waiting_bytes += sum(each.nbytes for each in observations) + features_BF.nbytes + outputs_BW.nbytes
        if self._waiting_bytes >= CHUNK_BYTES:
            self._flush()
        return rows

    def finish(self) -> Fragment | None:
        self._flush()
        columns = (self.rewards, self.returns, self.ends, self.next_rows, self.last_values)
        return (
            Fragment(*map(np.concatenate, zip(*self._acts, strict=True)), *map(np.array, columns))
            if self.ends
            else None
        )

    def _flush(self) -> None:
        """Acting needs no value and no probability, so those are found here, for many rounds at once."""
        if self._waiting:
            features_NF, outputs_NW, *draw = map(torch.cat, zip(*self._unscored, strict=True))
            log_mu_N = self._policy.actions.log_probability(outputs_NW, SampledAction(*draw))
            self._acts.append([each.numpy() for each in (*draw, log_mu_N, self._policy.critic(features_NF)[:, 0])])
            leaves = [np.concatenate(each) for each in zip(*self._waiting, strict=True)]
            size = max(CHUNK_BYTES * len(leaves[0]) // self._waiting_bytes, 1)
            self._waiting, self._unscored, self._waiting_bytes = [], [], 0
            for start in range(0, len(leaves[0]), size):
                self._send([each[start : start + size] for each in leaves])


def advantages(fragment: Fragment, reward_scale: float, gamma: float, trace: float) -> Array:
    """GAE (Schulman et al., 2016), along each agent's own rows."""
    ends, following, values_N = fragment.ends_N, fragment.next_rows_N, fragment.values_N.astype(np.float64)
    next_values_N = np.select([ends == End.ROW, ends == End.CUT], [values_N[following], fragment.last_values_N])
    errors_N = np.where(ends == End.UNKNOWN, 0, fragment.rewards_N * reward_scale + gamma * next_values_N - values_N)
    found, links = errors_N.tolist(), following.tolist()
    for row in np.flatnonzero(ends == End.ROW)[::-1].tolist():
        found[row] += gamma * trace * found[links[row]]
    return np.array(found)
