"""Does a job fit? Estimates its memory and disk from the model's configuration."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from rljob.models.network import ModelShape
from rljob.training.messages import Sharding
from rljob_api.errors import Refusal
from rljob_api.quantities import parse_quantity
from rljob_api.reasons import Reason
from rljob_api.spec import LanguageSpec
from rljob_api.status import ResourceEstimate
from rljob_api.worker_groups import WorkerGroup, worker_groups

MIB, GIB = 2**20, 2**30
LARGEST_GPU = 288 * GIB
GPU_MEMORY_LABEL = "nvidia.com/gpu.memory"
# Beside the tensors that are counted: libraries, buffers for sending and saving, and a chunk of logits.
ON_GPU, HOST_OF_GPU = 4 * GIB, 4 * GIB
ON_CPU = {"trainer": GIB, "inference": 3 * GIB, "rollout": GIB}
USUAL_ADAPTER_SHARE = 0.01


@dataclass(frozen=True)
class MemoryUse:
    """Bytes that a process cannot do without."""

    device: float = 0
    host: float = 0


@dataclass(frozen=True)
class MemoryInputs:
    """What of a job decides its size."""

    spec: LanguageSpec
    shape: ModelShape
    sharding: Sharding
    max_length: int
    ranks: int
    tensor_parallel: int
    adapter_parameters: float

    @property
    def networks(self) -> int:
        return 2 if self.spec.full_algorithm.critic else 1

    @property
    def trained_parameters(self) -> int:
        return self.networks * int(self.adapter_parameters or self.shape.parameters)

    @property
    def gpu_share(self) -> float:
        return self.spec.inference.gpu_memory_utilization or (0.75 if self.spec.colocated else 0.85)

    def activations(self, size: int) -> float:
        """The peak of the largest pass, without its chunk of logits."""
        shape, sharding = self.shape, self.sharding
        # The numbers that a layer saves for each token, most of them in its norms and its gated feed-forward part.
        saved = 8 * shape.width + shape.attention_width + 4 * shape.inner_width + 2 * shape.routed_width
        kept = shape.layers * shape.width + saved if sharding.gradient_checkpointing else shape.layers * saved
        in_backward = shape.width + max(2 * shape.inner_width, 3 * shape.routed_width)
        return size * (kept + in_backward) * max(self.max_length, sharding.micro_batch_tokens)

    def rank(self, size: int) -> MemoryUse:
        """`size` is the bytes in a number that the model computes with."""
        shape, sharding = self.shape, self.sharding
        copies = self.networks + (self.spec.algorithm.needs_reference and not self.adapter_parameters)
        weights = copies * size * shape.parameters / (self.ranks if sharding.zero == 3 else 1)
        gradients = 4 * self.trained_parameters / (self.ranks if sharding.zero > 1 else 1)
        optimizer = 12 * self.trained_parameters / self.ranks
        activations = self.activations(size)
        lasting, offloaded = weights + gradients + optimizer, 0.0
        if sharding.offload:
            # The host gets a copy of the gradients, and of the new weights. Only ZeRO-3 keeps no gradient on the GPU.
            lasting -= optimizer + (gradients if sharding.zero == 3 else 0)
            offloaded = (20 if sharding.zero == 3 else 18) * self.trained_parameters / self.ranks
        if not (self.spec.colocated and self.spec.gpus):
            return MemoryUse(lasting + activations, offloaded)
        sent = size * (self.adapter_parameters or shape.parameters) / (self.ranks if sharding.zero == 3 else 1)
        return MemoryUse(
            max(lasting + activations, sent + size * shape.parameters / self.tensor_parallel), offloaded + lasting
        )

    def engine(self, size: int) -> MemoryUse:
        """For each of its devices, with room for one episode."""
        weights = size * self.shape.parameters / self.tensor_parallel
        cache = size * self.shape.layers * self.shape.cache_width * self.max_length / self.tensor_parallel
        return MemoryUse(weights + cache, weights if self.spec.colocated and self.spec.gpus else 0)

    def pod(self, group: WorkerGroup, least: bool) -> MemoryUse:
        """For each GPU, and for the whole host. Whether a CPU computes in bf16 is not known before it is met."""
        size = 2 if group.gpus or least else 4
        roles = [group.role, *(["inference"] if group.role == "trainer" and self.spec.colocated else [])]
        uses = [
            {"trainer": self.rank(size), "inference": self.engine(size), "rollout": MemoryUse()}[role] for role in roles
        ]
        if not group.gpus:
            beside = 0 if least else sum(ON_CPU[role] for role in roles)
            return MemoryUse(0, sum(use.device + use.host for use in uses) + beside)
        host = sum(use.host + (0 if least else HOST_OF_GPU) for use in uses)
        readers = (1 if self.sharding.zero == 3 else group.gpus) if group.role == "trainer" else 0
        loading = readers * size * self.shape.parameters * self.shape.copied
        device = max(use.device for use in uses) + (0 if least else ON_GPU)
        return MemoryUse(device, group.gpus * host + (0 if least else loading))

    def sharded(self, **changes: object) -> Self:
        return replace(self, sharding=replace(self.sharding, **changes))  # type: ignore[arg-type]


def needs(job: MemoryInputs, downloads: bool) -> dict[str, ResourceEstimate]:
    disk = math.ceil(2.2 * job.shape.parameters / MIB) if downloads else 0
    return {
        group.role: ResourceEstimate(
            gpu_mib=math.ceil((use := job.pod(group, least=False)).device / MIB),
            memory_mib=math.ceil(use.host / MIB),
            disk_mib=0 if group.role == "rollout" else disk,
        )
        for group in worker_groups(job.spec)
    }


def require_in_pods(job: MemoryInputs, estimated: dict[str, ResourceEstimate]) -> None:
    """Against what the spec says of its pods. The size of a GPU is known for certain only once a worker has one."""
    for group in worker_groups(job.spec):
        limits, field = group.settings.resources.limits, f"spec.{group.role}.resources.limits"
        least = job.pod(group, least=True).host
        if "memory" in limits and least > parse_quantity(limits["memory"]):
            raise _refusal(
                f"A {group.role} pod needs at least {_gib(least)} of memory, and {field}.memory is {limits['memory']}. "
                f"Set it to {math.ceil(estimated[group.role].memory_mib / 1024)}Gi."
            )
        disk = estimated[group.role].disk_mib * MIB
        if "ephemeral-storage" in limits and disk > parse_quantity(limits["ephemeral-storage"]):
            raise _refusal(
                f"The model's files take {_gib(disk)}, and {field}.ephemeral-storage is {limits['ephemeral-storage']}. "
                "Raise it, or set HF_HOME to a volume."
            )
        if group.gpus:
            label = (job.spec.pod.node_selector | group.settings.pod.node_selector).get(GPU_MEMORY_LABEL, "")
            size = int(label) * MIB if label.isdecimal() else LARGEST_GPU
            for role in {group.role, *(["inference"] if job.spec.colocated else [])}:
                require_on_gpu(job, role, size, "its GPUs have" if label else "no GPU has more than")


def require_on_gpu(job: MemoryInputs, role: str, size: int, known: str = "its GPUs have", bf16: bool = True) -> None:
    number = 2 if bf16 else 4
    if role == "trainer" and (least := job.rank(number).device) > size:
        fitting = next((said for each, said in _smaller(job) if each.rank(number).device + ON_GPU <= size), None)
        raise _refusal(
            f"The trainer needs at least {_gib(least)} on each GPU, and {known} {_gib(size)}. "
            + (
                f"It would fit with {fitting}."
                if fitting
                else "Give the engines GPUs of their own, or lower maxLength."
            )
        )
    if role == "inference" and (least := job.engine(number).device) > job.gpu_share * size:
        whole = job.engine(number).device * job.tensor_parallel
        width = 2 ** math.ceil(math.log2(whole / max(0.85 * size - ON_GPU, size / 2)))
        fix = f"spec.inference.tensorParallel: {width}, and " if width > job.tensor_parallel else ""
        raise _refusal(
            f"An engine needs at least {_gib(least)} on each GPU, {known} {_gib(size)}, and it may take "
            f"{job.gpu_share:.0%} of that. It would fit with {fix}spec.inference.gpuMemoryUtilization: 0.85."
        )


def require_on_this_machine(job: MemoryInputs, memory: int, download_room: int | None) -> None:
    def least(each: MemoryInputs) -> float:
        return sum(each.pod(group, least=True).host * group.settings.replicas for group in worker_groups(job.spec))

    if least(job) > memory:
        fitting = next((said for each, said in _lighter(job) if 2 * least(each) <= memory), None)
        raise _refusal(
            f"The job needs at least {_gib(least(job))} of memory, and this machine has {_gib(memory)}. "
            + (f"It would fit with {fitting}." if fitting else "Choose a smaller model, or use rljob submit.")
        )
    if download_room is not None and download_room < 2 * job.shape.parameters:
        raise _refusal(
            f"The model's files take {_gib(2 * job.shape.parameters)}, and the hub's cache has room for "
            f"{_gib(download_room)}. Free some space, or set HF_HOME to a larger disk."
        )


def _smaller(job: MemoryInputs) -> Iterator[tuple[MemoryInputs, str]]:
    """Ever more changes that spare a GPU. None alters what is learned."""
    said: list[str] = []
    for change, text in (
        ({"gradient_checkpointing": True}, "spec.trainer.gradientCheckpointing: true"),
        ({"micro_batch_tokens": min(job.sharding.micro_batch_tokens, 8192)}, "spec.trainer.microBatchTokens: 8192"),
        ({"zero": 3} if job.ranks > 1 else {}, "spec.trainer.deepspeed.zero: 3"),
        ({"offload": True}, "spec.trainer.deepspeed.offload: true"),
        ({"zero": 3}, "spec.trainer.deepspeed.zero: 3"),
    ):
        if (changed := job.sharded(**change)) != job:
            job = changed
            said.append(text)
            yield job, " and ".join(said)
    for ranks in (job.ranks * 2**power for power in range(1, 8)):
        yield replace(job, ranks=ranks), " and ".join([*said, f"{ranks} GPUs for the trainer"])


def _lighter(job: MemoryInputs) -> Iterator[tuple[MemoryInputs, str]]:
    """Changes that spare the host."""
    job, checkpointing = job.sharded(gradient_checkpointing=True), "spec.trainer.gradientCheckpointing: true"
    yield job, checkpointing
    adapted = replace(job, adapter_parameters=USUAL_ADAPTER_SHARE * job.shape.parameters)
    yield adapted, f"{checkpointing} and spec.model.lora: {{rank: 16}}"


def _refusal(message: str) -> Refusal:
    return Refusal(Reason.DOES_NOT_FIT, message)


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / MIB:.1f} MiB"
