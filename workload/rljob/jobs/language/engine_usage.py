"""What the engines report about a step, and the metrics that are computed from it."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from rljob.inference.kv_cache import CacheUsage
from rljob_api.base import Json


@dataclass(frozen=True)
class EngineUsage:
    """One engine's measurements over an interval."""

    idle_fraction: float
    cache: CacheUsage | None = None


def metrics(usages: Sequence[EngineUsage]) -> Json:
    """Returns the step's metrics for all engines together. A mean of nothing is left out."""
    if not usages:
        return {}
    values: Json = {"enginesIdleShare": round(statistics.fmean(usage.idle_fraction for usage in usages), 3)}
    caches = [usage.cache for usage in usages if usage.cache]
    if not caches:
        return values
    values["preemptions"] = sum(cache.preemptions for cache in caches)
    means: dict[str, list[tuple[float, int]]] = {
        "cacheUsedShare": [(cache.used_share, cache.passes) for cache in caches],
        "prefixHitShare": [(cache.cached_tokens, cache.prompt_tokens) for cache in caches],
        "roomWaitSeconds": [(cache.wait_seconds, cache.admitted) for cache in caches],
    }
    for name, pairs in means.items():
        if count := sum(count for _, count in pairs):
            values[name] = round(sum(total for total, _ in pairs) / count, 3)
    return values
