"""Decides from measured memory whether a colocated trainer and engine can both stay on their GPU.

Sizes are in bytes.
"""

from dataclasses import dataclass

from rljob_api.base import Json

# The rehearsal has the largest pass, but a real step's rows can have other shapes, and fragment the memory differently.
TRAINER_MARGIN = 1.25
# For what neither side has allocated yet: buffers for sending and saving, and kernels that load at their first call.
SPARE_BYTES = 3 * 2**30
# With one of these in spec.inference.engineArgs, vLLM ignores its share of the GPU, so its peak is unknown.
UNBOUNDED_ARGUMENTS = {"kv_cache_memory_bytes", "num_gpu_blocks_override"}


@dataclass(frozen=True)
class GpuMemory:
    """The memory of a trainer rank's GPU at one moment."""

    total: int
    used: int
    """By all processes."""
    reserved: int
    """By torch in this process."""
    peak_reserved: int


def measure() -> GpuMemory:
    """Measures the GPU of this process."""
    import torch

    free, total = torch.cuda.mem_get_info()
    return GpuMemory(total, total - free, torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved())


def bytes_for_both(engine_awake: GpuMemory, rehearsed: GpuMemory, engine_share: float, engine_args: Json) -> float:
    """Returns the memory that is certainly enough for both sides to stay on the GPU, or infinity if it is unknown.

    Args:
        engine_awake: Measured after the engine has started, and before the trainer has.
        rehearsed: Measured after the trainer's rehearsal, while the engine sleeps.
        engine_share: The fraction of the GPU that the engine may use. An idle engine has yet to allocate part of it.
        engine_args: spec.inference.engineArgs.
    """
    if UNBOUNDED_ARGUMENTS & engine_args.keys():
        return float("inf")
    engine = max(engine_awake.used, engine_share * engine_awake.total)
    # CUDA's contexts, NCCL's buffers, and any other program.
    outside_torch = rehearsed.used - rehearsed.reserved
    return engine + TRAINER_MARGIN * rehearsed.peak_reserved + outside_torch + SPARE_BYTES
