"""Tells how many episodes fit in an engine's KV cache, and what would help if only a few do."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rljob.inference.vllm_arguments import CPU_CACHE_BYTES
from rljob.jobs.language import fit_checks
from rljob.jobs.language.memory import BF16_BYTES, FP32_BYTES, GIB, GPU_OVERHEAD, MemoryInputs
from rljob.jobs.language.plan import LanguagePlan
from rljob_api.base import Json

# With room for fewer episodes than this, an engine spends most of each pass reading weights for too few tokens.
FEW_EPISODES = 8
# The GPU that is assumed if the job's node selector does not give the size.
TYPICAL_GPU_BYTES = 80 * GIB
# A colocated trainer keeps a little of the GPU while the engine samples.
SUGGESTED_COLOCATED_UTILIZATION = 0.85
SUGGESTED_UTILIZATION = 0.9
MAX_SUGGESTED_TENSOR_PARALLEL = 8


@dataclass(frozen=True)
class CacheRoom:
    """The room in one engine's cache."""

    episodes: float
    """How many of the job's longest episodes fit, if they share nothing."""
    episode_tokens: int
    gpu_bytes: int | None
    """The memory of each of the engine's GPUs, or None on a CPU."""

    def __str__(self) -> str:
        count = f"{self.episodes:.1f}" if self.episodes < 10 else f"{math.floor(self.episodes):,}"
        where = f"On GPUs of {self.gpu_bytes / GIB:.0f} GiB, an" if self.gpu_bytes else "An"
        return f"{where} engine's cache has room for about {count} episodes of {self.episode_tokens:,} tokens."

    def to_json(self) -> Json:
        return {"episodes": round(self.episodes, 1), "episodeTokens": self.episode_tokens}


def longest_episode(plan: LanguagePlan) -> int:
    """Returns the most tokens that an episode can have: model.maxLength, unless every episode is a single reply."""
    max_length = plan.resolved.max_length
    lengths = []
    for name, environment in plan.environments.items():
        prompt_tokens = plan.splits[name].prompt_tokens
        if not (environment.has_single_replies and prompt_tokens):
            return max_length
        evaluation_tokens = plan.evaluation_sampling(environment.settings).max_new_tokens or 0
        lengths.append(max(prompt_tokens) + max(plan.resolved.max_new_tokens, evaluation_tokens))
    return min(max(lengths), max_length)


def estimate(plan: LanguagePlan) -> CacheRoom | None:
    """Estimates the room from the model's configuration. Only vLLM has a cache of fixed size, if the model has keys."""
    inputs = plan.memory_inputs
    if plan.resolved.engine != "vllm" or not inputs.model_shape.cache.windows:
        return None
    gpu_bytes = None
    if plan.spec.engines_have_gpus:
        workers = plan.spec.trainer if plan.spec.colocated else plan.spec.inference
        gpu_bytes = fit_checks.selected_gpu_bytes(plan.spec, workers.pod) or TYPICAL_GPU_BYTES
    tokens = longest_episode(plan)
    return CacheRoom(_episodes(inputs, tokens, gpu_bytes, inputs.gpu_memory_utilization), tokens, gpu_bytes)


def warning(plan: LanguagePlan, room: CacheRoom) -> str | None:
    """Returns a warning if fewer episodes fit than a few, and than an engine gets in a step."""
    wanted = min(FEW_EPISODES, math.ceil(plan.spec.full_algorithm.episodes / plan.spec.engines))
    if room.episodes >= wanted:
        return None
    advice = next(_suggestions(plan.memory_inputs, room, wanted), None)
    remedy = f"{advice}, or lower" if advice else "Lower"
    return f"{room} If episodes get that long, the others wait for room. {remedy} spec.model.maxLength."


def _suggestions(inputs: MemoryInputs, room: CacheRoom, wanted: int) -> Iterator[str]:
    """Yields settings that make room for `wanted` episodes, the cheapest first."""
    tokens = room.episode_tokens
    gpu_bytes = room.gpu_bytes
    if size := _fixed_cache_bytes(inputs, gpu_bytes):
        needed = math.ceil(size * wanted / room.episodes / 2**20) * 2**20
        yield f"For {wanted} episodes, set spec.inference.engineArgs.kv_cache_memory_bytes: {needed}"
        return
    suggested = SUGGESTED_COLOCATED_UTILIZATION if inputs.spec.colocated else SUGGESTED_UTILIZATION
    utilization = max(inputs.gpu_memory_utilization, suggested)
    tensor_parallel = inputs.tensor_parallel
    while tensor_parallel <= MAX_SUGGESTED_TENSOR_PARALLEL:
        changed = replace(inputs, tensor_parallel=tensor_parallel)
        for share in (inputs.gpu_memory_utilization, utilization):
            changes = []
            if tensor_parallel != inputs.tensor_parallel:
                changes.append(f"spec.inference.tensorParallel: {tensor_parallel}")
            if share != inputs.gpu_memory_utilization:
                changes.append(f"spec.inference.gpuMemoryUtilization: {share}")
            episodes = _episodes(changed, tokens, gpu_bytes, share)
            if changes and episodes >= wanted:
                yield f"For {math.floor(episodes)} episodes, set {' and '.join(changes)}"
        tensor_parallel *= 2


def _episodes(inputs: MemoryInputs, tokens: int, gpu_bytes: int | None, utilization: float) -> float:
    # Whether a CPU supports bf16 is unknown until the pod runs.
    dtype_bytes = BF16_BYTES if gpu_bytes else FP32_BYTES
    cache_bytes: float | None = _fixed_cache_bytes(inputs, gpu_bytes)
    if cache_bytes is None:
        weights = dtype_bytes * inputs.model_shape.parameters / inputs.tensor_parallel
        cache_bytes = max(utilization * (gpu_bytes or 0) - weights - GPU_OVERHEAD, 0)
    is_fp8 = str(inputs.spec.inference.engine_args.get("kv_cache_dtype")).startswith("fp8")
    element_bytes = 1 if is_fp8 else dtype_bytes
    return cache_bytes / (element_bytes * inputs.model_shape.cache.elements(tokens, inputs.tensor_parallel))


def _fixed_cache_bytes(inputs: MemoryInputs, gpu_bytes: int | None) -> int | None:
    """Returns the cache's size on each device, unless vLLM gives it whatever is left of the GPU."""
    size = inputs.spec.inference.engine_args.get("kv_cache_memory_bytes")
    if isinstance(size, int) and size > 0:
        return size
    return None if gpu_bytes else CPU_CACHE_BYTES
