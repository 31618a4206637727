"""Estimates the memory and disk of a job's frozen models, and refuses a hosted one that certainly does not fit."""

import math
from collections.abc import Iterable, Mapping

from rljob.inference import vllm_arguments
from rljob.inference.classifier_engine import CPU_BATCH_TOKENS, GPU_BATCH_TOKENS
from rljob.jobs.language import fit_checks, memory
from rljob.jobs.language.memory import BF16_BYTES, FP32_BYTES, GIB, MIB
from rljob.models.classifier import MIN_BF16_PARAMETERS
from rljob.models.frozen import FrozenPlan
from rljob_api.errors import Refusal
from rljob_api.quantities import parse_quantity
from rljob_api.reasons import Reason
from rljob_api.spec import LanguageSpec
from rljob_api.spec.frozen import HostingSpec
from rljob_api.status import ResourceEstimate

DEFAULT_GPU_MEMORY_UTILIZATION = 0.85


def device_bytes(plan: FrozenPlan, dtype_bytes: int) -> float:
    """Returns what one copy of a hosted model needs on each of its devices, without overheads."""
    hosting = _hosting(plan)
    shape = plan.shape
    if not plan.is_classifier:
        kv_cache = shape.cache.elements(plan.max_length, hosting.tensor_parallel)
        encoding = shape.tower.encoding_elements if shape.tower else 0
        return dtype_bytes * (shape.parameters / hosting.tensor_parallel + kv_cache + encoding)
    if not (hosting.gpus and shape.parameters >= MIN_BF16_PARAMETERS):
        dtype_bytes = FP32_BYTES
    # Without a backward pass, only one layer's activations exist at a time.
    tokens = max(plan.max_length, GPU_BATCH_TOKENS if hosting.gpus else CPU_BATCH_TOKENS)
    activations = tokens * (4 * shape.width + shape.attention_width + 3 * shape.inner_width)
    return dtype_bytes * (shape.parameters + activations)


def with_frozen_models(
    estimates: Mapping[str, ResourceEstimate], plans: Iterable[FrozenPlan], has_cache_volume: bool
) -> dict[str, ResourceEstimate]:
    """Returns the estimates with a pod of each hosted model. Any other frozen model adds to the trainer's disk."""
    combined = dict(estimates)
    for plan in plans:
        downloads = plan.files.revision is not None and not has_cache_volume
        copies = (1.5 if plan.shape.dequantised else 1) if downloads else 0
        # Small classifiers are mostly published in fp32.
        factor = 2 if plan.is_classifier and plan.shape.copied else 1
        disk_mib = math.ceil(copies * factor * memory.DISK_BYTES_PER_PARAMETER * plan.shape.parameters / MIB)
        if plan.source.hosting:
            combined[plan.source.key] = _estimate_pod(plan).updated(disk_mib=disk_mib)
        elif trainer := combined.get("trainer"):
            combined["trainer"] = trainer.updated(disk_mib=trainer.disk_mib + disk_mib)
    return combined


def min_host_bytes(plans: Iterable[FrozenPlan]) -> float:
    """Returns a lower bound on the host memory of all hosted models together."""
    hosted = ((plan, plan.source.hosting) for plan in plans)
    return sum(
        hosting.copies * device_bytes(plan, BF16_BYTES) for plan, hosting in hosted if hosting and not hosting.gpus
    )


def require_fit_in_pods(spec: LanguageSpec, plans: Iterable[FrozenPlan], needs: Mapping[str, ResourceEstimate]) -> None:
    """Refuses a hosted model that exceeds its pods' limits or any GPU they may get, or has invalid engineArgs."""
    for plan in plans:
        hosting = plan.source.hosting
        if hosting is None:
            continue
        field = plan.source.hosting_field
        vllm_arguments.check(hosting.engine_args or {}, field)
        estimate = needs[plan.source.key]
        least_host_bytes = 0 if hosting.gpus else device_bytes(plan, BF16_BYTES)
        for resource, needed, advised_mib in (
            ("memory", least_host_bytes, estimate.memory_mib),
            ("ephemeral-storage", estimate.disk_mib * MIB, estimate.disk_mib),
        ):
            limit = hosting.resources.limits.get(resource)
            if limit is not None and needed > parse_quantity(limit):
                raise Refusal(
                    Reason.DOES_NOT_FIT,
                    f"{plan.source.settings.name} needs at least {needed / GIB:.2f} GiB, and "
                    f"{field}.resources.limits.{resource} is {limit}. Set it to {math.ceil(advised_mib / 1024)}Gi.",
                )
        if hosting.gpus:
            require_fit_on_gpu(plan, fit_checks.selected_gpu_bytes(spec, hosting.pod) or fit_checks.MAX_GPU_BYTES)


def require_fit_on_gpu(plan: FrozenPlan, gpu_bytes: int, bf16: bool = True) -> None:
    """Refuses a hosted model that cannot fit on GPUs with `gpu_bytes`."""
    needed = device_bytes(plan, BF16_BYTES if bf16 else FP32_BYTES)
    usable = gpu_bytes * (gpu_memory_utilization(plan) if plan.engine == "vllm" else 1)
    if needed > usable:
        fix = "Choose a smaller model" if plan.is_classifier else f"Raise {plan.source.hosting_field}.tensorParallel"
        raise Refusal(
            Reason.DOES_NOT_FIT,
            f"{plan.source.settings.name} needs at least {needed / GIB:.1f} GiB on each GPU, and can have at most "
            f"{usable / GIB:.1f} GiB. {fix}, or use larger GPUs.",
        )


def gpu_memory_utilization(plan: FrozenPlan) -> float:
    return _hosting(plan).gpu_memory_utilization or DEFAULT_GPU_MEMORY_UTILIZATION


def _estimate_pod(plan: FrozenPlan) -> ResourceEstimate:
    hosting = _hosting(plan)
    if not hosting.gpus:
        overhead = memory.CPU_OVERHEAD["inference" if plan.engine == "vllm" else "rollout"]
        return ResourceEstimate(memory_mib=math.ceil((device_bytes(plan, FP32_BYTES) + overhead) / MIB))
    # transformers loads each copy on the host first. Weights that it need not convert stay memory-mapped.
    is_converted = plan.shape.dequantised or (plan.engine == "transformers" and plan.shape.copied)
    loading = hosting.copies_per_pod * BF16_BYTES * plan.shape.parameters if is_converted else 0
    return ResourceEstimate(
        gpu_mib=math.ceil((device_bytes(plan, BF16_BYTES) + memory.GPU_OVERHEAD) / MIB),
        memory_mib=math.ceil((hosting.gpus * memory.HOST_OVERHEAD_PER_GPU + loading) / MIB),
    )


def _hosting(plan: FrozenPlan) -> HostingSpec:
    assert plan.source.hosting
    return plan.source.hosting
