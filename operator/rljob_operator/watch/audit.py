"""Holds the watches against a list, once a minute.

A watch that starts anew never tells of what was deleted meanwhile, and one that has died tells of nothing at all.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Protocol

from rljob_api.base import Json
from rljob_operator.kube import API_TROUBLE, Kube
from rljob_operator.watch.store import Key

log = logging.getLogger(__name__)
GRACE_SECONDS = 30
Watch = tuple[str, str]
"""A kind, and a namespace or none."""


class Cache(Protocol):
    def uids(self) -> set[str]: ...

    def lose(self, uids: Collection[str]) -> Iterable[Key]:
        """Takes those objects for deleted, and gives what needs another look."""


class Audit:
    def __init__(
        self,
        kube: Kube,
        selectors: Mapping[str, str],
        namespaces: Sequence[str],
        caches: Sequence[Cache],
        look_again: Callable[[Key], None],
    ) -> None:
        """`selectors` are the watches' own, by kind."""
        self._kube, self._selectors, self._namespaces = kube, selectors, namespaces
        self._caches, self._look_again = caches, look_again
        self._heard = Counter[Watch]()
        """The newest version that each watch has brought."""
        self._stuck_at: dict[Watch, int] = {}

    def heard(self, kind: str, body: Json) -> None:
        watch = (kind, body["metadata"]["namespace"] if self._namespaces else "")
        self._heard[watch] = max(self._heard[watch], int(body["metadata"]["resourceVersion"]))

    def dead(self) -> list[Watch]:
        return [watch for watch, version in self._stuck_at.items() if self._heard[watch] == version]

    async def run(self) -> None:
        while True:
            await asyncio.sleep(GRACE_SECONDS)
            try:
                await self.check(GRACE_SECONDS)
            except API_TROUBLE as error:
                log.warning("The watches could not be checked: %s", error)

    async def check(self, grace: float) -> None:
        """Within `grace` a sound watch catches up, and it knows how an object ended, which a list does not."""
        absent, newest = {uid for cache in self._caches for uid in cache.uids()}, Counter[Watch]()
        for kind, selector in self._selectors.items():
            for namespace in self._namespaces or [""]:
                async for uid, version in self._kube.versions(kind, namespace, selector):
                    absent.discard(uid)
                    newest[kind, namespace] = max(newest[kind, namespace], version)
        behind = {watch: self._heard[watch] for watch, version in newest.items() if self._heard[watch] < version}
        await asyncio.sleep(grace)
        self._stuck_at = behind
        for kind, namespace in self.dead():
            log.error("The watch on each %s in %s has stopped.", kind, namespace or "the cluster")
        for cache in self._caches:
            for key in list(cache.lose(absent)):
                self._look_again(key)
