"""Reads the size and the use of vLLM's KV cache."""

import bisect
import math
import time
from typing import Any

from rljob.inference.kv_cache import CacheCapacity, CacheMeter, KvCache, LayerGroup

# vLLM's kinds of layers that keep all of a sequence's tokens.
FULL_KINDS = ("full_attention", "mla_attention", "sink_full_attention")
# With prefix caching, a recurrent layer holds its current state and the last one that it has cached.
STATE_BLOCKS = 2


class VllmCacheMeter(CacheMeter):
    """Fills in a `CacheUsage` from vLLM's statistics."""

    def __init__(self) -> None:
        super().__init__()
        self._clearing_times: list[float] = []

    def stat_logger(self) -> type:
        """Returns a class for vLLM's `stat_loggers`, which reports each pass to this meter."""
        from vllm.v1.metrics.loggers import StatLoggerBase

        meter = self

        class PassLogger(StatLoggerBase):  # type: ignore[misc]
            def __init__(self, vllm_config: Any, engine_index: int = 0) -> None:
                pass

            def record(self, scheduler_stats: Any, iteration_stats: Any, *_: Any, **__: Any) -> None:
                if not scheduler_stats:
                    return
                meter.queued_requests = scheduler_stats.num_waiting_reqs
                if iteration_stats and iteration_stats.num_generation_tokens:
                    meter.record_pass(scheduler_stats.kv_cache_usage)

            def log_engine_initialized(self) -> None:
                pass

        return PassLogger

    def record_clearing(self) -> None:
        """Notes that the paused engine has cleared its cache, which vLLM counts as preempting every running request."""
        self._clearing_times.append(time.monotonic())

    def record_request(self, output: Any) -> None:
        """Records a finished request, given as vLLM's `RequestOutput`."""
        self.usage.prompt_tokens += len(output.prompt_token_ids)
        self.usage.cached_tokens += output.num_cached_tokens or 0
        # vLLM's core runs on this machine, so it has the same monotonic clock.
        stats = output.metrics
        first, last = (bisect.bisect(self._clearing_times, at) for at in (stats.scheduled_ts, stats.last_token_ts))
        self.usage.preemptions += max(stats.num_preemptions - (last - first), 0)


async def describe(llm: Any, meter: CacheMeter) -> KvCache | None:
    """Returns the cache that an `AsyncLLM` has allocated, or None if its model needs none."""
    groups = await llm.engine_core.call_utility_async("get_kv_cache_group_metadata")
    config = llm.vllm_config.cache_config
    if not groups:
        return None
    max_length = llm.vllm_config.model_config.max_model_len
    longest_request_blocks = round(config.num_gpu_blocks / config.kv_cache_max_concurrency)
    capacity = capacity_of(groups, config.num_gpu_blocks, max_length, longest_request_blocks)
    return KvCache(capacity, meter, config.enable_prefix_caching)


def capacity_of(
    groups: list[dict[str, Any]], blocks: int, max_length: int, longest_request_blocks: int
) -> CacheCapacity:
    """Returns the capacity of a cache with vLLM's `groups`, where `max_length` tokens take `longest_request_blocks`."""
    known = []
    other_block_sizes = []
    for group in groups:
        block_size = group["block_size"]
        if group["kind"] in FULL_KINDS:
            known.append(LayerGroup(block_size))
        elif group["kind"] == "mamba":
            known.append(LayerGroup(1, STATE_BLOCKS if block_size < max_length else 1))
        elif window := group["sliding_window"]:
            # A window need not start at the start of a block.
            known.append(LayerGroup(block_size, math.ceil(window / block_size) + 1))
        else:
            other_block_sizes.append(block_size)
    # Other kinds of layers, such as chunked attention, share what vLLM's own count for the longest request leaves.
    remainder = longest_request_blocks - float(CacheCapacity(blocks, tuple(known)).blocks_for(max_length))
    others = [LayerGroup(size, max(remainder / len(other_block_sizes), 1)) for size in other_block_sizes]
    # vLLM keeps one block as a placeholder.
    return CacheCapacity(blocks - 1, (*known, *others))
