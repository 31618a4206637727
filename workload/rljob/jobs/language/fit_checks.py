"""Refuses a language-model job that cannot fit in its pods, GPUs or machine, and suggests settings that would fit.

Memory is compared with the lower bounds from `memory`, so a job is refused only if it certainly does not fit.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from rljob.jobs.language import expert_checks, sequence_checks
from rljob.jobs.language.memory import BF16_BYTES, FP32_BYTES, GIB, GPU_OVERHEAD, MIB, MemoryInputs
from rljob_api.errors import Refusal
from rljob_api.quantities import parse_quantity
from rljob_api.reasons import Reason
from rljob_api.spec import LanguageSpec
from rljob_api.spec.pods import PodSettings
from rljob_api.status import ResourceEstimate
from rljob_api.worker_groups import WorkerGroup, common_groups

# The memory of the largest GPU there is, which is assumed until a job's GPUs are known.
MAX_GPU_BYTES = 288 * GIB
# The node label with the memory of each GPU, in MiB.
GPU_MEMORY_LABEL = "nvidia.com/gpu.memory"
# The size of a typical LoRA adapter, as a fraction of the model's parameters.
TYPICAL_ADAPTER_FRACTION = 0.01

# The inputs with some settings changed, and the text that tells the user those changes.
Suggestion = tuple[MemoryInputs, str]


def require_fit_in_pods(inputs: MemoryInputs, estimates: dict[str, ResourceEstimate]) -> None:
    """Refuses a job that exceeds its pods' resource limits, or the GPU memory that their node selectors ask for.

    A GPU's size is certain only once an actor has claimed it, so the driver calls `require_fit_on_gpu` again then.
    """
    for group in common_groups(inputs.spec):
        _require_fit_in_limits(inputs, group, estimates[group.role])
        if not group.gpus:
            continue
        gpu_bytes = selected_gpu_bytes(inputs.spec, group.settings.pod)
        roles = [group.role, "inference"] if inputs.spec.colocated else [group.role]
        for role in roles:
            require_fit_on_gpu(inputs, role, gpu_bytes or MAX_GPU_BYTES, size_is_known=bool(gpu_bytes))


def routing_warnings(inputs: MemoryInputs) -> Iterator[str]:
    """Yields a warning for each kind of pod whose memory limit leaves too little room for replayed routing."""
    for group in common_groups(inputs.spec):
        limit = group.settings.resources.limits.get("memory")
        routing = inputs.routing_bytes(group)
        needed = inputs.pod_memory(group, lower_bound=False).host
        if limit and routing and needed > parse_quantity(limit):
            yield (
                f"With long episodes, a {group.role} pod holds up to {_format_bytes(routing)} of routing for replay, "
                f"and spec.{group.role}.resources.limits.memory is {limit}. Set it to {math.ceil(needed / GIB)}Gi, "
                "or set spec.trainer.routingReplay to false."
            )


def selected_gpu_bytes(spec: LanguageSpec, pod: PodSettings) -> int | None:
    """Returns the memory of each GPU of the pods with these settings, if a node selector gives it."""
    label = (spec.pod.node_selector | pod.node_selector).get(GPU_MEMORY_LABEL, "")
    return int(label) * MIB if label.isdecimal() else None


def require_fit_on_gpu(
    inputs: MemoryInputs, role: str, gpu_bytes: int, size_is_known: bool = True, bf16: bool = True
) -> None:
    """Refuses the job if a trainer rank or an engine, according to `role`, cannot fit on a GPU with `gpu_bytes`.

    `size_is_known` is False if `gpu_bytes` is only an upper bound, and affects only the message.
    """
    dtype_bytes = BF16_BYTES if bf16 else FP32_BYTES
    subject = "its GPUs have" if size_is_known else "no GPU has more than"
    capacity = f"{subject} {_format_bytes(gpu_bytes)}"
    if role == "trainer":
        needed = inputs.rank_memory(dtype_bytes).device
        if needed > gpu_bytes:
            advice = _trainer_advice(inputs, gpu_bytes, dtype_bytes)
            raise _refusal(f"The trainer needs at least {_format_bytes(needed)} on each GPU, and {capacity}. {advice}")
    elif role == "inference":
        needed = inputs.engine_memory(dtype_bytes).device
        if needed > inputs.gpu_memory_utilization * gpu_bytes:
            raise _refusal(
                f"An engine needs at least {_format_bytes(needed)} on each GPU, {capacity}, and it may take "
                f"{inputs.gpu_memory_utilization:.0%} of that. {_engine_advice(inputs, gpu_bytes, dtype_bytes)}"
            )


def require_fit_on_this_machine(
    inputs: MemoryInputs, memory_bytes: int, free_download_bytes: int | None, hosted_bytes: float = 0
) -> None:
    """Refuses a local run that exceeds the machine's memory, or whose model cannot be downloaded for lack of disk.

    `free_download_bytes` is None if the model needs no download. `hosted_bytes` is the memory of any hosted models.
    """
    needed = _min_host_bytes(inputs) + hosted_bytes
    if needed > memory_bytes:
        raise _refusal(
            f"The job needs at least {_format_bytes(needed)} of memory, and this machine has "
            f"{_format_bytes(memory_bytes)}. {_local_advice(inputs, int(memory_bytes - hosted_bytes))}"
        )
    model_bytes = BF16_BYTES * inputs.model_shape.parameters
    if free_download_bytes is not None and free_download_bytes < model_bytes:
        raise _refusal(
            f"The model's files take {_format_bytes(model_bytes)}, and the hub's cache has room for "
            f"{_format_bytes(free_download_bytes)}. Free some space, or set HF_HOME to a larger disk."
        )


def _require_fit_in_limits(inputs: MemoryInputs, group: WorkerGroup, estimate: ResourceEstimate) -> None:
    """Refuses the job if the worker group's pods have a memory limit or a disk limit that is too low."""
    limits = group.settings.resources.limits
    field = f"spec.{group.role}.resources.limits"
    needed = inputs.pod_memory(group, lower_bound=True).host
    if "memory" in limits and needed > parse_quantity(limits["memory"]):
        raise _refusal(
            f"A {group.role} pod needs at least {_format_bytes(needed)} of memory, and {field}.memory is "
            f"{limits['memory']}. Set it to {math.ceil(estimate.memory_mib / 1024)}Gi."
        )
    disk_bytes = estimate.disk_mib * MIB
    if "ephemeral-storage" in limits and disk_bytes > parse_quantity(limits["ephemeral-storage"]):
        raise _refusal(
            f"The model's files take {_format_bytes(disk_bytes)}, and {field}.ephemeral-storage is "
            f"{limits['ephemeral-storage']}. Raise it, or set spec.modelCache, or set HF_HOME to a volume."
        )


