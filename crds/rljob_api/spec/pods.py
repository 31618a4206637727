"""Settings for a job's pods, their resources and its storage."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from rljob_api.base import Json, NonEmptyStr, ObjectName, StrictModel, StringPattern, ValidationRule
from rljob_api.quantities import GPU

QUANTITY = StringPattern(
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


class ResourcesSpec(StrictModel):
    """Compute resources, as in a Kubernetes container."""

    requests: dict[str, Quantity] = Field(default_factory=dict)
    """The resources that each pod reserves, as in a container spec."""
    limits: dict[str, Quantity] = Field(default_factory=dict)
    """The maximum resources that each pod may use, as in a container spec."""

    rules = (
        ValidationRule(
            "request GPUs with the field gpus: GPUs in resources would be reserved but not used",
            f"!(has(self.requests) && '{GPU}' in self.requests) && !(has(self.limits) && '{GPU}' in self.limits)",
            lambda self: GPU not in self.requests | self.limits,
        ),
    )


class PodSettings(StrictModel):
    """Settings that are merged into the pods that the operator creates."""

    image: NonEmptyStr | None = None
    """The container image, which must have rljob installed. Defaults to the image set in the Helm chart."""
    image_pull_secrets: list[Json] = Field(default_factory=list)
    """Secrets for pulling the image, as in a Pod spec."""
    env: list[Json] = Field(default_factory=list)
    """Environment variables, as in a container spec."""
    env_from: list[Json] = Field(default_factory=list)
    """ConfigMaps and Secrets to read environment variables from, as in a container spec."""
    volumes: list[Json] = Field(default_factory=list)
    """Additional volumes, as in a Pod spec."""
    volume_mounts: list[Json] = Field(default_factory=list)
    """Additional volume mounts, as in a container spec."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """Labels that the pod's node must have, as in a Pod spec."""
    tolerations: list[Json] = Field(default_factory=list)
    """The pod's tolerations, as in a Pod spec."""
    service_account_name: ObjectName | None = None
    """The pod's ServiceAccount, as in a Pod spec. Its Kubernetes API token is not mounted, unless `template` sets
    automountServiceAccountToken.
    """
    template: Json = Field(default_factory=dict)
    """A pod template for all other settings, which is merged over the fields above. The job's container is named
    `main`. It cannot change a pod's name, namespace, owners or restartPolicy, or the operator's rljob.dev labels.
    """


class RoleSpec(StrictModel):
    """The pod settings that every role has. `spec.driver` has only these."""

    resources: ResourcesSpec = Field(default_factory=ResourcesSpec)
    """The CPU, memory and other resources of each pod."""
    pod: PodSettings = Field(default_factory=PodSettings)
    """Settings for these pods, which are merged over `spec.pod`."""


class WorkersSpec(RoleSpec):
    """Settings for a role that can have several pods."""

    replicas: int = Field(1, ge=1, le=4096)
    """The number of pods. A local run starts the processes that these pods would run."""


class GpuWorkersSpec(WorkersSpec):
    """Settings for a role whose pods can have GPUs."""

    gpus: int = Field(0, ge=0, le=128)
    """The number of GPUs in each pod."""


class DeepSpeedSpec(StrictModel):
    """Settings of the DeepSpeed training backend."""

    zero: int | None = Field(None, ge=1, le=3)
    """The ZeRO stage. Defaults to 1 on a single rank without offload, to 3 with `expertParallel` or on several ranks
    that hold a model or teacher with over 3 billion parameters, and otherwise to 2.
    """
    offload: bool = False
    """Whether the optimizer keeps its state in host memory and runs its steps on the CPU."""
    config: Json = Field(default_factory=dict)
    """Additional settings in DeepSpeed's JSON configuration format, which are merged in last. Those that RLJob
    controls, such as the batch sizes, the optimizer and the precision, are refused.
    """


