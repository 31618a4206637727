"""Where a job runs: its pods, their resources, and its storage."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from rljob_api.base import Json, Matching, ObjectName, Rule, Settings, Text

GPU = "nvidia.com/gpu"
QUANTITY = Matching(
    r"^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$", 'a quantity such as 2, 500m or "8Gi"', 32
)


def _check_quantity(value: Any) -> int | str:
    if isinstance(value, str):
        return QUANTITY.check(value)
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is not {QUANTITY.expected}; put a fraction in quotes")
    return value


Quantity = Annotated[
    int | str,
    PlainValidator(_check_quantity, json_schema_input_type=int | str),
    Field(json_schema_extra={"pattern": QUANTITY.pattern, "minimum": 0}),
]


class Resources(Settings):
    requests: dict[str, Quantity] = Field(default_factory=dict)
    """What each pod reserves, as in a container."""
    limits: dict[str, Quantity] = Field(default_factory=dict)
    """The most that each pod may use, as in a container."""

    rules = (
        Rule(
            "ask for GPUs with the field gpus, or they would be held and not used",
            f"!(has(self.requests) && '{GPU}' in self.requests) && !(has(self.limits) && '{GPU}' in self.limits)",
            lambda self: GPU not in self.requests | self.limits,
        ),
    )


class Pod(Settings):
    image: Text | None = None
    """An image with rljob installed. By default the one that the chart names."""
    image_pull_secrets: list[Json] = Field(default_factory=list)
    """As in a pod."""
    env: list[Json] = Field(default_factory=list)
    """As in a container."""
    env_from: list[Json] = Field(default_factory=list)
    """As in a container."""
    volumes: list[Json] = Field(default_factory=list)
    """As in a pod."""
    volume_mounts: list[Json] = Field(default_factory=list)
    """As in a container."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """As in a pod."""
    tolerations: list[Json] = Field(default_factory=list)
    """As in a pod."""
    service_account_name: ObjectName | None = None
    """As in a pod. Its Kubernetes token is not mounted."""
    template: Json = Field(default_factory=dict)
    """A pod template, merged in last, for everything else. The job's container is named `main`."""


class Driver(Settings):
    resources: Resources = Field(default_factory=Resources)
    """CPU, memory and other resources of each pod."""
    pod: Pod = Field(default_factory=Pod)
    """Settings for these pods, merged over spec.pod."""


class Workers(Driver):
    replicas: int = Field(1, ge=1, le=4096)
    """The number of pods. On one machine, each stands for its processes."""


class GpuWorkers(Workers):
    gpus: int = Field(0, ge=0, le=128)
    """GPUs in each pod."""


class DeepSpeed(Settings):
    zero: int | None = Field(None, ge=1, le=3)
    """The ZeRO stage. By default 2, or 3 for a model of over 3 billion parameters on several ranks."""


class Trainer(GpuWorkers):
    deepspeed: DeepSpeed = Field(default_factory=DeepSpeed)
    """How the model is spread over the ranks."""

    @property
    def ranks(self) -> int:
        return self.replicas * max(self.gpus, 1)


class Inference(GpuWorkers):
    engine: Literal["vllm", "transformers"] | None = None
    """By default vLLM where it can run, else transformers."""
    tensor_parallel: int = Field(1, ge=1, le=128)
    """GPUs that share one vLLM engine."""
    gpu_memory_utilization: float | None = Field(None, gt=0, le=1)
    """The share of a GPU's memory that vLLM takes. By default 0.85, or 0.3 on a trainer's GPU."""

    rules = (
        Rule(
            "tensorParallel must divide gpus, as an engine's GPUs are all in one pod",
            "self.tensorParallel == 1 || (self.gpus > 0 && self.gpus % self.tensorParallel == 0)",
            lambda self: self.tensor_parallel == 1 or (self.gpus > 0 and self.gpus % self.tensor_parallel == 0),
        ),
        Rule(
            "tensorParallel and gpuMemoryUtilization apply only to the vllm engine",
            "!has(self.engine) || self.engine == 'vllm'"
            " || (self.tensorParallel == 1 && !has(self.gpuMemoryUtilization))",
            lambda self: self.engine != "transformers" or not self.needs_vllm,
        ),
    )

    @property
    def needs_vllm(self) -> bool:
        return self.engine == "vllm" or self.tensor_parallel > 1 or self.gpu_memory_utilization is not None


class Storage(Settings):
    claim_name: ObjectName | None = None
    """A PersistentVolumeClaim of any access mode. Each job has a folder of its own there."""

    rules = (Rule("storage needs a claimName", "has(self.claimName)", lambda self: self.claim_name is not None),)
