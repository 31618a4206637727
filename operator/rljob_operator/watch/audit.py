"""Compares the watch caches with a list from the API server, once a minute.

A watch that restarts never reports what was deleted in the meantime, and a watch that has died reports nothing at all.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Protocol

from rljob_api.base import Json
from rljob_operator.kube import API_ERRORS, KubeApi
from rljob_operator.watch.store import ObjectKey

log = logging.getLogger(__name__)
GRACE_SECONDS = 30
WatchId = tuple[str, str]
"""The kind that a watch covers, and its namespace. The namespace is empty for a cluster-wide watch."""


class AuditedCache(Protocol):
    """A cache that is fed by watches, and that the auditor can correct."""

    def uids(self) -> set[str]:
        """Returns the UIDs of the objects that the cache believes to exist."""

    def mark_deleted(self, uids: Collection[str]) -> Iterable[ObjectKey]:
        """Treats these objects as deleted, and yields the keys that must be reconciled again."""


class WatchAuditor:
    """Finds the deletions that the watches have missed, and the watches that have died."""

    def __init__(
        self,
        kube: KubeApi,
        selectors: Mapping[str, str],
        namespaces: Sequence[str],
        caches: Sequence[AuditedCache],
        requeue: Callable[[ObjectKey], None],
    ) -> None:
        """`selectors` holds the label selector of each watch, by kind."""
        self._kube = kube
        self._selectors = selectors
        self._namespaces = namespaces
        self._caches = caches
        self._requeue = requeue
        self._delivered = Counter[WatchId]()
        """The highest resourceVersion that each watch has delivered."""
        self._lagging_at: dict[WatchId, int] = {}
        """For each watch that lagged behind the last list, the resourceVersion that it had reached by then."""

    def record_delivery(self, kind: str, body: Json) -> None:
        """Records that a watch has delivered this object."""
        watch = (kind, body["metadata"]["namespace"] if self._namespaces else "")
        self._delivered[watch] = max(self._delivered[watch], int(body["metadata"]["resourceVersion"]))

    def dead_watches(self) -> list[WatchId]:
        """Returns the watches that lagged behind the last list, and have delivered nothing newer since."""
        return [watch for watch, version in self._lagging_at.items() if self._delivered[watch] == version]

    async def run(self) -> None:
        """Audits the watches until it is cancelled."""
        while True:
            await asyncio.sleep(GRACE_SECONDS)
            try:
                await self.check(GRACE_SECONDS)
            except API_ERRORS as error:
                log.warning("The watches could not be checked: %s", error)

    async def check(self, grace_seconds: float) -> None:
        """Lists all watched objects, waits, and then marks the cached objects that were not listed as deleted.

        The wait lets a healthy watch catch up. Its event says how an object ended, which a list cannot.
        """
        absent = {uid for cache in self._caches for uid in cache.uids()}
        listed = Counter[WatchId]()
        for kind, selector in self._selectors.items():
            for namespace in self._namespaces or [""]:
                async for uid, version in self._kube.versions(kind, namespace, selector):
                    absent.discard(uid)
                    listed[kind, namespace] = max(listed[kind, namespace], version)
        lagging = {watch: self._delivered[watch] for watch in listed if self._delivered[watch] < listed[watch]}
        await asyncio.sleep(grace_seconds)
        self._lagging_at = lagging
        for kind, namespace in self.dead_watches():
            log.error("The watch on each %s in %s has stopped.", kind, namespace or "the cluster")
        for cache in self._caches:
            for key in list(cache.mark_deleted(absent)):
                self._requeue(key)