def _min_host_bytes(inputs: MemoryInputs) -> float:
    """Returns a lower bound on the host memory of the trainer, the engines and the rollout workers together."""
    groups = common_groups(inputs.spec)
    return sum(inputs.pod_memory(group, lower_bound=True).host * group.settings.replicas for group in groups)


def _trainer_advice(inputs: MemoryInputs, gpu_bytes: int, dtype_bytes: int) -> str:
    about_teacher = " To give the teacher GPUs of its own, set spec.teacher.inference." if inputs.teacher_shape else ""
    for changed, changes in _gpu_saving_suggestions(inputs):
        if changed.rank_memory(dtype_bytes).device + GPU_OVERHEAD <= gpu_bytes:
            return f"It would fit with {changes}.{about_teacher}"
    return f"Give the engines GPUs of their own, or lower maxLength.{about_teacher}"


def _engine_advice(inputs: MemoryInputs, gpu_bytes: int, dtype_bytes: int) -> str:
    """Suggests a gpuMemoryUtilization of 0.85 and, if that is not enough, a larger tensorParallel (a power of two)."""
    total_bytes = inputs.engine_memory(dtype_bytes).device * inputs.tensor_parallel
    usable_per_gpu = max(0.85 * gpu_bytes - GPU_OVERHEAD, gpu_bytes / 2)
    tensor_parallel = 2 ** math.ceil(math.log2(total_bytes / usable_per_gpu))
    changes = "spec.inference.gpuMemoryUtilization: 0.85"
    if tensor_parallel > inputs.tensor_parallel:
        changes = f"spec.inference.tensorParallel: {tensor_parallel}, and {changes}"
    return f"It would fit with {changes}."


