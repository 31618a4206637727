"""Has a teacher's own engines score the trajectories of a group.

Tensor suffixes: T token of a row, N sampled token.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rljob.algorithms import distillation
from rljob.episodes import ModelInput, Row, Trajectory
from rljob.inference.engine import ScoreRequest
from rljob.inference.replicas import HostedModel


class TeacherClient:
    """A rollout worker's access to the teacher. A score that an engine loses is asked for again, never made up."""

    def __init__(self, hosted: HostedModel) -> None:
        self._hosted = hosted
        self._vocabulary_size: int = hosted.plan.config.get_text_config().vocab_size

    async def score(self, trajectories: Sequence[Trajectory]) -> list[Trajectory]:
        """Returns the trajectories with their `log_teacher_N`."""
        return await asyncio.gather(*map(self._score_trajectory, trajectories))

    async def _score_trajectory(self, trajectory: Trajectory) -> Trajectory:
        by_row = await asyncio.gather(*map(self._score_row, trajectory.rows))
        return replace(trajectory, log_teacher_N=np.concatenate(by_row))

    async def _score_row(self, row: Row) -> NDArray[np.float32]:
        tokens_T = distillation.readable_tokens(row.tokens_T, self._vocabulary_size)
        sequence = ModelInput(tuple(tokens_T.tolist()), row.images)
        request = ScoreRequest(sequence, tuple(np.flatnonzero(row.sampled_T).tolist()))
        log_teacher_N = np.array(await self._hosted.score(request), np.float32)
        distillation.penalise_unknown(log_teacher_N, row.tokens_T[row.sampled_T], self._vocabulary_size)
        return log_teacher_N
