"""Reads what exists, has `decide` say what should follow, and applies that with at most one status write."""

import contextlib
from dataclasses import replace

from rljob_api import sync
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.launch import JOB_UID_LABEL, ROLE_LABEL
from rljob_api.reasons import Reason
from rljob_api.status import RLJobStatus, now
from rljob_operator import hints, metrics
from rljob_operator.children import Children
from rljob_operator.event_recorder import EventRecorder
from rljob_operator.installation import Installation
from rljob_operator.job_cache import JobCache
from rljob_operator.kube import ApiError, Kube
from rljob_operator.launches import Edition, Launches
from rljob_operator.lookups import Lookups
from rljob_operator.reconcile import contents, folders
from rljob_operator.reconcile.decide import RECHECK_SECONDS, decide
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.observed import OWN_ROLES, Observed, ObservedCluster, ObservedPod
from rljob_operator.resources import grace, launch, sandboxes
from rljob_operator.resources.names import JobRef, queue_labels
from rljob_operator.resources.template import BuildContext
from rljob_operator.retention import Retention
from rljob_operator.sandboxes.manager import SandboxManager
from rljob_operator.watch import links
from rljob_operator.watch.queue import WorkQueue
from rljob_operator.watch.store import Key, Store

VOLUME_SECONDS = 2


