"""What the driver and the trainer tell each other. Importing this does not import DeepSpeed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from rljob.algorithms.distribution import Distribution
from rljob.models.files import ModelFiles


@dataclass(frozen=True)
class TrainerConfig:
    model: ModelFiles
    loss: Callable[[Tensor, Tensor, Tensor], Tensor]
    """Each token's loss, from log π, log μ and the advantage."""
    distribution: Distribution
    learning_rate: float
    zero: int = 2
    bf16: bool = False
    gpu: bool = False
    threads: int = 1
    micro_batch_tokens: int = 1024


@dataclass(frozen=True)
class StepStats:
    loss: float
    gradient_norm: float
    mismatch: float
    tokens: int
    """Sampled tokens in the step, those of skipped rows included."""
    rows_trained: int
    updates: int
    """Optimizer steps so far. A step with nothing to learn takes none."""


@dataclass(frozen=True)
class Part:
    """One file's worth of the trainer's state."""

    kind: Literal["weights", "exp_avg", "exp_avg_sq", "model"]
    index: int
    names: tuple[str, ...]

    @property
    def file(self) -> str:
        return f"{self.kind}-{self.index + 1:05d}.safetensors"
