"""The record of an episode, and the rows that the trainer gets from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from rljob.algorithms.advantages import group_relative
from rljob.inference.engine import Reply
from rljob.training.rows import Row
from rljob_api.base import Json


@dataclass(frozen=True)
class Turn:
    """One call to the engine, as the ids that went in and came out. Text is never turned back into ids."""

    prompt: tuple[int, ...]
    reply: Reply


@dataclass(frozen=True)
class Episode:
    environment: str
    task: str
    messages: Sequence[Json]
    stop_reason: str
    tokens: int
    """How many the policy sampled."""
    reward: float | None
    """None for a fault."""
    parts: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    success: bool = False
    """What pass@k counts."""
    turns: int = 1
    versions: tuple[int, ...] = ()
    """Of the weights that each reply was sampled with."""
    turn_rewards: tuple[float, ...] = ()

    def to_json(self) -> Json:
        return {
            "environment": self.environment,
            "task": self.task,
            "reward": self.reward,
            "rewards": self.parts,
            "stopReason": self.stop_reason,
            "tokens": self.tokens,
            "success": self.success,
            "turns": self.turns,
            "versions": self.versions,
            **({"turnRewards": self.turn_rewards} if self.turn_rewards else {}),
            "messages": self.messages,
            **({"error": self.error} if self.error else {}),
        }


def rows_of_group(members: Sequence[tuple[Episode, Sequence[Turn]]]) -> list[Row]:
    """Faults are left out, of the rows and of the mean that the others are compared with."""
    scored = [(episode.reward, turns) for episode, turns in members if episode.reward is not None]
    if not scored:
        return []
    advantages_G = group_relative(torch.tensor([reward for reward, _ in scored], dtype=torch.float64))
    return [row for (_, turns), each in zip(scored, advantages_G.tolist(), strict=True) for row in rows_of(turns, each)]


def rows_of(turns: Sequence[Turn], advantage: float) -> list[Row]:
    """A turn joins the row before it only if its prompt begins with exactly that row's tokens."""
    runs: list[list[Turn]] = []
    so_far: tuple[int, ...] = ()
    for turn in turns:
        if not runs or turn.prompt[: len(so_far)] != so_far:
            runs.append([])
        runs[-1].append(turn)
        so_far = turn.prompt + turn.reply.tokens
    return [_row(run, advantage) for run in runs]


def _row(turns: Sequence[Turn], advantage: float) -> Row:
    tokens_T = np.array(turns[-1].prompt + turns[-1].reply.tokens, np.int32)
    sampled_T = np.zeros(len(tokens_T), np.bool_)
    for turn in turns:
        sampled_T[len(turn.prompt) : len(turn.prompt) + len(turn.reply.tokens)] = True
    log_mu_N = np.array([each for turn in turns for each in turn.reply.log_probabilities], np.float32)
    return Row(tokens_T, sampled_T, log_mu_N, np.full_like(log_mu_N, advantage))
