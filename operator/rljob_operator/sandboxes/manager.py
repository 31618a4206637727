"""Tracks the sandbox pods of all jobs, and enforces the chart's limits on their number and rate of creation."""

import asyncio
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from rljob_api import sync
from rljob_api.base import Json
from rljob_api.launch import JOB_UID_LABEL
from rljob_api.spec import RLJobSpec
from rljob_operator.kube import KubeApi
from rljob_operator.names import JobRef
from rljob_operator.reconcile.observed import ObservedPod
from rljob_operator.resources.sandbox_limits import SandboxLimits
from rljob_operator.resources.sandboxes import SANDBOX_ROLE, SandboxPodContext
from rljob_operator.sandboxes.observed import DELETED_STATE, ObservedSandbox
from rljob_operator.sandboxes.reconciler import SandboxReconciler
from rljob_operator.sandboxes.sharing import CreationRateLimiter, fair_share
from rljob_operator.watch.store import ObjectKey

DELETE_BATCH_SIZE = 32


class SandboxManager:
    """Caches all sandbox pods, and runs a `SandboxReconciler` for each preflight or driver that uses sandboxes."""

    def __init__(
        self, kube: KubeApi, limits: SandboxLimits, operator_key: str, nameservers: Sequence[str] = ()
    ) -> None:
        self._kube = kube
        self._limits = limits
        self._operator_key = operator_key
        self._nameservers = nameservers
        self._rate_limiter = CreationRateLimiter(limits.per_second)
        self._pods: dict[ObjectKey, dict[str, ObservedSandbox]] = {}
        """Each job's sandbox pods, by pod name."""
        self._reconcilers: dict[ObjectKey, SandboxReconciler] = {}

    def update_pod(self, body: Json, gone: bool) -> ObjectKey | None:
        """Handles a watch event for a sandbox pod.

        Returns the key of the job to reconcile, if the pod belongs to no attempt that is known to be running.
        """
        key = (body["metadata"]["namespace"], body["metadata"]["labels"][JOB_UID_LABEL])
        return self._store_pod(key, ObservedSandbox.of(body, gone=gone), gone=gone)

    def uids(self) -> set[str]:
        """Returns the UIDs of all cached sandbox pods."""
        return {pod.uid for pods in self._pods.values() for pod in pods.values()}

    def mark_deleted(self, uids: Collection[str]) -> Iterator[ObjectKey]:
        """Treats these pods as deleted, and yields the keys of their jobs."""
        for key, pods in list(self._pods.items()):
            for pod in [pod for pod in pods.values() if pod.uid in uids]:
                self._store_pod(key, replace(pod, deleted=True, state=DELETED_STATE), gone=True)
                yield key

    def _store_pod(self, key: ObjectKey, pod: ObservedSandbox, *, gone: bool) -> ObjectKey | None:
        """Updates the cache and the job's reconciler. Returns `key` if the pod exists and has no reconciler."""
        pods = self._pods.setdefault(key, {})
        reconciler = self._reconcilers.get(key)
        if gone:
            pods.pop(pod.name, None)
        else:
            pods[pod.name] = pod
        if reconciler:
            reconciler.on_pod_changed(pod)
        elif not pods:
            del self._pods[key]
        is_managed = reconciler and reconciler.context.owner.uid == pod.owner
        return None if pod.deleted or is_managed else key

    async def reconcile_job(
        self, job: JobRef, spec: RLJobSpec | None, owner_uid: str | None, owner: ObservedPod | None, placement: Json
    ) -> None:
        """Runs a reconciler for the job's current preflight or driver pod, and deletes the sandboxes of any other.

        `owner_uid` is the UID of that pod, and `owner` is the pod itself if it has been observed.
        """
        key = (job.namespace, job.uid)
        if key in self._reconcilers and self._reconcilers[key].context.owner.uid != owner_uid:
            await self.forget(key)
        if key not in self._reconcilers and spec and spec.has_sandboxes and owner and owner.address:
            sync_key = sync.derive_key(self._operator_key, "sandboxes", job.uid, owner.attempt)
            context = SandboxPodContext(job, spec, owner, self._limits, placement, self._nameservers)
            pods = self._pods.setdefault(key, {})
            self._reconcilers[key] = SandboxReconciler(context, sync_key, pods, self._kube, self)
        stale = [
            pod
            for pod in self._pods.get(key, {}).values()
            if pod.owner not in (None, owner_uid) and pod.name.startswith(job.name_of(SANDBOX_ROLE)) and not pod.deleted
        ]
        for start in range(0, len(stale), DELETE_BATCH_SIZE):
            batch = stale[start : start + DELETE_BATCH_SIZE]
            await asyncio.gather(*(self._kube.delete("Pod", job.namespace, pod.name, pod.uid) for pod in batch))
            for pod in batch:
                self._pods.get(key, {}).pop(pod.name, None)

    async def forget(self, key: ObjectKey) -> None:
        """Stops the job's reconciler, without deleting any pod."""
        if reconciler := self._reconcilers.pop(key, None):
            await reconciler.close()
        if not self._pods.get(key):
            self._pods.pop(key, None)

    async def close(self) -> None:
        for key in list(self._reconcilers):
            await self.forget(key)

    def share_for(self, reconciler: SandboxReconciler) -> int:
        """Returns how many sandboxes the reconciler's job may have, given the demand of the other jobs."""
        other_demands = (other.demand for other in self._reconcilers.values() if other is not reconciler)
        return fair_share(self._limits.total, other_demands)

    async def wait_for_capacity(self) -> None:
        """Waits until the rate limit and the total allow another pod. This holds even if a driver exceeds its share."""
        await self._rate_limiter.wait()
        while sum(map(len, self._pods.values())) >= self._limits.total:
            await asyncio.sleep(0.25)
            for pods in self._pods.values():  # The watch may never report that a terminating pod is gone.
                for name in [name for name, pod in pods.items() if pod.deleted]:
                    del pods[name]
            await self._rate_limiter.wait()
