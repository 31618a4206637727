"""A short-lived cache of the API server's lists that many jobs need at the same time."""

import time

from rljob_api import stored_runs
from rljob_api.base import Json
from rljob_api.launch import JOB_UID_LABEL
from rljob_api.stored_runs import StoredRun
from rljob_operator.kube import KubeApi
from rljob_operator.resources.limits import NamespaceLimits

CACHE_TTL_SECONDS = 3


class ListCache:
    """Lists objects that the operator does not watch, and caches each list for a few seconds."""

    def __init__(self, kube: KubeApi) -> None:
        self._kube = kube
        self._lists: dict[tuple[str, str, str], tuple[float, list[Json]]] = {}
        """The time of the request and its result, by kind, namespace and label selector."""

    async def storage_classes(self) -> list[Json]:
        return await self._list("StorageClass")

    async def namespace_limits(self, namespace: str) -> NamespaceLimits:
        limit_ranges = await self._list("LimitRange", namespace)
        quotas = await self._list("ResourceQuota", namespace)
        return NamespaceLimits.of(limit_ranges, quotas)

    async def foreign_policies(self, namespace: str) -> list[Json]:
        """Returns the namespace's NetworkPolicies that belong to no job."""
        return await self._list("NetworkPolicy", namespace, f"!{JOB_UID_LABEL}")

    async def stored_runs(self, namespace: str) -> list[StoredRun]:
        """Returns the namespace's stored runs, newest first."""
        holders = [
            holder
            for kind in stored_runs.HOLDER_KINDS
            for holder in await self._list(kind, namespace, stored_runs.RUN_LABEL)
        ]
        return [run for run, _ in stored_runs.newest_first(holders)]

    async def _list(self, kind: str, namespace: str = "", selector: str = "") -> list[Json]:
        started = time.monotonic()
        self._lists = {key: entry for key, entry in self._lists.items() if started - entry[0] < CACHE_TTL_SECONDS}
        key = (kind, namespace, selector)
        if entry := self._lists.get(key):
            return entry[1]
        objects = await self._kube.list(kind, namespace, selector)
        self._lists[key] = (started, objects)
        return objects