class Controller:
    def __init__(
        self, kube: Kube, store: Store, queue: WorkQueue, fleet: SandboxManager, installation: Installation, key: str
    ) -> None:
        self._kube, self._store, self._queue, self._fleet, self._key = kube, store, queue, fleet, key
        self._installation = installation
        self.announcer = EventRecorder(kube)
        self._lookups = Lookups(kube)
        self._launches = Launches(kube, self._lookups, installation.defaults)
        self._caches: dict[Key, JobCache] = {}

    async def reconcile(self, key: Key) -> None:
        job = self._store.jobs.get(key)
        if job is None or "deletionTimestamp" in job["metadata"]:
            await self._forget(key)
            return
        ref, cache = JobRef.of(job), self._cache_of(key, job)
        status = RLJobStatus.model_validate(job.get("status", {}))
        await cache.load(self._launches, job, status)
        await self._rehearse_edit(job, cache, status)

        def observed() -> Observed:
            return cache.observe(job, status, self._store.children(key))

        def decided() -> Decision:
            return decide(cache.current.spec if cache.current else None, status, observed(), now())

        if await cache.asked.refresh(self._kube, ref.namespace, observed()):
            self._queue.add_after(key, hints.PAUSE_SECONDS)
        if (decision := decided()).rests_on_absence:
            await self._read_children(key, ref)
            decision = decided()
        if status.finished and cache.current is None and cache.of_current.rejection is None:
            # The API server failed. Marking this generation as seen would lose an edit.
            self._queue.add_after(key, RECHECK_SECONDS)
            return
        if (written := await self._write_status(key, job, status, decision.status)) is None:
            if "status" not in job:  # It only seemed new, and may have a launch and children.
                del self._caches[key]
            return
        seen = cache.observe(job, decision.status, self._store.children(key))
        cache.status, cache.pods = decision.status, seen.pods
        await self._apply(key, ref, cache, decision)
        is_kept = await self._create(key, job, cache, decision, seen)
        await self._serve_sandboxes(ref, cache, decision.status, seen)
        if decision.delete_job and is_kept:
            # With the version, an edit that has just extended the job or its time keeps it.
            await self._kube.delete("RLJob", ref.namespace, ref.name, ref.uid, written["metadata"]["resourceVersion"])
        elif decision.wake_in is not None:
            self._queue.add_after(key, decision.wake_in, urgent=decision.wake_in != RECHECK_SECONDS)

    def _cache_of(self, key: Key, job: Json) -> JobCache:
        if key not in self._caches:
            children = Children(self._kube, self._lookups, self._installation, self._key, is_new="status" not in job)
            self._caches[key] = JobCache(children, Retention(self._kube))
        return self._caches[key]

    async def _read_children(self, key: Key, ref: JobRef) -> None:
        selector = f"{JOB_UID_LABEL}={ref.uid},{ROLE_LABEL}!={sandboxes.ROLE}"
        live_pods = [ObservedPod.of(each) for each in await self._kube.list("Pod", ref.namespace, selector)]
        clusters = [ObservedCluster.of(each) for each in await self._kube.list("RayCluster", ref.namespace, selector)]
        self._store.replace_children(key, [*live_pods, *clusters])

    async def _rehearse_edit(self, job: Json, cache: JobCache, status: RLJobStatus) -> None:
        if not (cache.accepted and cache.current) or cache.is_rehearsed or cache.of_current.rejection:
            return
        resolved = status.edit.fallback.resolved if status.edit and status.edit.fallback else status.resolved
        plan = await self._with_limits(_blueprint(job, cache.current, status.but(resolved=resolved)))
        try:
            await cache.children.rehearse(plan)
            cache.is_rehearsed, cache.of_current.obstacle = True, None
        except ApiError as error:
            cache.of_current.note(error, plan.limits)

    async def _write_status(self, key: Key, job: Json, old: RLJobStatus, new: RLJobStatus) -> Json | None:
        """The job as it then is, or None if it had changed."""
        lease = None if new.finished else f"{self._installation.namespace}/{self._installation.name}"
        new = new.but(observed_generation=job["metadata"]["generation"], lease=lease)
        if new == old:
            return job
        if written := await self._kube.write_status(job, new.to_json()):
            metrics.STATUS_WRITES.inc()
            if key in self._store.jobs:
                self._store.note_job(written)
            self.announcer.tell(JobRef.of(job), old, new)
            return written
        live = await self._kube.get("RLJob", key[0], job["metadata"]["name"])
        if live and live["metadata"]["uid"] == key[1]:
            self._store.note_job(live)
        else:
            self._store.forget(key)
        self._queue.add(key)
        return None

    async def _apply(self, key: Key, ref: JobRef, cache: JobCache, decision: Decision) -> None:
        self._link(key, ref, cache, decision.sync_with)
        if cache.link:
            cache.link.ask(stop=decision.ask_to_stop, evicted=decision.evict, save_for=decision.save_for)
        for pod in decision.stop:
            await self._kube.stop_pod(ref.namespace, pod.name, pod.uid)
        for pod in decision.hurry:
            await self._kube.delete("Pod", ref.namespace, pod.name, pod.uid, grace=grace.SHORT_GRACE_SECONDS)
        for child in decision.delete:
            await self._kube.delete(
                "Pod" if isinstance(child, ObservedPod) else "RayCluster", ref.namespace, child.name, child.uid
            )

    async def _create(self, key: Key, job: Json, cache: JobCache, decision: Decision, seen: Observed) -> bool:
        """Records the run, and makes what the decision asks for. Returns whether the run would outlive the job."""
        status = decision.status
        edition, refusals = cache.running(status)
        if edition is None:
            return not contents.may_hold_a_run(status, seen.pods)
        plan, before = _blueprint(job, edition, status, seen), replace(refusals)
        own = [pod for pod in seen.pods if pod.role in OWN_ROLES and not pod.deleted]
        lacks_claim = any(pod.trouble and "persistentvolumeclaim" in pod.trouble.message for pod in own)
        creates = decision.create and (decision.create != "driver" or plan.cluster)  # That may have gone meanwhile.
        is_kept = False
        try:
            if creates or lacks_claim:
                plan = await self._with_limits(plan)
                rival = folders.rival(job, self._store.jobs.values()) if decision.create == "preflight" else None
                refusals.obstacle = rival or await cache.retention.provide(plan, job, status, own)
            starts_driver = decision.create == "driver" and not refusals.obstacle
            await cache.retention.record(plan, job, status, seen.pods, starts_driver)
            is_kept = True
            if creates and not refusals.obstacle:
                refusals.obstacle = await cache.children.make(plan, decision)
        except (ApiError, Refusal) as error:
            refusals.note(error, plan.limits)
        if decision.sync_with:
            with contextlib.suppress(ApiError):  # The next look tries again.
                await cache.children.extend_policies(plan, decision.sync_with)
        if not is_kept:
            self._queue.add_after(key, RECHECK_SECONDS, urgent=False)
        if decision.try_edit:
            await self._start_trial(key, job, cache, status, seen)
        if refusals != before or (refusals.obstacle and refusals.obstacle.reason == Reason.WAITING_FOR_VOLUME):
            self._queue.add_after(key, 1 if refusals != before else VOLUME_SECONDS)
        return is_kept

    async def _start_trial(self, key: Key, job: Json, cache: JobCache, status: RLJobStatus, seen: Observed) -> None:
        if not (cache.current and cache.is_rehearsed and status.edit):
            return
        plan, before = await self._with_limits(_blueprint(job, cache.current, status)), replace(cache.of_current)
        driver = next((pod for pod in seen.pods if pod.role == "driver" and pod.running_since), None)
        try:
            cache.of_current.obstacle = await cache.children.make_trial(plan, status.edit.generation, driver)
        except ApiError as error:
            cache.of_current.note(error, plan.limits)
        if cache.of_current != before:
            self._queue.add_after(key, 1)

    async def _with_limits(self, plan: BuildContext) -> BuildContext:
        return replace(plan, limits=await self._lookups.limits(plan.job.namespace))

    async def _serve_sandboxes(self, ref: JobRef, cache: JobCache, status: RLJobStatus, seen: Observed) -> None:
        uid = status.attempt.pod_uid if status.attempt and not status.finished else None
        owner, cluster = next((each for each in seen.pods if each.uid == uid), None), _cluster_of(status, seen)
        placement = cluster.placements.get(sandboxes.ROLE, {}) if cluster else {}
        edition, _ = cache.running(status)
        await self._fleet.serve(ref, edition.spec if edition else None, uid, owner, placement)

    def _link(self, key: Key, ref: JobRef, cache: JobCache, driver: ObservedPod | None) -> None:
        if cache.link and cache.link.pod_uid != (driver and driver.uid):
            cache.link.close()
            cache.link = None
        if driver and driver.address and not cache.link:
            sync_key = sync.derive_key(self._key, "sync", ref.uid, driver.attempt)
            url = links.url_of(driver.address, driver.sync_port)
            cache.link = links.Link(driver.uid, url, sync_key, lambda: self._queue.add(key))

    async def _forget(self, key: Key) -> None:
        await self._fleet.forget(key)
        if (cache := self._caches.pop(key, None)) is None:
            return
        contact = cache.link.contact if cache.link else None
        if cache.link:
            cache.link.close()
        edition, _ = cache.running(cache.status)
        if edition and contents.is_empty(edition.spec, cache.status, cache.pods, contact, now()):
            await cache.retention.discard()


def _blueprint(job: Json, edition: Edition, status: RLJobStatus, seen: Observed | None = None) -> BuildContext:
    ref, attempt = JobRef.of(job), status.attempt
    cluster = _cluster_of(status, seen) if seen else None
    may_grow = launch.owns_claim(ref, edition.launch) and "size" not in launch.claim_settings(edition.launch, job)
    is_unused = seen is not None and not (status.restarts or contents.may_hold_a_run(status, seen.pods))
    return BuildContext(
        ref,
        edition.spec,
        edition.launch,
        attempt.number if attempt else 1,
        status.resolved,
        # Only an attempt counts as a restart, and that follows a passed preflight.
        origin_copied=status.restarts > 0 or status.resolved is not None,
        queue_labels=queue_labels(job),
        cluster=cluster,
        queues_driver=bool(seen and cluster and "driver" in seen.uncounted.get(cluster.uid, ())),
        claim_may_grow=may_grow and is_unused and status.claim_size is None,
        saves_early=bool(attempt and attempt.saves_early),
    )


def _cluster_of(status: RLJobStatus, seen: Observed) -> ObservedCluster | None:
    return next((each for each in seen.clusters if status.attempt and each.uid == status.attempt.cluster_uid), None)