class TrainerSpec(GpuWorkersSpec):
    """Settings of the trainer and its pods."""

    deepspeed: DeepSpeedSpec = Field(default_factory=DeepSpeedSpec)
    """DeepSpeed settings, which decide how the model is sharded across the ranks."""
    micro_batch_tokens: int | None = Field(None, ge=1, le=2**24)
    """The maximum number of tokens that are packed into one rank's forward and backward pass. A longer row gets a pass
    of its own. Defaults to 8192, or 1024 on a CPU.
    """
    gradient_checkpointing: bool | None = None
    """Whether to recompute activations in the backward pass instead of storing them. Defaults to true on GPUs. On a CPU
    it defaults to true only if `microBatchTokens` or `model.maxLength` is above 2048.
    """
    routing_replay: bool | None = None
    """For a mixture of experts, whether the trainer sends each token to the experts that the engine sent it to. By
    default it does if the model and the engines allow it. With true, the job fails if they do not.
    """
    sequence_parallel: int | None = Field(None, ge=1, le=4096)
    """The number of ranks that share each row, and so divide its activations between them. It must divide both the
    number of ranks and the model's number of attention heads. Defaults to 1, with which a row stays on one rank.
    """
    expert_parallel: int | None = Field(None, ge=1, le=4096)
    """The number of ranks that share the experts of a mixture of experts. Each holds an equal part of every layer's
    experts, and tokens are sent to them. It must divide both the number of experts and the number of ranks, and above 1
    it needs ZeRO-3. Defaults to 1, with which every rank runs all experts.
    """
    mount_storage: bool | None = None
    """Whether the trainer's pods mount the run's PersistentVolumeClaim if it is ReadWriteMany, so that the ranks write
    and read checkpoints themselves. By default they do, until an attempt has released its GPUs because a trainer pod
    could not start. Set it to false if the trainer's nodes cannot mount the claim.
    """

    rules = (
        ValidationRule(
            "sequenceParallel must divide the number of ranks, which is replicas times gpus, or replicas without GPUs",
            "!has(self.sequenceParallel) || self.sequenceParallel < 1"
            " || (self.replicas * (self.gpus > 0 ? self.gpus : 1)) % self.sequenceParallel == 0",
            lambda self: self.ranks % (self.sequence_parallel or 1) == 0,
        ),
        ValidationRule(
            "expertParallel must divide the number of ranks, which is replicas times gpus, or replicas without GPUs",
            "!has(self.expertParallel) || self.expertParallel < 1"
            " || (self.replicas * (self.gpus > 0 ? self.gpus : 1)) % self.expertParallel == 0",
            lambda self: self.ranks % (self.expert_parallel or 1) == 0,
        ),
        ValidationRule(
            "expertParallel needs ZeRO-3: remove deepspeed.zero, or set it to 3",
            "!has(self.expertParallel) || self.expertParallel == 1"
            " || !has(self.deepspeed) || !has(self.deepspeed.zero) || self.deepspeed.zero == 3",
            lambda self: not self.spreads_experts or self.deepspeed.zero in (None, 3),
        ),
    )

    @property
    def ranks(self) -> int:
        """The number of trainer processes: one per GPU, or one per pod without GPUs."""
        return self.replicas * max(self.gpus, 1)

    @property
    def spreads_experts(self) -> bool:
        """Whether the experts are spread over several ranks."""
        return (self.expert_parallel or 1) > 1


