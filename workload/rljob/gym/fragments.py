"""Fragments: the rows that one runner collects for one policy in one training step.

Observations are sent to the learner early, in chunks. Everything else follows at the end, as a `Fragment`.

Suffixes: N row (one action of one agent), B row of one batch, K discrete part of an action, D continuous part,
F feature, W output of the actor.
"""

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
# Sends a chunk of observations, which has one array for each leaf of the observation space.
SendChunk = Callable[[list[Array]], None]


class TransitionEnd(enum.IntEnum):
    """What follows a row in its agent's trajectory."""

    UNKNOWN = 0
    """The episode ended in a fault, or the agent has not yet observed its action's result.

    The row is not trained on, but the critic's value of it completes the return of the agent's previous row.
    """
    ROW = 1
    """The agent acted again, in the row that `Fragment.next_rows_N` names."""
    TERMINAL = 2
    """The agent terminated, so there is no future reward."""
    CUT = 3
    """The episode was truncated, or the training step ended. `Fragment.last_values_N` estimates the future rewards."""


@dataclass(frozen=True)
class Fragment:
    """Columns with one row for each action of an agent, in time order. Agents and episodes are interleaved."""

    choices_NK: Array
    numbers_ND: Array
    """With `choices_NK`, the actions, as in `SampledAction`."""
    log_mu_N: Array
    """The log-probability of the action when it was sampled."""
    values_N: Array
    rewards_N: Array
    returns_N: Array
    """The discounted sum of the agent's rewards so far, from which the learner normalizes rewards."""
    ends_N: Array
    """Each row's `TransitionEnd`."""
    next_rows_N: Array
    last_values_N: Array


class FragmentBuilder:
    """Accumulates a `Fragment`. The runner fills in the public columns as each row's outcome arrives."""

    def __init__(self, policy: ActorCritic, send: SendChunk) -> None:
        self._policy = policy
        self._send = send
        self._unsent_observations: list[Sequence[Array]] = []
        self._unscored: list[tuple[Tensor, ...]] = []
        """The features, actor outputs and actions of each batch since the last flush."""
        self._pending_bytes = 0
        self._scored: list[Sequence[Array]] = []
        """The actions, log-probabilities and values of each flush."""
        self.rewards: list[float] = []
        self.returns: list[float] = []
        self.ends: list[TransitionEnd] = []
        self.next_rows: list[int] = []
        self.last_values: list[float] = []

    def add(
        self, observations: Sequence[Array], features_BF: Tensor, outputs_BW: Tensor, actions: SampledAction
    ) -> range:
        """Appends a row for each action of a batch, and returns the new rows' indices."""
        rows = range(len(self.ends), len(self.ends) + len(observations[0]))
        self._unscored.append((features_BF, outputs_BW, *actions))
        for column in (self.rewards, self.returns, self.last_values):
            column.extend([0.0] * len(rows))
        self.next_rows.extend(rows)
        self.ends.extend([TransitionEnd.UNKNOWN] * len(rows))
        self._unsent_observations.append(observations)
        self._pending_bytes += sum(leaf.nbytes for leaf in observations) + features_BF.nbytes + outputs_BW.nbytes
        if self._pending_bytes >= CHUNK_BYTES:
            self._flush()
        return rows

    def finish(self) -> Fragment | None:
        """Sends the remaining observations, and returns the fragment, or None if it has no rows."""
        self._flush()
        if not self.ends:
            return None
        choices_NK, numbers_ND, log_mu_N, values_N = map(np.concatenate, zip(*self._scored, strict=True))
        return Fragment(
            choices_NK,
            numbers_ND,
            log_mu_N,
            values_N,
            np.array(self.rewards),
            np.array(self.returns),
            np.array(self.ends),
            np.array(self.next_rows),
            np.array(self.last_values),
        )

    def _flush(self) -> None:
        """Sends the pending observations, and computes their values and their actions' log-probabilities.

        Acting needs neither of those, so they are computed here for many batches at once.
        """
        if not self._unsent_observations:
            return
        features_NF, outputs_NW, choices_NK, numbers_ND = map(torch.cat, zip(*self._unscored, strict=True))
        log_mu_N = self._policy.actions.log_probability(outputs_NW, SampledAction(choices_NK, numbers_ND))
        values_N = self._policy.critic(features_NF)[:, 0]
        self._scored.append([column.numpy() for column in (choices_NK, numbers_ND, log_mu_N, values_N)])
        leaves = [np.concatenate(batches) for batches in zip(*self._unsent_observations, strict=True)]
        rows_per_chunk = max(CHUNK_BYTES * len(leaves[0]) // self._pending_bytes, 1)
        self._unsent_observations = []
        self._unscored = []
        self._pending_bytes = 0
        for start in range(0, len(leaves[0]), rows_per_chunk):
            self._send([leaf[start : start + rows_per_chunk] for leaf in leaves])


def advantages(fragment: Fragment, reward_scale: float, gamma: float, gae_lambda: float) -> Array:
    """Returns each row's generalized advantage estimate (Schulman et al., 2016), following each agent's own rows."""
    ends_N = fragment.ends_N
    values_N = fragment.values_N.astype(np.float64)
    next_values_N = np.select(
        [ends_N == TransitionEnd.ROW, ends_N == TransitionEnd.CUT],
        [values_N[fragment.next_rows_N], fragment.last_values_N],
    )
    td_errors_N = fragment.rewards_N * reward_scale + gamma * next_values_N - values_N
    estimates = np.where(ends_N == TransitionEnd.UNKNOWN, 0, td_errors_N).tolist()
    next_rows = fragment.next_rows_N.tolist()
    for row in np.flatnonzero(ends_N == TransitionEnd.ROW)[::-1].tolist():
        estimates[row] += gamma * gae_lambda * estimates[next_rows[row]]
    return np.array(estimates)
