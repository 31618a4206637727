"""Where a job runs: its pods, their resources, and its storage."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from rljob_api.base import Json, Matching, ObjectName, Rule, Settings, Text
from rljob_api.quantities import GPU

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


class PodSettings(Settings):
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
    pod: PodSettings = Field(default_factory=PodSettings)
    """Settings for these pods, merged over spec.pod."""


class Workers(Driver):
    replicas: int = Field(1, ge=1, le=4096)
    """The number of pods. On one machine, each stands for its processes."""


class GpuWorkers(Workers):
    gpus: int = Field(0, ge=0, le=128)
    """GPUs in each pod."""


class DeepSpeed(Settings):
    zero: int | None = Field(None, ge=1, le=3)
    """The ZeRO stage. By default 1 on one rank without offload, 3 past 3 billion parameters on several, and else 2."""
    offload: bool = False
    """Whether the optimizer keeps its state in the host's memory, and takes its steps on the CPU."""
    config: Json = Field(default_factory=dict)
    """Further settings, as in DeepSpeed's JSON configuration, merged in last."""


class TrainerSpec(GpuWorkers):
    deepspeed: DeepSpeed = Field(default_factory=DeepSpeed)
    """How the model is spread over the ranks."""
    micro_batch_tokens: int | None = Field(None, ge=1, le=2**24)
    """Rows are packed up to this many tokens for one pass; a longer row goes alone. By default 8192; 1024 on a CPU."""
    gradient_checkpointing: bool | None = None
    """Whether to compute activations again rather than keep them. By default on GPUs, and above 2048 tokens a pass."""

    @property
    def ranks(self) -> int:
        return self.replicas * max(self.gpus, 1)


class Inference(GpuWorkers):
    engine: Literal["vllm", "transformers"] | None = None
    """By default vLLM where it can run, else transformers."""
    colocate: bool | None = None
    """Whether engines run in the trainer's pods, and take turns with it. By default if only the trainer has GPUs."""
    tensor_parallel: int = Field(1, ge=1, le=128)
    """GPUs that share one vLLM engine."""
    gpu_memory_utilization: float | None = Field(None, gt=0, le=1)
    """The share of a GPU's memory that vLLM takes. By default 0.85, or 0.75 when colocated."""
    engine_args: Json = Field(default_factory=dict)
    """Further arguments for vLLM's engine, by their Python names, such as max_num_seqs."""

    rules = (
        Rule(
            "colocated engines use the trainer's GPUs: remove gpus, or colocate",
            "!has(self.colocate) || !self.colocate || self.gpus == 0",
            lambda self: not (self.colocate and self.gpus),
        ),
        Rule(
            "tensorParallel, gpuMemoryUtilization and engineArgs apply only to the vllm engine",
            "!has(self.engine) || self.engine == 'vllm'"
            " || (self.tensorParallel == 1 && !has(self.gpuMemoryUtilization) && !has(self.engineArgs))",
            lambda self: self.engine != "transformers" or not self.needs_vllm,
        ),
    )

    @property
    def needs_vllm(self) -> bool:
        tuned = self.gpu_memory_utilization is not None or "engine_args" in self.model_fields_set
        return self.engine == "vllm" or self.tensor_parallel > 1 or tuned


BucketUri = Annotated[
    str, Matching(r"^s3://[A-Za-z0-9][-._A-Za-z0-9]*(/[^/?#\s]+)*/?$", "of the form s3://BUCKET/PATH", 512)
]


FolderName = Annotated[
    str,
    Matching(
        r"^[A-Za-z0-9][-._A-Za-z0-9]*(/[A-Za-z0-9][-._A-Za-z0-9]*)*$",
        "a relative path of letters, digits, -, _ and .",
        200,
    ),
]


class Storage(Settings):
    claim_name: ObjectName | None = None
    """A PersistentVolumeClaim of any access mode. Each job has a folder of its own there."""
    uri: BucketUri | None = None
    """s3://BUCKET/PATH. Each job has a folder of its own there. The pods need AWS's usual variables."""
    size: Quantity | None = None
    """The size of the job's own claim. By default it follows the preflight's estimate. Raising it expands the claim."""
    storage_class_name: ObjectName | None = None
    """The StorageClass of the job's own claim. By default the cluster's default."""
    retain: bool | None = None
    """Whether the job's own claim stays when the job is deleted, once it holds a run. By default true."""
    folder: FolderName | None = None
    """A fixed name for the run's folder, so that a job which is made again resumes. By default NAME-UID."""
    ephemeral: bool | None = None
    """Whether to store nothing: checkpoints and the trained model end with the driver's pod. By default false."""

    rules = (
        Rule(
            "storage takes claimName, or uri, or size, storageClassName and retain for a claim of the job's own",
            "[has(self.claimName), has(self.uri), has(self.size) || has(self.storageClassName) || has(self.retain)]"
            ".filter(given, given).size() <= 1",
            lambda self: (
                sum(
                    [
                        bool(self.claim_name),
                        bool(self.uri),
                        (self.size, self.storage_class_name, self.retain) != (None,) * 3,
                    ]
                )
                <= 1
            ),
        ),
        Rule(
            "storage.ephemeral stores nothing, so it takes no other field",
            "!has(self.ephemeral) || !self.ephemeral || !(has(self.claimName) || has(self.uri) || has(self.size)"
            " || has(self.storageClassName) || has(self.retain) || has(self.folder))",
            lambda self: not self.ephemeral or self.model_fields_set == {"ephemeral"},
        ),
        Rule(
            "storage.folder lets a later job resume the run, which retain: false would delete",
            "!has(self.folder) || !has(self.retain) || self.retain",
            lambda self: not (self.folder and self.retain is False),
        ),
    )
