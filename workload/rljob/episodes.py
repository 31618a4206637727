"""The record of an episode, and its conversion to the token rows that the trainer learns from.

Three types describe the same episode, for different readers:

- `Episode` has its messages and reward, and no token ids. The driver stores it and computes metrics from it.
- `Rollout` is an `Episode` plus the token ids of its turns. An environment returns it to the rollout worker.
- `Trajectory` has the token rows and rewards. The rollout worker makes it from a `Rollout`, for the trainer.
"""

import functools
import statistics
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from rljob.images import Image
from rljob_api.base import Json

# The stop reason of an episode whose sandbox was lost, and which is run again.
LOST_STOP_REASON = "sandboxLost"
# The routing of a mixture of experts. Its axes are the token T, the layer L, and the token's K experts in ascending
# order. An entry takes one byte, or two with more than 256 experts. A layer without experts has zeros.
Experts = NDArray[np.unsignedinteger]


@dataclass(frozen=True)
class PlacedImage:
    """An image in a token sequence. It fills the model's image tokens from `start` to before `end`.

    Markup may stand between those. An image token anywhere else, which the policy can sample, is an ordinary token.
    """

    image: Image
    start: int
    end: int


@dataclass(frozen=True)
class ModelInput:
    """Everything that a model reads before it replies. Equal inputs may share a forward pass or a cache entry."""

    tokens: tuple[int, ...]
    images: tuple[PlacedImage, ...] = ()
    """The images, in order. Token ids alone do not identify an input: they are the same for any image of a size."""

    def __len__(self) -> int:
        """Returns the number of positions that the input takes up in the model's context."""
        return len(self.tokens)

    def truncated(self, length: int) -> "ModelInput":
        """Returns the first `length` tokens, or fewer if that would cut through an image."""
        length = min([length, *(placed.start for placed in self.images if placed.end > length)])
        return ModelInput(self.tokens[:length], tuple(placed for placed in self.images if placed.end <= length))

    def common_prefix_length(self, other: "ModelInput") -> int:
        """Returns the number of positions before the first token or image that differs."""
        unshared_images = set(self.images) ^ set(other.images)
        length = min(len(self), len(other), *(placed.start for placed in unshared_images))
        differing = np.flatnonzero(np.not_equal(self.tokens[:length], other.tokens[:length]))
        return int(differing[0]) if len(differing) else length


@dataclass(frozen=True)
class Reply:
    """An engine's response to one sampling request."""

    tokens: tuple[int, ...]
    """The sampled token ids, including the end token or the token that completed a stop string."""
    log_probabilities: tuple[float, ...]
    """Each token's log-probability under the distribution that was sampled from, after temperature and truncation."""
    stop_reason: Literal["stop", "length"]
    version: int
    """The version of the engine's weights when sampling began: the number of training steps that had changed them."""
    experts_TLK: Experts | None = field(default=None, compare=False)
    """The routing of the tokens that the model read, from `SampleRequest.known_experts` on: the prompt, and the reply
    without its last token. None unless `Decoding.returns_experts` is set and the engine can report it.
    """


@dataclass(frozen=True)
class Turn:
    """One call to the engine, recorded as the token ids that went in and came out, so no text is tokenised again."""

    buffer: "array[int]"
    """Token ids that start with the prompt and the reply. Consecutive turns share it, so memory grows linearly."""
    prompt_length: int
    reply: Reply
    experts: tuple[Experts, ...] = field(default=(), compare=False)
    """The routing of all tokens but the last, in pieces that consecutive turns share. Empty if it is unknown."""
    images: tuple[PlacedImage, ...] = ()
    """The images in the prompt."""

    @classmethod
    def create(
        cls, prompt: ModelInput, reply: Reply, previous: "Turn | None" = None, routed_by: "Turn | None" = None
    ) -> "Turn":
        """Creates a turn. If `previous` is given, `prompt` must start with `previous.tokens`.

        The two turns share a buffer, unless another turn has already extended that of `previous`.
        The routing that `reply` omits is that of `routed_by`, or else of `previous`.
        """
        buffer = previous.buffer if previous and previous.length == len(previous.buffer) else array("i")
        buffer.extend(prompt.tokens[len(buffer) :])
        buffer.extend(reply.tokens)
        if reply.experts_TLK is None:
            return cls(buffer, len(prompt), reply, images=prompt.images)
        source = routed_by or previous
        earlier = source.experts_between(0, len(buffer) - 1 - len(reply.experts_TLK)) if source else ()
        return cls(buffer, len(prompt), reply, (*earlier, reply.experts_TLK), prompt.images)

    @property
    def length(self) -> int:
        return self.prompt_length + len(self.reply.tokens)

    @property
    def tokens(self) -> "array[int]":
        """The token ids of the prompt, followed by those of the reply."""
        return self.buffer[: self.length]

    @property
    def as_input(self) -> ModelInput:
        """The prompt, followed by the reply."""
        return ModelInput(tuple(self.tokens), self.images)

    @property
    def routed_length(self) -> int:
        """The number of tokens whose routing is known."""
        return sum(map(len, self.experts))

    def experts_between(self, start: int, end: int) -> Iterator[Experts]:
        """Yields the routing of those positions. A whole piece stays the same object, which is pickled only once."""
        for piece in self.experts:
            if start <= 0 and end >= len(piece):
                yield piece
            elif start < len(piece) and end > 0:
                yield piece[max(start, 0) : end]
            start -= len(piece)
            end -= len(piece)


