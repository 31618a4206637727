"""The values that the driver and the trainer's ranks exchange. Importing this module does not load the back end."""

from dataclasses import dataclass, field
from typing import Literal

from rljob.algorithms.distribution import Distribution
from rljob.models.files import ModelFiles
from rljob.models.lora import Adapter
from rljob.usercode.bundle import CodeBundle
from rljob_api.base import Json
from rljob_api.spec import AlgorithmSpec

# The networks that are trained.
NetworkRole = Literal["policy", "critic"]
# What a checkpoint holds for each trainable parameter: its fp32 master weights, and Adam's two moments.
StateKind = Literal["weights", "exp_avg", "exp_avg_sq"]
STATE_KINDS: tuple[StateKind, ...] = ("weights", "exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class BackendSettings:
    """How a network is sharded across the ranks, and how its passes are computed."""

    zero: int = 2
    """The ZeRO stage."""
    bf16: bool = False
    offload: bool = False
    """Whether to use ZeRO-Offload, which keeps the optimizer's state in host memory and updates it on the CPU
    throughout the run. This is unrelated to `CpuOffload`, which frees the GPU while a colocated engine samples."""
    config: Json = field(default_factory=dict)
    """The user's overrides of DeepSpeed's configuration, from spec.trainer.deepspeed.config."""
    micro_batch_tokens: int = 1024
    gradient_checkpointing: bool = False
    sequence_parallel: int = 1
    """The number of ranks that share each micro-batch. `micro_batch_tokens` is the budget of each of them."""
    expert_parallel: int | None = None
    """The number of ranks that each layer's experts are spread over, under ZeRO-3. None leaves the experts together."""


@dataclass(frozen=True)
class TrainerConfig:
    """Everything that a rank needs to build its networks and its learner."""

    model: ModelFiles
    algorithm: AlgorithmSpec
    """spec.algorithm, with its defaults filled in."""
    distribution: Distribution
    """The distribution that the engines sample from."""
    backend_settings: BackendSettings = field(default_factory=BackendSettings)
    lora: Adapter | None = None
    max_length: int = 128
    """The maximum number of tokens in a row."""
    steps: int = 1
    """The run's total number of steps, for the learning rate schedule."""
    seed: int = 0
    gpu: bool = False
    threads: int = 1
    code: CodeBundle | None = None
    """The user's code, which may hold an advantage or loss function."""
    loss_reads_reference: bool = False
    """Whether the user's loss function asks for the reference model's log-probabilities."""
    warm_reference: bool = False
    """Whether the reference model gets its weights from `TrainerRank.copy_policy_to_reference`."""
    teacher: ModelFiles | None = None
    """The teacher, if the ranks hold it. One with engines of its own has already scored each `Trajectory`."""

    @property
    def needs_reference(self) -> bool:
        """Whether training needs the reference model's log-probabilities."""
        return self.algorithm.needs_reference or self.loss_reads_reference


@dataclass(frozen=True)
class StepStats:
    """What the trainer reports after a step."""

    metrics: Json
    optimizer_steps: dict[NetworkRole, int]
    """Each network's number of optimizer steps so far. A step with nothing to learn from adds none."""


@dataclass(frozen=True)
class TrialMeasurement:
    """The log-probabilities of some rows' sampled tokens, around a trial update of the policy."""

    updated: list[float]
    """With the update, computed as in training."""
    reference: list[float]
    """With the update, computed a row at a time by the model's own code."""
    original: list[float]
    """Without the update."""


@dataclass(frozen=True)
class ExportPart:
    """A *part*: describes one safetensors file of the export."""

    index: int
    """The position among the export's files, from 0."""
    names: tuple[str, ...]
    """The names of the parameters in the file."""
    copied: tuple[str, ...] = ()
    """The names of further tensors, which are copied from the model's own files. Only rank 0 is sure to have those."""

    @property
    def file(self) -> str:
        """The file's name."""
        return f"model-{self.index + 1:05d}.safetensors"


def file_prefix(role: NetworkRole, kind: StateKind) -> str:
    """Returns the common prefix of the names of a checkpoint's files with that role and kind."""
    return f"{kind}-" if role == "policy" else f"{role}-{kind}-"
