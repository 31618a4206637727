"""Fits a container's resources to the chart's defaults, and to its namespace's LimitRanges and quotas."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from rljob_api.base import Json
from rljob_api.quantities import amount

GIB = 2**30
# Where a limit must be set, it is so many times the request, and at least this. Under a quota it costs quota.
ROOMY_FACTOR, ROOMY_LEAST = 4, {"cpu": 4, "memory": 4 * GIB}
TIGHT_FACTOR, TIGHT_LEAST = 2, {"cpu": 1, "memory": 2 * GIB}


@dataclass(frozen=True)
class NamespaceLimits:
    names: tuple[str, ...] = ()
    """Of its LimitRanges."""
    ranges: tuple[Json, ...] = ()
    """Their entries for containers and pods."""
    under_quota: frozenset[str] = field(default_factory=frozenset)
    """The resources whose limits a quota counts."""

    @classmethod
    def of(cls, limit_ranges: Sequence[Json], quotas: Sequence[Json]) -> Self:
        entries = (entry for limit_range in limit_ranges for entry in limit_range["spec"].get("limits") or ())
        counted = {name for quota in quotas for name in quota["spec"].get("hard", {})}
        return cls(
            tuple(limit_range["metadata"]["name"] for limit_range in limit_ranges),
            tuple(entry for entry in entries if entry["type"] in ("Container", "Pod")),
            frozenset(name for name in TIGHT_LEAST if f"limits.{name}" in counted),
        )

    def fit(self, resources: Json) -> Json:
        """A limit that the namespace demands is set above the request. Its default, often far below, would apply."""
        requests, limits = dict(resources["requests"]), dict(resources["limits"])
        for name in ("cpu", "memory", "ephemeral-storage"):
            if name in limits or name not in requests:
                continue
            if (least := max(self._values("min", name), default=0)) > amount(requests[name]):
                requests[name] = _quantity(name, least)
            if name in self.under_quota or self._values("default", name) or self._values("max", name):
                limits[name] = _quantity(name, self._limit_for(name, amount(requests[name])))
        return {"requests": requests, "limits": limits}

    def _limit_for(self, name: str, request: float) -> float:
        factor, least = (TIGHT_FACTOR, TIGHT_LEAST) if name in self.under_quota else (ROOMY_FACTOR, ROOMY_LEAST)
        wanted = max(factor * request, least.get(name, 0), *self._values("default", name))
        by_ratio = [ratio * request for ratio in self._values("maxLimitRequestRatio", name)]
        return max(min([wanted, *self._values("max", name), *by_ratio]), request)

    def _values(self, bound: str, name: str) -> list[float]:
        return [amount(entry[bound][name]) for entry in self.ranges if name in entry.get(bound, {})]


def with_defaults(resources: Json, given: set[str], defaults: Mapping[str, Json]) -> Json:
    """Adds the chart's resources for the role, except those `given` in the job. They lower no estimate."""
    requests, limits = dict(resources["requests"]), dict(resources["limits"])
    for name, value in defaults.get("requests", {}).items():
        if name not in given:
            requests[name] = max(value, requests.get(name, 0), key=amount) if name != "cpu" else value
    for name, value in defaults.get("limits", {}).items():
        if name not in given:
            limits[name] = max(value, requests.get(name, 0), key=amount)
    return {"requests": requests, "limits": limits}


def _quantity(name: str, value: float) -> str:
    return f"{round(1000 * value)}m" if name == "cpu" else str(math.floor(value))
