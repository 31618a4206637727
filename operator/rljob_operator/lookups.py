"""Lists that many jobs need at the same moment, each kept for a few seconds."""

import time

from rljob_api import kept
from rljob_api.base import Json
from rljob_api.kept import KeptRun
from rljob_api.launch import JOB_UID_LABEL
from rljob_operator.kube import Kube
from rljob_operator.resources.limits import NamespaceLimits

FRESH_SECONDS = 3


class Lookups:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._lists: dict[tuple[str, str, str], tuple[float, list[Json]]] = {}

    async def storage_classes(self) -> list[Json]:
        return await self._list("StorageClass")

    async def limits(self, namespace: str) -> NamespaceLimits:
        return NamespaceLimits.of(
            await self._list("LimitRange", namespace), await self._list("ResourceQuota", namespace)
        )

    async def policies(self, namespace: str) -> list[Json]:
        """The NetworkPolicies that no job has made."""
        return await self._list("NetworkPolicy", namespace, f"!{JOB_UID_LABEL}")

    async def runs(self, namespace: str) -> list[KeptRun]:
        """The stored runs, newest first."""
        holders = [holder for kind in kept.HOLDER_KINDS for holder in await self._list(kind, namespace, kept.RUN_LABEL)]
        return [run for run, _ in kept.newest_first(holders)]

    async def _list(self, kind: str, namespace: str = "", selector: str = "") -> list[Json]:
        started, key = time.monotonic(), (kind, namespace, selector)
        self._lists = {key: entry for key, entry in self._lists.items() if started - entry[0] < FRESH_SECONDS}
        if entry := self._lists.get(key):
            return entry[1]
        found = await self._kube.list(kind, namespace, selector)
        self._lists[key] = (started, found)
        return found
