"""Settings for frozen models, which a job reads and never trains, and for the pods that host them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from rljob_api.base import Count, Json, NonEmptyStr, StrictModel, StringPattern, ValidationRule
from rljob_api.spec.pods import GpuWorkersSpec

RewardModelId = Annotated[str, StringPattern(r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$", "a name of a-z, 0-9 and -", 24)]


class FrozenModelSpec(StrictModel):
    """The files of a frozen model."""

    name: NonEmptyStr
    """A Hugging Face Hub ID or a folder. The model must have safetensors weights."""
    revision: NonEmptyStr | None = None
    """A branch, tag or commit on the Hub. It is resolved when the run starts, and the run stays on that commit."""
    trust_remote_code: bool = False
    """Whether to run Python code that is distributed with the model."""


class HostingSpec(GpuWorkersSpec):
    """Settings of the pods that host a frozen model. Each GPU, or each pod without one, holds a copy of the model."""

    engine: Literal["vllm", "transformers"] | None = None
    """The inference engine. Defaults to `vllm` where vLLM can run, and otherwise to `transformers`. A classifier always
    runs in transformers.
    """
    tensor_parallel: int = Field(1, ge=1, le=128)
    """The number of GPUs that each copy of the model is sharded across. Above 1 it needs vLLM."""
    gpu_memory_utilization: float | None = Field(None, gt=0, le=1)
    """The fraction of each GPU's memory that vLLM uses. Defaults to 0.85."""
    engine_args: Json | None = None
    """Additional arguments for the vLLM engine, as in `spec.inference.engineArgs`."""

    rules = (
        ValidationRule(
            "tensorParallel must divide gpus, as an engine's GPUs are all in one pod",
            "self.tensorParallel <= 1 || (self.gpus > 0 && self.gpus % self.tensorParallel == 0)",
            lambda self: max(self.gpus, 1) % self.tensor_parallel == 0,
        ),
        ValidationRule(
            "gpuMemoryUtilization applies only with gpus",
            "!has(self.gpuMemoryUtilization) || self.gpus > 0",
            lambda self: self.gpu_memory_utilization is None or self.gpus > 0,
        ),
        ValidationRule(
            "tensorParallel, gpuMemoryUtilization and engineArgs apply only to the vllm engine",
            "!has(self.engine) || self.engine == 'vllm'"
            " || (self.tensorParallel == 1 && !has(self.gpuMemoryUtilization) && !has(self.engineArgs))",
            lambda self: self.engine != "transformers" or not self.needs_vllm,
        ),
    )

    @property
    def needs_vllm(self) -> bool:
        """Whether the settings select vLLM, or use an option that only vLLM has."""
        tuned = self.gpu_memory_utilization is not None or self.engine_args is not None
        return self.engine == "vllm" or self.tensor_parallel > 1 or tuned

    @property
    def gpus_per_copy(self) -> int:
        return min(self.gpus, self.tensor_parallel)

    @property
    def copies_per_pod(self) -> int:
        return max(self.gpus // self.tensor_parallel, 1)

    @property
    def copies(self) -> int:
        """The number of copies of the model in all pods together."""
        return self.replicas * self.copies_per_pod


class RewardModelSpec(HostingSpec, FrozenModelSpec):
    """A sequence classifier or a judge that the job hosts in pods of its own."""

    id: RewardModelId
    """The name by which a reward's `model` refers to this model."""
    max_length: Count | None = None
    """The maximum number of tokens that the model reads at once, including a judge's verdict. Defaults to the model's
    context length, up to 2048 more than twice `spec.model.maxLength`.
    """


@dataclass(frozen=True)
class FrozenModel:
    """One of a job's frozen models, wherever the spec defines it."""

    key: str
    """The name of its worker group, and its key in `status.resolved`."""
    role: Literal["reward", "teacher"]
    """The role of its pods."""
    field: str
    """The path of `settings` in the manifest."""
    settings: FrozenModelSpec
    hosting: HostingSpec | None
    """The settings of its pods, or None if the trainer's ranks hold the model."""
    hosting_field: str
    """The path of `hosting` in the manifest."""
    max_length: int | None = None
    """The number of tokens that it reads at once, if the spec sets that."""


def reward_model_key(model_id: str) -> str:
    """Returns the `FrozenModel.key` of the entry of spec.rewardModels that has this id."""
    return f"reward-{model_id}"


def rules() -> Iterator[ValidationRule]:
    """Yields the rules that tie the entries of spec.rewardModels to the rewards that name them."""
    yield ValidationRule(
        "each entry of rewardModels needs a different id",
        "!has(self.rewardModels) || self.rewardModels.all(a, self.rewardModels.exists_one(b, a.id == b.id))",
        lambda self: len(_defined_ids(self)) == len(self.reward_models or ()),
    )
    yield ValidationRule(
        "a reward's model must be the id of an entry of rewardModels, which is never inherited through from",
        "!has(self.environments) || self.environments.all(e, !has(e.dataset) || !has(e.dataset.rewards)"
        " || e.dataset.rewards.all(r, !has(r.model)"
        " || has(self.rewardModels) && self.rewardModels.exists(m, m.id == r.model)))",
        lambda self: _used_ids(self) <= _defined_ids(self),
    )
    yield ValidationRule(
        "an entry of rewardModels would hold pods for nothing: give its id as a reward's model, or remove it",
        "has(self.from) || !has(self.rewardModels) || has(self.environments) && self.rewardModels.all(m,"
        " self.environments.exists(e, has(e.dataset) && has(e.dataset.rewards)"
        " && e.dataset.rewards.exists(r, has(r.model) && r.model == m.id)))",
        lambda self: self.inherits or _defined_ids(self) <= _used_ids(self),
    )


def _defined_ids(spec: Any) -> set[str]:
    return {model.id for model in spec.reward_models or ()}


def _used_ids(spec: Any) -> set[str]:
    datasets = (environment.dataset for environment in spec.environments if environment.dataset)
    return {reward.model for dataset in datasets for reward in dataset.rewards if reward.model}