@dataclass(frozen=True)
class Episode:
    """The outcome of one episode, as it is stored and as metrics are computed from it."""

    environment: str
    task: str
    messages: Sequence[Json]
    stop_reason: str
    tokens: int
    """The number of tokens that the policy sampled."""
    reward: float | None
    """The total reward, or None if the episode is a fault."""
    parts: dict[str, float] = field(default_factory=dict)
    """The named components of the reward."""
    error: str | None = None
    lost: bool = False
    """Whether the episode is a fault of the infrastructure, such as a lost sandbox, and not of the user's code."""
    success: bool | None = False
    """Whether the episode counts as a success for pass@k. None if the environment does not define success."""
    success_is_stated: bool = False
    """Whether the environment reported `success` itself. False for a text environment whose `info` leaves it out."""
    turns: int = 1
    versions: tuple[int, ...] = ()
    """The version of the weights that each reply was sampled with."""
    turn_rewards: tuple[float, ...] = ()
    prefilled: tuple[int, ...] = ()
    """For each reply, the number of characters at its start that the chat template wrote, and not the model."""
    tool_calls: int = 0
    """The number of tool calls that were parsed."""
    unparsed_tool_calls: int = 0
    """The number of tool calls that the model began, and that the parser could not read."""
    tools: Sequence[Json] = ()
    """The schemas of the tools that the model was shown."""
    truncated: bool = False
    """Whether any reply reached its token limit."""
    branched: bool = False
    """Whether `messages` hold several conversations, as they do if an agent has subagents or rewrites its history."""
    outputs: dict[str, str] = field(default_factory=dict)
    """The tail of the output of an agent and of its verifier."""
    reference: str | None = None
    """The task's reference answer."""
    row_id: str | int | None = None
    """The task's id in its dataset."""
    logged: Sequence[tuple[str, float]] = ()
    """The metrics that reward functions passed to `log_metric`, as names and values."""
    suspect: str | None = None
    """What the agent did to the tests' machinery in this episode, if anything."""
    findings: Sequence["RewardFinding"] = ()
    """The doubts about rewards that this episode carries to the driver. They may concern other tasks and steps."""
    without_reward: bool = False
    """Whether the episode is no fault, but its environment has no rewards. `reward` is then 0, and is not reported."""

    @property
    def reported_reward(self) -> float | None:
        """The reward that users see. None for a fault, and in an environment without rewards."""
        return None if self.without_reward else self.reward

    def to_json(self) -> Json:
        return {
            "environment": self.environment,
            "task": self.task,
            **({} if self.row_id is None else {"rowId": self.row_id}),
            **({} if self.reference is None else {"reference": self.reference}),
            "reward": self.reported_reward,
            **({"withoutReward": True} if self.without_reward else {}),
            "rewards": self.parts,
            "stopReason": self.stop_reason,
            "tokens": self.tokens,
            "success": self.success,
            "turns": self.turns,
            "versions": self.versions,
            **({"turnRewards": self.turn_rewards} if self.turn_rewards else {}),
            **({"prefilled": self.prefilled} if any(self.prefilled) else {}),
            **({"toolCalls": self.tool_calls} if self.tool_calls else {}),
            **({"unparsedToolCalls": self.unparsed_tool_calls} if self.unparsed_tool_calls else {}),
            **({"truncated": True} if self.truncated else {}),
            **({"branched": True} if self.branched else {}),
            **({"tools": self.tools} if self.tools else {}),
            "messages": self.messages,
            **({"outputs": self.outputs} if self.outputs else {}),
            **({"error": self.error} if self.error else {}),
            **({"lost": True} if self.lost else {}),
            **({"suspect": self.suspect} if self.suspect else {}),
        }


