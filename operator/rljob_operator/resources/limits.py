"""Fits a container's resources to the chart's defaults, and to its namespace's LimitRanges and quotas."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from rljob_api.base import Json
from rljob_api.quantities import parse_quantity

GIB = 2**30
# A limit that the namespace requires is set to this multiple of the request, but at least to the minimum.
LIMIT_FACTOR = 4
MIN_LIMITS = {"cpu": 4, "memory": 4 * GIB}
# If a ResourceQuota counts the limit, headroom costs quota, so the limit is tighter.
QUOTA_LIMIT_FACTOR = 2
QUOTA_MIN_LIMITS = {"cpu": 1, "memory": 2 * GIB}


@dataclass(frozen=True)
class NamespaceLimits:
    """The constraints that a namespace's LimitRanges and ResourceQuotas put on containers."""

    names: tuple[str, ...] = ()
    """The names of the LimitRanges."""
    ranges: tuple[Json, ...] = ()
    """The LimitRanges' entries for containers and pods."""
    under_quota: frozenset[str] = field(default_factory=frozenset)
    """The resources whose limits a quota counts."""

    @classmethod
    def of(cls, limit_ranges: Sequence[Json], quotas: Sequence[Json]) -> Self:
        entries = (entry for limit_range in limit_ranges for entry in limit_range["spec"].get("limits") or ())
        counted = {name for quota in quotas for name in quota["spec"].get("hard", {})}
        return cls(
            tuple(limit_range["metadata"]["name"] for limit_range in limit_ranges),
            tuple(entry for entry in entries if entry["type"] in ("Container", "Pod")),
            frozenset(name for name in QUOTA_MIN_LIMITS if f"limits.{name}" in counted),
        )

    def fit(self, resources: Json) -> Json:
        """Returns `resources` with the minimum requests and the limits that the namespace requires.

        A required limit is set above the request. Otherwise the LimitRange's default, often far lower, would apply.
        """
        requests = dict(resources["requests"])
        limits = dict(resources["limits"])
        for name in ("cpu", "memory", "ephemeral-storage"):
            if name in limits or name not in requests:
                continue
            minimum = max(self._bounds("min", name), default=0)
            if minimum > parse_quantity(requests[name]):
                requests[name] = _quantity(name, minimum)
            if name in self.under_quota or self._bounds("default", name) or self._bounds("max", name):
                limits[name] = _quantity(name, self._limit_for(name, parse_quantity(requests[name])))
        return {"requests": requests, "limits": limits}

    def _limit_for(self, name: str, request: float) -> float:
        """Returns a limit with headroom that stays within the LimitRanges' bounds, but is never below the request."""
        factor = QUOTA_LIMIT_FACTOR if name in self.under_quota else LIMIT_FACTOR
        minimums = QUOTA_MIN_LIMITS if name in self.under_quota else MIN_LIMITS
        preferred = max(factor * request, minimums.get(name, 0), *self._bounds("default", name))
        ratio_caps = [ratio * request for ratio in self._bounds("maxLimitRequestRatio", name)]
        return max(min([preferred, *self._bounds("max", name), *ratio_caps]), request)

    def _bounds(self, bound: str, name: str) -> list[float]:
        """Returns the values that the LimitRanges set for a resource under `bound`, such as "min" or "default"."""
        return [parse_quantity(entry[bound][name]) for entry in self.ranges if name in entry.get(bound, {})]


def with_defaults(resources: Json, set_by_job: set[str], defaults: Mapping[str, Json]) -> Json:
    """Applies the chart's default resources for a role, except those that the job sets itself.

    A default replaces the CPU request, but never lowers any other estimated request.
    """
    requests = dict(resources["requests"])
    limits = dict(resources["limits"])
    for name, value in defaults.get("requests", {}).items():
        if name not in set_by_job:
            requests[name] = max(value, requests.get(name, 0), key=parse_quantity) if name != "cpu" else value
    for name, value in defaults.get("limits", {}).items():
        if name not in set_by_job:
            limits[name] = max(value, requests.get(name, 0), key=parse_quantity)
    return {"requests": requests, "limits": limits}


def _quantity(name: str, value: float) -> str:
    """Formats an amount of the resource `name` as a Kubernetes quantity."""
    return f"{round(1000 * value)}m" if name == "cpu" else str(math.floor(value))
