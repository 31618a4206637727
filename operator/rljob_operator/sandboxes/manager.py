"""All jobs' sandboxes: which pods there are, whose they are, and how many more there may be."""

import asyncio
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from rljob_api import sync
from rljob_api.base import Json
from rljob_api.launch import JOB_UID_LABEL
from rljob_api.spec import RLJobSpec
from rljob_operator.kube import Kube
from rljob_operator.reconcile.observed import ObservedPod
from rljob_operator.resources.names import JobRef
from rljob_operator.resources.sandboxes import ROLE, SandboxPodContext
from rljob_operator.sandboxes.limits import Limits
from rljob_operator.sandboxes.observed import DELETED, Seen
from rljob_operator.sandboxes.reconciler import SandboxReconciler
from rljob_operator.sandboxes.sharing import Pace, share
from rljob_operator.watch.store import Key

DELETED_AT_ONCE = 32


class SandboxManager:
    def __init__(self, kube: Kube, limits: Limits, operator_key: str, nameservers: Sequence[str] = ()) -> None:
        self._nameservers = nameservers
        self._kube, self._limits, self._key, self._pace = kube, limits, operator_key, Pace(limits.per_second)
        self._pods: dict[Key, dict[str, Seen]] = {}
        self._keepers: dict[Key, SandboxReconciler] = {}

    def note(self, body: Json, gone: bool) -> Key | None:
        """The job to look at again, if the pod is of no attempt that is known to run."""
        key = (body["metadata"]["namespace"], body["metadata"]["labels"][JOB_UID_LABEL])
        return self._note(key, Seen.of(body, gone), gone)

    def uids(self) -> set[str]:
        return {each.uid for pods in self._pods.values() for each in pods.values()}

    def lose(self, uids: Collection[str]) -> Iterator[Key]:
        for key, pods in list(self._pods.items()):
            for seen in [each for each in pods.values() if each.uid in uids]:
                self._note(key, replace(seen, deleted=True, state=DELETED), gone=True)
                yield key

    def _note(self, key: Key, seen: Seen, gone: bool) -> Key | None:
        pods, keeper = self._pods.setdefault(key, {}), self._keepers.get(key)
        pods[seen.name] = seen
        if gone:
            del pods[seen.name]
        if keeper:
            keeper.note(seen)
        elif not pods:
            del self._pods[key]
        return None if seen.deleted or (keeper and keeper.yard.owner.uid == seen.owner) else key

    async def serve(
        self, job: JobRef, spec: RLJobSpec | None, owner_uid: str | None, owner: ObservedPod | None, placement: Json
    ) -> None:
        """`owner_uid` is of the job's present preflight or driver. No other keeps its sandboxes."""
        key = (job.namespace, job.uid)
        if key in self._keepers and self._keepers[key].yard.owner.uid != owner_uid:
            await self.forget(key)
        if key not in self._keepers and spec and spec.has_sandboxes and owner and owner.address:
            secret = sync.derive_key(self._key, "sandboxes", job.uid, owner.attempt)
            yard = SandboxPodContext(job, spec, owner, self._limits, placement, self._nameservers)
            self._keepers[key] = SandboxReconciler(yard, secret, self._pods.setdefault(key, {}), self._kube, self)
        stale = [
            each
            for each in self._pods.get(key, {}).values()
            if each.owner not in (None, owner_uid) and each.name.startswith(job.name_of(ROLE)) and not each.deleted
        ]
        for start in range(0, len(stale), DELETED_AT_ONCE):
            batch = stale[start : start + DELETED_AT_ONCE]
            await asyncio.gather(*(self._kube.delete("Pod", job.namespace, each.name, each.uid) for each in batch))
            for each in batch:
                self._pods.get(key, {}).pop(each.name, None)

    async def forget(self, key: Key) -> None:
        if keeper := self._keepers.pop(key, None):
            await keeper.close()
        if not self._pods.get(key):
            self._pods.pop(key, None)

    async def close(self) -> None:
        for key in list(self._keepers):
            await self.forget(key)

    def room(self, keeper: SandboxReconciler) -> int:
        return share(self._limits.total, (each.demand for each in self._keepers.values() if each is not keeper))

    async def turn(self) -> None:
        """Drivers keep to their shares, and this holds whether they do or not."""
        await self._pace.turn()
        while sum(map(len, self._pods.values())) >= self._limits.total:
            await asyncio.sleep(0.25)
            for pods in self._pods.values():  # The watch may never tell that one of these has gone.
                for name in [name for name, each in pods.items() if each.deleted]:
                    del pods[name]
            await self._pace.turn()
