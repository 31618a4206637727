"""The record of an episode, and the rows that the trainer gets from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from rljob.training.rows import Row, Trajectory
from rljob_api.base import Json

if TYPE_CHECKING:  # It imports torch, of which a Gymnasium job's driver has no need.
    from rljob.inference.engine import Reply

LOST = "sandboxLost"


@dataclass(frozen=True)
class Turn:
    """One call to the engine, as the ids that went in and came out. Text is never turned back into ids."""

    prompt: tuple[int, ...]
    reply: "Reply"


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
    prefilled: tuple[int, ...] = ()
    """How many characters at the start of each reply the chat template wrote."""
    outputs: dict[str, str] = field(default_factory=dict)
    """The end of what an agent and its verifier printed."""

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
            **({"prefilled": self.prefilled} if any(self.prefilled) else {}),
            "messages": self.messages,
            **({"outputs": self.outputs} if self.outputs else {}),
            **({"error": self.error} if self.error else {}),
        }


@dataclass(frozen=True)
class Played:
    episode: Episode
    turns: Sequence[Turn]
    cut_off_at: tuple[int, ...] | None = None
    """If it ran out of turns or room, the prompt that it would have gone on from."""


def has_signal(group: Sequence[Episode]) -> bool:
    return len({episode.reward for episode in group} - {None}) > 1


def trajectories_of(group: Sequence[Played]) -> list[Trajectory]:
    """Faults are left out, of the rows and so of the mean that the others are compared with."""
    return [
        Trajectory(
            each.episode.environment,
            tuple(rows_of(each.turns)),
            tuple(len(turn.reply.tokens) for turn in each.turns),
            each.episode.turn_rewards or (*[0.0] * (len(each.turns) - 1), each.episode.reward),
            Row.ending_in([*each.cut_off_at, 0], 1) if each.cut_off_at else None,
        )
        for each in group
        if each.episode.reward is not None
    ]


def rows_of(turns: Sequence[Turn]) -> list[Row]:
    """A turn joins the row before it only if its prompt begins with exactly that row's tokens."""
    runs: list[list[Turn]] = []
    so_far: tuple[int, ...] = ()
    for turn in turns:
        if not runs or turn.prompt[: len(so_far)] != so_far:
            runs.append([])
        runs[-1].append(turn)
        so_far = turn.prompt + turn.reply.tokens
    return [_row(run) for run in runs]


def _row(turns: Sequence[Turn]) -> Row:
    tokens_T = np.array(turns[-1].prompt + turns[-1].reply.tokens, np.int32)
    sampled_T = np.zeros(len(tokens_T), np.bool_)
    for turn in turns:
        sampled_T[len(turn.prompt) : len(turn.prompt) + len(turn.reply.tokens)] = True
    log_mu_N = np.array([each for turn in turns for each in turn.reply.log_probabilities], np.float32)
    return Row(tokens_T, sampled_T, log_mu_N)
