"""What the driver and the trainer tell each other. Importing this does not import DeepSpeed."""

from dataclasses import dataclass, field
from typing import Literal

from rljob.algorithms.distribution import Distribution
from rljob.models.files import ModelFiles
from rljob.usercode.bundle import Bundle
from rljob_api.base import Json
from rljob_api.spec import Algorithm, Lora

Role = Literal["policy", "critic"]
Kind = Literal["weights", "exp_avg", "exp_avg_sq"]
KINDS: tuple[Kind, ...] = ("weights", "exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Sharding:
    """How a network is spread over the ranks, and computed."""

    zero: int = 2
    bf16: bool = False
    offload: bool = False
    config: Json = field(default_factory=dict)
    micro_batch_tokens: int = 1024
    gradient_checkpointing: bool = False


@dataclass(frozen=True)
class TrainerConfig:
    model: ModelFiles
    algorithm: Algorithm
    """With its defaults filled in."""
    distribution: Distribution
    sharding: Sharding = field(default_factory=Sharding)
    lora: Lora | None = None
    max_length: int = 128
    steps: int = 1
    rate_scale: float = 1.0
    """A factor on the schedule, for a run whose steps were edited."""
    seed: int = 0
    gpu: bool = False
    threads: int = 1
    code: Bundle | None = None


@dataclass(frozen=True)
class StepStats:
    figures: Json
    updates: dict[Role, int]
    """Optimizer steps so far. A step with nothing to learn takes none."""


@dataclass(frozen=True)
class Part:
    """One file's worth of the trainer's state. The kind `model` is for the export."""

    role: Role
    kind: Kind | Literal["model"]
    index: int
    names: tuple[str, ...]

    @property
    def file(self) -> str:
        return f"{file_prefix(self.role, self.kind)}{self.index + 1:05d}.safetensors"


def file_prefix(role: Role, kind: str) -> str:
    return f"{kind}-" if role == "policy" else f"{role}-{kind}-"
