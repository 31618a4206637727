"""The record of an episode, and the rows that the trainer gets from it."""

import statistics
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from rljob_api.base import Json

LOST = "sandboxLost"


@dataclass(frozen=True)
class ModelInput:
    """Everything that a model reads before it replies. Equal inputs may share a forward pass or a cache entry."""

    tokens: tuple[int, ...]

    def __len__(self) -> int:
        """The number of positions that it takes of the model's context."""
        return len(self.tokens)

    def truncated(self, length: int) -> "ModelInput":
        return ModelInput(self.tokens[:length])


@dataclass(frozen=True)
class Reply:
    tokens: tuple[int, ...]
    """As sampled, with the end token or the token that completed a stop string."""
    log_probabilities: tuple[float, ...]
    """Under the distribution that was sampled from, after temperature and cuts."""
    stop_reason: Literal["stop", "length"]
    version: int
    """Of the engine's weights when it began: how many steps had changed them."""


@dataclass(frozen=True)
class Turn:
    """One call to the engine, as the ids that went in and came out. Text is never turned back into ids."""

    buffer: "array[int]"
    """Starts with the prompt and the reply. Turns that go on from each other share it, so memory grows linearly."""
    prompt_length: int
    reply: Reply

    @classmethod
    def of(cls, prompt: ModelInput, reply: Reply, after: "Turn | None" = None) -> "Turn":
        """`prompt` must start with the tokens of the turn that it comes `after`."""
        buffer = after.buffer if after and after.length == len(after.buffer) else array("i")
        buffer.extend(prompt.tokens[len(buffer) :])
        buffer.extend(reply.tokens)
        return cls(buffer, len(prompt), reply)

    @property
    def length(self) -> int:
        return self.prompt_length + len(self.reply.tokens)

    @property
    def tokens(self) -> "array[int]":
        """The prompt and the reply."""
        return self.buffer[: self.length]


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
    lost: bool = False
    """Whether the fault is the infrastructure's, and not that of the user's code."""
    success: bool | None = False
    """What pass@k counts. None if the environment does not define success."""
    success_is_stated: bool = False
    """False for a text environment whose `info` says nothing of success."""
    turns: int = 1
    versions: tuple[int, ...] = ()
    """Of the weights that each reply was sampled with."""
    turn_rewards: tuple[float, ...] = ()
    prefilled: tuple[int, ...] = ()
    """How many characters at the start of each reply the chat template wrote."""
    outputs: dict[str, str] = field(default_factory=dict)
    """The end of what an agent and its verifier printed."""
    reference: str | None = None
    """The task's reference answer."""
    row_id: str | int | None = None
    """What the data set calls the task."""
    logged: Sequence[tuple[str, float]] = ()
    """The figures that rewards gave to `log_metric`."""

    def to_json(self) -> Json:
        return {
            "environment": self.environment,
            "task": self.task,
            **({} if self.row_id is None else {"rowId": self.row_id}),
            **({} if self.reference is None else {"reference": self.reference}),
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
            **({"lost": True} if self.lost else {}),
        }


@dataclass(frozen=True)
class Rollout:
    episode: Episode
    turns: Sequence[Turn]
    cut_off_at: ModelInput | None = None
    """If it ran out of turns or room, the prompt that it would have gone on from."""


@dataclass(frozen=True)
class Row:
    """T counts its tokens, and N those that the policy sampled."""

    tokens_T: NDArray[np.int32]
    sampled_T: NDArray[np.bool_]
    log_mu_N: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.tokens_T)

    @property
    def read_T(self) -> NDArray[np.int32]:
        """What the model is given: nothing follows the last token."""
        return self.tokens_T[:-1]

    @classmethod
    def ending_in(cls, tokens: Sequence[int], sampled: int) -> Self:
        """For measuring, where no engine gave probabilities."""
        sampled_T = np.arange(len(tokens)) >= len(tokens) - sampled
        return cls(np.array(tokens, np.int32), sampled_T, np.zeros(sampled, np.float32))


@dataclass(frozen=True)
class Trajectory:
    """One scored episode."""

    environment: str
    rows: tuple[Row, ...]
    turn_lengths: tuple[int, ...]
    turn_rewards: tuple[float, ...]
    cut_off: Row | None = None
    """If the episode did not end by itself, the state that it had reached, with a token after it to be valued at."""
    truncated: bool = False
    """Whether one of its replies ran out of tokens."""


def mean_of_present(values: Iterable[float | None]) -> float | None:
    """Returns the mean of the values that are not None, such as the rewards of episodes that were no faults."""
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else None


def has_signal(group: Sequence[Episode]) -> bool:
    return len({episode.reward for episode in group} - {None}) > 1


def has_mixed_outcomes(group: Sequence[Episode]) -> bool:
    """DAPO's filter: some episodes succeed and some fail. Where success is not stated, their rewards differ."""
    scored = [episode for episode in group if episode.reward is not None]
    if any(episode.success_is_stated for episode in scored):
        return len({episode.success for episode in scored}) > 1
    return has_signal(group)


def trajectories_of(group: Sequence[Rollout]) -> list[Trajectory]:
    """Faults are left out, of the rows and so of the mean that the others are compared with."""
    return [
        Trajectory(
            each.episode.environment,
            tuple(rows_of(each.turns)),
            tuple(len(turn.reply.tokens) for turn in each.turns),
            each.episode.turn_rewards or (*[0.0] * (len(each.turns) - 1), each.episode.reward),
            Row.ending_in([*each.cut_off_at.tokens, 0], 1) if each.cut_off_at else None,
            any(turn.reply.stop_reason == "length" for turn in each.turns),
        )
        for each in group
        if each.episode.reward is not None
    ]


def rows_of(turns: Sequence[Turn]) -> list[Row]:
    """A turn joins the row before it only if its prompt begins with exactly that row's tokens."""
    runs: list[list[Turn]] = []
    for turn in turns:
        if not runs or not _goes_on_from(runs[-1][-1], turn):
            runs.append([])
        runs[-1].append(turn)
    return [_row(run) for run in runs]


def _goes_on_from(earlier: Turn, turn: Turn) -> bool:
    return turn.prompt_length >= earlier.length and turn.buffer[: earlier.length] == earlier.tokens


def _row(turns: Sequence[Turn]) -> Row:
    tokens_T = np.array(turns[-1].tokens, np.int32)
    sampled_T = np.zeros(len(tokens_T), np.bool_)
    for turn in turns:
        sampled_T[turn.prompt_length : turn.length] = True
    log_mu_N = np.array([each for turn in turns for each in turn.reply.log_probabilities], np.float32)
    return Row(tokens_T, sampled_T, log_mu_N)
