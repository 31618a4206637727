"""What every engine does."""

from dataclasses import dataclass
from typing import Literal, Protocol

from rljob.algorithms.distribution import Distribution
from rljob.models.files import ModelFiles
from rljob.training.transfer import Seat


@dataclass(frozen=True)
class EngineConfig:
    model: ModelFiles
    max_length: int
    bf16: bool = False
    threads: int = 1
    gpus: int = 0
    gpu_memory_utilization: float = 0.85


@dataclass(frozen=True)
class Decoding:
    """How to sample a reply, and where it ends."""

    distribution: Distribution
    max_new_tokens: int
    end_tokens: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    decoding: Decoding
    seed: int


@dataclass(frozen=True)
class Reply:
    tokens: tuple[int, ...]
    """As sampled, with the end token or the token that completed a stop string."""
    log_probabilities: tuple[float, ...]
    """Under the distribution that was sampled from, after temperature and cuts."""
    stop_reason: Literal["stop", "length"]
    version: int
    """How many optimizer steps the engine's weights had seen when it began."""


class Engine(Protocol):
    async def generate(self, request: Request) -> Reply: ...

    async def join(self, seat: Seat) -> None:
        """Joins the group over which weights arrive. An engine on several GPUs takes that many ranks from `seat` on."""

    async def receive_weights(self, version: int) -> None:
        """Takes what the trainer is sending, in place, and forgets everything computed with the old weights."""