def _local_advice(inputs: MemoryInputs, memory_bytes: int) -> str:
    for changed, changes in _host_saving_suggestions(inputs):
        if 2 * _min_host_bytes(changed) <= memory_bytes:  # The bound assumes bf16, and fp32 takes up to twice as much.
            return f"It would fit with {changes}."
    return "Choose a smaller model, or use rljob submit."


def _gpu_saving_suggestions(inputs: MemoryInputs) -> Iterator[Suggestion]:
    """Yields cumulative changes that save ever more of the trainer's GPU memory. None alters what is learned."""
    micro_batch_tokens = min(inputs.backend_settings.micro_batch_tokens, 8192)
    experts = _suggested_expert_parallel(inputs)
    candidates = [
        ("gradient_checkpointing", True, "spec.trainer.gradientCheckpointing: true"),
        ("micro_batch_tokens", micro_batch_tokens, "spec.trainer.microBatchTokens: 8192"),
    ]
    if inputs.ranks > 1:
        candidates.append(("zero", 3, "spec.trainer.deepspeed.zero: 3"))
    if experts:
        candidates.append(("expert_parallel", experts, f"spec.trainer.expertParallel: {experts}"))
    for size in _suggested_sequence_parallel(inputs, micro_batch_tokens):
        candidates.append(("sequence_parallel", size, f"spec.trainer.sequenceParallel: {size}"))
    candidates.append(("offload", True, "spec.trainer.deepspeed.offload: true"))
    # With a single rank, ZeRO-3 helps only together with offloading.
    candidates.append(("zero", 3, "spec.trainer.deepspeed.zero: 3"))

    changes: dict[str, str] = {}
    for field, value, text in candidates:
        changed = inputs.with_backend_settings(**{field: value})
        if changed != inputs:
            inputs = changed
            changes[field] = text
            yield inputs, " and ".join(changes.values())
    for doublings in range(1, 8):
        larger = replace(inputs, ranks=inputs.ranks * 2**doublings)
        more_gpus = f"{larger.ranks} GPUs for the trainer"
        yield larger, " and ".join([*changes.values(), more_gpus])
        for size in _suggested_sequence_parallel(larger, micro_batch_tokens):
            split = changes | {"sequence_parallel": f"spec.trainer.sequenceParallel: {size}"}
            yield larger.with_backend_settings(sequence_parallel=size), " and ".join([*split.values(), more_gpus])


def _suggested_sequence_parallel(inputs: MemoryInputs, micro_batch_tokens: int) -> Iterator[int]:
    """Yields ever larger groups that could share a row, until a rank's slice of it is no longer than a micro-batch."""
    previous = inputs.backend_settings.sequence_parallel
    for size in sequence_checks.group_sizes(inputs.model_shape, inputs.ranks):
        if size > previous and inputs.max_length / previous > micro_batch_tokens:
            previous = size
            yield size


def _suggested_expert_parallel(inputs: MemoryInputs) -> int | None:
    """Returns the largest group that could share the experts, within a pod if possible. None if it is no larger."""
    current = inputs.backend_settings.expert_parallel or 1
    sizes = [size for size in expert_checks.group_sizes(inputs.model_shape, inputs.ranks) if size > current]
    within_pod = [size for size in sizes if inputs.spec.trainer.gpus % size == 0]
    return max(within_pod or sizes, default=None)


def _host_saving_suggestions(inputs: MemoryInputs) -> Iterator[Suggestion]:
    """Yields cumulative changes that save host memory in a local run."""
    checkpointed = inputs.with_backend_settings(gradient_checkpointing=True)
    text = "spec.trainer.gradientCheckpointing: true"
    yield checkpointed, text
    adapter_parameters = TYPICAL_ADAPTER_FRACTION * inputs.model_shape.parameters
    yield replace(checkpointed, adapter_parameters=adapter_parameters), f"{text} and spec.model.lora: {{rank: 16}}"


def _refusal(message: str) -> Refusal:
    return Refusal(Reason.DOES_NOT_FIT, message)


def _format_bytes(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / MIB:.1f} MiB"
