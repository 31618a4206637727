"""On-policy distillation: each sampled token's advantage is how much likelier the teacher finds it than the policy.

With that advantage, the policy gradient lowers KL(π‖q) at each position that the policy reaches, where q is the
teacher. Tensor suffixes: T token of a row, N sampled token.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rljob.algorithms.estimators import Experience

# The teacher's log-probability of an id that it has no embedding for. Only padding of the policy's own has such ids.
UNKNOWN_TOKEN_LOG_PROBABILITY = -30.0


def without_rewards(episodes: Sequence[Experience]) -> list[Tensor]:
    """The `Estimator` of distillation alone, in which the rewards add nothing to the advantages."""
    return [episode.expand_to_tokens(torch.zeros(1, dtype=torch.float64)) for episode in episodes]


def add_teacher(advantages_N: Tensor, log_ratios_N: Tensor, weight: float, clip: float | None) -> Tensor:
    """Returns A - weight · log(π/q), limited to ±`clip` if that is set. The ratio is that at temperature 1."""
    advantages_N = advantages_N - weight * log_ratios_N
    return advantages_N if clip is None else advantages_N.clamp(-clip, clip)


def readable_tokens(tokens_T: NDArray[np.int32], vocabulary_size: int) -> NDArray[np.int32]:
    """Returns the ids as a teacher with that many embeddings reads them, with its last id for any that it lacks."""
    return np.minimum(tokens_T, vocabulary_size - 1)


def penalise_unknown(log_teacher_N: NDArray[np.float32], tokens_N: NDArray[np.int32], vocabulary_size: int) -> None:
    """Replaces, in place, the scores of the sampled ids that `readable_tokens` has replaced, and any infinite ones."""
    log_teacher_N[(tokens_N >= vocabulary_size) | np.isneginf(log_teacher_N)] = UNKNOWN_TOKEN_LOG_PROBABILITY