class InferenceSpec(GpuWorkersSpec):
    """Settings of the inference engines and their pods."""

    engine: Literal["vllm", "transformers"] | None = None
    """The inference engine. Defaults to `vllm` where vLLM can run, and otherwise to `transformers`."""
    colocate: bool | None = None
    """Whether the engines run in the trainer's pods, alternating with the trainer. Defaults to true if only the trainer
    has GPUs.
    """
    tensor_parallel: int = Field(1, ge=1, le=128)
    """The number of GPUs that each vLLM engine is sharded across."""
    gpu_memory_utilization: float | None = Field(None, gt=0, le=1)
    """The fraction of each GPU's memory that vLLM uses. Defaults to 0.85, or 0.75 for colocated engines."""
    engine_args: Json = Field(default_factory=dict)
    """Additional arguments for the vLLM engine, by their Python names, such as max_num_seqs. Those that RLJob controls,
    such as max_model_len, are refused.
    """

    rules = (
        ValidationRule(
            "colocated engines use the trainer's GPUs: remove either gpus or colocate",
            "!has(self.colocate) || !self.colocate || self.gpus == 0",
            lambda self: not (self.colocate and self.gpus),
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
        tuned = self.gpu_memory_utilization is not None or "engine_args" in self.model_fields_set
        return self.engine == "vllm" or self.tensor_parallel > 1 or tuned


BucketUri = Annotated[
    str, StringPattern(r"^s3://[A-Za-z0-9][-._A-Za-z0-9]*(/[^/?#\s]+)*/?$", "of the form s3://BUCKET/PATH", 512)
]


FolderName = Annotated[
    str,
    StringPattern(
        r"^[A-Za-z0-9][-._A-Za-z0-9]*(/[A-Za-z0-9][-._A-Za-z0-9]*)*$",
        "a relative path of letters, digits, -, _ and .",
        200,
    ),
]


class StorageSpec(StrictModel):
    """The location of a job's run folder."""

    claim_name: ObjectName | None = None
    """The name of an existing PersistentVolumeClaim, of any access mode. Each job gets its own folder in it."""
    uri: BucketUri | None = None
    """An S3 location, as s3://BUCKET/PATH. Each job gets its own folder under it. The pods need the standard AWS
    environment variables.
    """
    size: Quantity | None = None
    """The size of the PersistentVolumeClaim that is created for the job. Defaults to the Helm chart's
    `defaults.claimSize`, or more if the preflight estimates that the run needs it. Raising it expands the claim, if the
    StorageClass allows that.
    """
    storage_class_name: ObjectName | None = None
    """The StorageClass of the PersistentVolumeClaim that is created for the job. Defaults to the cluster's default
    StorageClass.
    """
    retain: bool | None = None
    """Whether the PersistentVolumeClaim that is created for the job is kept when the job is deleted, provided that it
    holds a run. Defaults to true.
    """
    folder: FolderName | None = None
    """A fixed name for the run folder, so that a job that is deleted and created again resumes the same run. A job
    waits while another unfinished job has the same folder. Defaults to the job's name and UID, as NAME-UID.
    """
    ephemeral: bool | None = None
    """Whether to run without persistent storage. Checkpoints and the trained model are then lost with the driver's pod.
    Defaults to false.
    """

    rules = (
        ValidationRule(
            "storage takes only one of claimName, uri, or the settings for a new PersistentVolumeClaim "
            "(size, storageClassName and retain)",
            "[has(self.claimName), has(self.uri), has(self.size) || has(self.storageClassName) || has(self.retain)]"
            ".filter(given, given).size() <= 1",
            lambda self: [bool(self.claim_name), bool(self.uri), self.configures_new_claim].count(True) <= 1,
        ),
        ValidationRule(
            "storage.ephemeral stores nothing, so it takes no other field",
            "!has(self.ephemeral) || !self.ephemeral || !(has(self.claimName) || has(self.uri) || has(self.size)"
            " || has(self.storageClassName) || has(self.retain) || has(self.folder))",
            lambda self: not self.ephemeral or self.model_fields_set == {"ephemeral"},
        ),
        ValidationRule(
            "storage.folder lets a later job resume the run, which retain: false would delete",
            "!has(self.folder) || !has(self.retain) || self.retain",
            lambda self: not (self.folder and self.retain is False),
        ),
    )

    @property
    def configures_new_claim(self) -> bool:
        """Whether any setting of the PersistentVolumeClaim that the operator would create is set."""
        return any(setting is not None for setting in (self.size, self.storage_class_name, self.retain))