@dataclass(frozen=True)
class RewardFinding:
    """Evidence that a task's reward cannot be trusted."""

    cause: Literal["flaky", "notReproduced", "tampered"]
    """`flaky`: the same work got different scores. `notReproduced`: a success failed in a fresh sandbox with only the
    agent's files, although the reference solution survives that. `tampered`: the agent touched the tests' machinery.
    """
    message: str
    episode: Episode
    """The episode in question, which names the environment and the task."""


@dataclass(frozen=True)
class Rollout:
    """An episode together with the exact tokens of its turns."""

    episode: Episode
    turns: Sequence[Turn]
    cut_off_state: ModelInput | None = None
    """The prompt that the episode would have continued from, for a critic to value.

    It is set only in a job with a critic, for an episode of a text environment that was truncated, or ran out of turns
    or context.
    """


@dataclass(frozen=True)
class Row:
    """One token sequence for the trainer. The axis T is over all its tokens, and N over those that were sampled."""

    tokens_T: NDArray[np.int32]
    sampled_T: NDArray[np.bool_]
    """True for the tokens that the policy sampled, and False for those of prompts and observations."""
    log_mu_N: NDArray[np.float32]
    """The log-probability of each sampled token under the behaviour policy mu, as the engine reported it."""
    experts: tuple[Experts, ...] = ()
    """The engine's routing of `input_T` for the trainer to replay, in pieces that an episode's rows share."""
    images: tuple[PlacedImage, ...] = ()

    def __len__(self) -> int:
        return len(self.tokens_T)

    @property
    def input_T(self) -> NDArray[np.int32]:
        """The model's input: all tokens except the last, after which there is nothing to predict."""
        return self.tokens_T[:-1]

    @property
    def experts_TLK(self) -> Experts | None:
        """A copy of `experts` in one array, or None if the row has no routing."""
        return np.concatenate(self.experts) if self.experts else None

    @functools.cached_property
    def prefix_keys_T(self) -> NDArray[np.signedinteger]:
        """A number for each token of `input_T`. Rows compute the same for as long as these are equal.

        That is the token's id in the lower 32 bits, and a hash of any experts above them. Within an image, all bits
        are mixed with its digest.
        """
        keys_T = self._routed_keys_T() if self.experts else self.input_T
        if self.images:
            keys_T = keys_T.astype(np.int64)
        for placed in self.images:
            keys_T[placed.start : placed.end] ^= int(placed.image.digest[:16], 16) >> 1
        return keys_T

    def _routed_keys_T(self) -> NDArray[np.signedinteger]:
        bytes_TB = np.ascontiguousarray(self.experts_TLK).reshape(len(self.input_T), -1).view(np.uint8)
        words_TW = np.pad(bytes_TB, ((0, 0), (0, -bytes_TB.shape[1] % 4))).view(np.uint32)
        factors_W = np.random.default_rng(0).integers(2**64, size=words_TW.shape[1], dtype=np.uint64)
        hashes_T = (words_TW @ factors_W).view(np.int64) >> 32
        return (hashes_T << 32) | self.input_T

    @classmethod
    def with_sampled_suffix(cls, tokens: Sequence[int], sampled: int, images: tuple[PlacedImage, ...] = ()) -> Self:
        """Creates a row whose last `sampled` tokens count as sampled, with log-probabilities of zero.

        This is for rows that no engine produced, such as those for measurements and for a critic's bootstrap value.
        """
        sampled_T = np.arange(len(tokens)) >= len(tokens) - sampled
        return cls(np.array(tokens, np.int32), sampled_T, np.zeros(sampled, np.float32), images=images)


@dataclass(frozen=True)
class Trajectory:
    """One scored episode, in the form that the trainer takes."""

    environment: str
    rows: tuple[Row, ...]
    turn_lengths: tuple[int, ...]
    """The number of sampled tokens in each turn. The turns are in the order of `rows`, here and in `turn_rewards`."""
    turn_rewards: tuple[float, ...]
    cut_off: Row | None = None
    """`Rollout.cut_off_state`, if there is one, followed by a dummy token at which the critic's value is read."""
    truncated: bool = False
    """Whether any reply reached its token limit."""
    log_teacher_N: NDArray[np.float32] | None = None
    """The teacher's log-probability of each sampled token of `rows`, if the teacher has engines of its own."""


@dataclass(frozen=True)
class LossSum:
    """The cross-entropy of some tokens, summed, and their number."""

    total: float = 0.0
    tokens: int = 0

    def __add__(self, other: "LossSum") -> "LossSum":
        return LossSum(self.total + other.total, self.tokens + other.tokens)


