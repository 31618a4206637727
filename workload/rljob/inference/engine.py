"""The interface of an inference engine, and the types of its configuration and requests."""

from dataclasses import dataclass, field
from typing import Protocol

from rljob.algorithms.distribution import Distribution
from rljob.episodes import ModelInput, Reply
from rljob.inference.kv_cache import KvCache
from rljob.models.files import ModelFiles
from rljob.models.lora import Adapter
from rljob.weights.rendezvous import GroupRank
from rljob_api.base import Json
from rljob_api.errors import Failure


@dataclass(frozen=True)
class EngineConfig:
    """Everything that is needed to start an engine."""

    model: ModelFiles
    max_length: int
    bf16: bool = False
    threads: int = 1
    gpus: int = 0
    """The number of GPUs, which is also the degree of tensor parallelism. 0 runs the engine on the CPU."""
    gpu_memory_utilization: float = 0.85
    lora: Adapter | None = None
    sleeps: bool = False
    """Whether `Engine.sleep` may be called, because the engine is colocated with the trainer."""
    arguments: Json = field(default_factory=dict)
    """The user's extra arguments for vLLM, from spec.inference.engineArgs."""
    returns_experts: bool = False
    """Whether the model is a mixture of experts whose routing requests may ask for."""


@dataclass(frozen=True)
class Decoding:
    """How to sample a reply, and where it ends."""

    distribution: Distribution
    max_new_tokens: int
    end_tokens: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()
    """Strings that end the reply. The token that completes one is kept."""
    returns_experts: bool = False
    """Whether to fill in `Reply.experts_TLK`."""


@dataclass(frozen=True)
class EpisodeRef:
    """Identifies an episode to an engine, which admits it by the room in its cache."""

    worker: str
    group: int
    number: int
    """Like `group`, this is unique within the rollout worker."""
    environment: str
    holds_room: bool
    """Whether the episode keeps its room between turns. If not, this stands for a single request."""


@dataclass(frozen=True)
class SampleRequest:
    """A request for one reply."""

    prompt: ModelInput
    decoding: Decoding
    seed: int
    known_experts: int = 0
    """The number of tokens at the prompt's start whose routing an earlier reply has brought, and this one omits."""
    episode: EpisodeRef | None = None
    """A request without one does not wait for room."""


@dataclass(frozen=True)
class ScoreRequest:
    """A request for the log-probabilities of some tokens of a sequence, at temperature 1."""

    sequence: ModelInput
    positions: tuple[int, ...]
    """The positions of those tokens, in order. None of them is 0, and the last is the sequence's last."""


class EngineLost(Failure):
    """An engine has failed or was closed. The request did not cause that, and can be retried on another engine."""


class Engine(Protocol):
    """Samples replies concurrently, and receives new weights from the trainer."""

    def failure(self) -> str | None:
        """Returns why the engine can no longer serve requests, or None if it is healthy."""

    async def generate(self, request: SampleRequest) -> Reply: ...

    async def score(self, request: ScoreRequest) -> list[float]:
        """Returns the log-probability of each requested token, given all that precede it."""

    async def describe_cache(self) -> KvCache | None:
        """Returns the engine's KV cache, or None if it allocates one for each batch."""

    async def join(self, member: GroupRank) -> None:
        """Connects to the trainer, for a new weight broadcast or for a handover.

        Without LoRA, the engine takes one rank for each of its GPUs, starting at `member.rank`.
        """

    async def receive_weights(self, version: int) -> None:
        """Receives the trainer's weights into the model in place, and drops the old weights' cached keys and values.

        Unfinished requests are not lost. Replies that begin afterwards carry `version` as their `Reply.version`.
        """

    async def sleep(self, abort: bool = False) -> None:
        """Frees the engine's GPU memory. All requests must have finished, unless `abort` is set.

        The weights that it has received may be dropped, so it must receive weights again before it samples.
        `abort` abandons the unfinished requests, and the engine must not be asked to sample again afterwards.
        """

    async def wake(self, only_weights: bool) -> None:
        """Takes back the GPU memory that `sleep` freed. With `only_weights`, it can receive weights but not sample."""

    def close(self) -> None:
        """Stops the engine's threads and processes. Unfinished requests are lost."""
