"""What every engine does."""

from dataclasses import dataclass, field
from typing import Protocol

from rljob.algorithms.distribution import Distribution
from rljob.episodes import ModelInput, Reply
from rljob.models.files import ModelFiles
from rljob.weights.broadcast import GroupRank
from rljob_api.base import Json
from rljob_api.errors import Failure
from rljob_api.spec import Lora


@dataclass(frozen=True)
class EngineConfig:
    model: ModelFiles
    max_length: int
    bf16: bool = False
    threads: int = 1
    gpus: int = 0
    gpu_memory_utilization: float = 0.85
    lora: Lora | None = None
    sleeps: bool = False
    arguments: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Decoding:
    """How to sample a reply, and where it ends."""

    distribution: Distribution
    max_new_tokens: int
    end_tokens: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class SampleRequest:
    prompt: ModelInput
    decoding: Decoding
    seed: int


class EngineLost(Failure):
    """The request is not at fault, and another engine can take it."""


class Engine(Protocol):
    def failure(self) -> str | None:
        """Why it can serve no more."""

    async def generate(self, request: SampleRequest) -> Reply: ...

    async def join(self, seat: GroupRank) -> None:
        """Joins the group over which weights now arrive. Without LoRA, it takes a rank for each GPU from `seat` on."""

    async def receive_weights(self, version: int) -> None:
        """Takes what the trainer is sending, in place, and forgets everything computed with the old weights.

        Replies that are under way are not lost.
        """

    async def sleep(self, abort: bool = False) -> None:
        """Gives up its GPUs' memory. No request may be under way, unless `abort` gives those up."""

    async def wake(self, only_weights: bool) -> None:
        """With `only_weights` it can receive weights, but not yet sample."""

    def close(self) -> None:
        """Ends its threads and processes. Replies under way are lost."""