def mean_of_present(values: Iterable[float | None]) -> float | None:
    """Returns the mean of the values that are not None, such as the rewards of episodes that are not faults."""
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else None


def has_signal(group: Sequence[Episode]) -> bool:
    """Whether the group's rewards differ, so that comparing its episodes gives non-zero advantages."""
    return len({episode.reward for episode in group} - {None}) > 1


def has_mixed_outcomes(group: Sequence[Episode]) -> bool:
    """Whether some scored episodes succeed and some fail, which is DAPO's filter.

    If the environment has not reported success or failure for any of them, this is the same as `has_signal`.
    """
    scored = [episode for episode in group if episode.reward is not None]
    if any(episode.success_is_stated for episode in scored):
        return len({episode.success for episode in scored}) > 1
    return has_signal(group)


def to_trajectories(group: Sequence[Rollout]) -> list[Trajectory]:
    """Converts a group to trajectories. Faults are left out, so they do not affect the group's mean reward either."""
    return [_to_trajectory(rollout, rollout.episode.reward) for rollout in group if rollout.episode.reward is not None]


def _to_trajectory(rollout: Rollout, reward: float) -> Trajectory:
    turns = rollout.turns
    rewards = rollout.episode.turn_rewards or (*[0.0] * (len(turns) - 1), reward)
    chains = _chain_turns(turns, rewards)
    order = [index for chain in chains for index in chain]
    state = rollout.cut_off_state
    return Trajectory(
        environment=rollout.episode.environment,
        rows=tuple(_merge_turns([turns[index] for index in chain]) for chain in chains),
        turn_lengths=tuple(len(turns[index].reply.tokens) for index in order),
        turn_rewards=tuple(rewards[index] for index in order),
        cut_off=Row.with_sampled_suffix([*state.tokens, 0], 1, state.images) if state else None,
        truncated=any(turn.reply.stop_reason == "length" for turn in turns),
    )


def to_rows(turns: Sequence[Turn]) -> list[Row]:
    """Merges turns into rows. A turn joins an earlier row only if its prompt starts with exactly that row."""
    return [_merge_turns([turns[index] for index in chain]) for chain in _chain_turns(turns, [0.0] * len(turns))]


def _chain_turns(turns: Sequence[Turn], rewards: Sequence[float]) -> list[list[int]]:
    """Returns the indices of each row's turns. The rows are in the order in which they end.

    Returns are computed in this order, so every turn must stay on its side of every reward. A row that began by the
    latest reward is therefore continued only by the very next turn.
    """
    chains: list[list[int]] = []
    latest_reward = -1
    for index, turn in enumerate(turns):
        open_chains = [chain for chain in chains if chain[0] > latest_reward or chain[-1] == index - 1]
        extended = [chain for chain in open_chains if _extends(turn, turns[chain[-1]])]
        if extended:
            max(reversed(extended), key=lambda chain: turns[chain[-1]].length).append(index)
        else:
            chains.append([index])
        if rewards[index]:
            latest_reward = index
    return sorted(chains, key=lambda chain: chain[-1])


def _extends(turn: Turn, earlier: Turn) -> bool:
    """Whether the prompt of `turn` starts with the prompt and the reply of `earlier`."""
    reply = slice(earlier.prompt_length, earlier.length)
    return (
        turn.prompt_length >= earlier.length
        and turn.buffer[reply] == earlier.buffer[reply]  # This rules out most turns without copying their prompts.
        and turn.buffer[: earlier.length] == earlier.tokens
        and tuple(placed for placed in turn.images if placed.start < earlier.length) == earlier.images
    )


def _merge_turns(turns: Sequence[Turn]) -> Row:
    """Returns the row for turns of which each extends the one before."""
    tokens_T = np.array(turns[-1].tokens, np.int32)
    sampled_T = np.zeros(len(tokens_T), np.bool_)
    for turn in turns:
        sampled_T[turn.prompt_length : turn.length] = True
    log_mu_N = np.array([log_mu for turn in turns for log_mu in turn.reply.log_probabilities], np.float32)
    return Row(tokens_T, sampled_T, log_mu_N, _merge_experts(turns), turns[-1].images)


def _merge_experts(turns: Sequence[Turn]) -> tuple[Experts, ...]:
    """Returns the routing of a row. Each token keeps that of the first turn that read it, which sampled with it."""
    pieces: list[Experts] = []
    start = 0
    for turn in turns:
        if not turn.experts:
            return ()
        pieces += turn.experts_between(start, turn.length - 1)
        start = turn.length - 1
    return tuple(pieces)
