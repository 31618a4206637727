"""The RLJob controller. It observes a job, calls `decide`, and applies the decision with at most one status write."""

import contextlib
from dataclasses import replace

from rljob_api import sync
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.launch import JOB_UID_LABEL, ROLE_LABEL
from rljob_api.reasons import Reason
from rljob_api.status import RLJobStatus, now
from rljob_operator import diagnostics, metrics
from rljob_operator.children import ChildCreator
from rljob_operator.event_recorder import EventRecorder
from rljob_operator.installation import Installation
from rljob_operator.job_cache import JobCache
from rljob_operator.kube import ApiError, KubeApi
from rljob_operator.launches import LaunchLoader, ParsedLaunch
from rljob_operator.list_cache import ListCache
from rljob_operator.names import JobRef, queue_labels
from rljob_operator.reconcile import contents, folders
from rljob_operator.reconcile.decide import RECHECK_SECONDS, decide
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.observed import JOB_OWNED_ROLES, ObservedCluster, ObservedPod, ObservedState
from rljob_operator.resources import grace, launch, sandboxes
from rljob_operator.resources.template import BuildContext
from rljob_operator.retention import RunRetention
from rljob_operator.sandboxes.manager import SandboxManager
from rljob_operator.watch import driver_sync
from rljob_operator.watch.queue import WorkQueue
from rljob_operator.watch.store import ObjectKey, WatchCache

VOLUME_POLL_SECONDS = 2


class JobController:
    """Reconciles RLJobs. It performs all the I/O, and leaves the logic to the pure function `decide`."""

    def __init__(
        self,
        kube: KubeApi,
        store: WatchCache,
        queue: WorkQueue,
        sandbox_manager: SandboxManager,
        installation: Installation,
        operator_key: str,
    ) -> None:
        self._kube = kube
        self._store = store
        self._queue = queue
        self._sandbox_manager = sandbox_manager
        self._installation = installation
        self._operator_key = operator_key
        self.event_recorder = EventRecorder(kube)
        self._lookups = ListCache(kube)
        self._launch_loader = LaunchLoader(kube, self._lookups, installation.defaults)
        self._caches: dict[ObjectKey, JobCache] = {}

    async def reconcile(self, key: ObjectKey) -> None:
        """Brings one job's status and children up to date."""
        job = self._store.jobs.get(key)
        if job is None or "deletionTimestamp" in job["metadata"]:
            await self._handle_deletion(key)
            return
        ref = JobRef.of(job)
        cache = self._cache_of(key, job)
        status = RLJobStatus.model_validate(job.get("status", {}))
        await cache.load(self._launch_loader, job, status)
        await self._dry_run_edit(job, cache, status)

        def observe() -> ObservedState:
            return cache.observe(job, status, self._store.children(key))

        def observe_and_decide() -> Decision:
            return decide(cache.current.spec if cache.current else None, status, observe(), now())

        if await cache.diagnostics.refresh(self._kube, ref.namespace, observe()):
            self._queue.add_after(key, diagnostics.REFRESH_SECONDS)
        decision = observe_and_decide()
        if decision.needs_live_read:
            await self._relist_children(key, ref)
            decision = observe_and_decide()
        if status.finished and cache.current is None and cache.current_blockers.rejection is None:
            # The spec could not be loaded from the API server. Marking this generation as observed would lose an edit.
            self._queue.add_after(key, RECHECK_SECONDS)
            return
        written = await self._write_status(key, job, status, decision.status)
        if written is None:
            if "status" not in job:  # The job only seemed new, and may have a stored launch and children.
                del self._caches[key]
            return
        observed = cache.observe(job, decision.status, self._store.children(key))
        cache.status = decision.status
        cache.pods = observed.pods
        self._update_driver_connection(key, ref, cache, decision)
        await self._remove_children(ref, decision)
        run_is_safe = await self._create_children(key, job, cache, decision, observed)
        await self._reconcile_sandboxes(ref, cache, decision.status, observed)
        if decision.delete_job and run_is_safe:
            # The resourceVersion precondition spares a job whose steps or TTL an edit has just raised.
            await self._kube.delete("RLJob", ref.namespace, ref.name, ref.uid, written["metadata"]["resourceVersion"])
        elif decision.wake_in is not None:
            self._queue.add_after(key, decision.wake_in, urgent=decision.wake_in != RECHECK_SECONDS)

    def _cache_of(self, key: ObjectKey, job: Json) -> JobCache:
        if key not in self._caches:
            is_new = "status" not in job
            creator = ChildCreator(self._kube, self._lookups, self._installation, self._operator_key, is_new=is_new)
            self._caches[key] = JobCache(creator, RunRetention(self._kube))
        return self._caches[key]

    async def _relist_children(self, key: ObjectKey, ref: JobRef) -> None:
        """Replaces the job's cached pods and RayClusters with a live list from the API server."""
        selector = f"{JOB_UID_LABEL}={ref.uid},{ROLE_LABEL}!={sandboxes.SANDBOX_ROLE}"
        pods = [ObservedPod.of(body) for body in await self._kube.list("Pod", ref.namespace, selector)]
        clusters = [ObservedCluster.of(body) for body in await self._kube.list("RayCluster", ref.namespace, selector)]
        self._store.replace_children(key, [*pods, *clusters])

    async def _dry_run_edit(self, job: Json, cache: JobCache, status: RLJobStatus) -> None:
        """Has the API server validate the pods of an edited spec, unless they have passed or been rejected already."""
        if not (cache.accepted and cache.current) or cache.dry_run_passed or cache.current_blockers.rejection:
            return
        resolved = status.edit.fallback.resolved if status.edit and status.edit.fallback else status.resolved
        context = await self._with_limits(_build_context(job, cache.current, status.updated(resolved=resolved)))
        try:
            await cache.creator.dry_run_pods(context)
            cache.dry_run_passed = True
            cache.current_blockers.obstacle = None
        except ApiError as error:
            cache.current_blockers.record_error(error, context.limits)

    async def _write_status(self, key: ObjectKey, job: Json, old: RLJobStatus, new: RLJobStatus) -> Json | None:
        """Writes the status if it has changed, and returns the job. On a conflict, requeues it and returns None."""
        lease = None if new.finished else f"{self._installation.namespace}/{self._installation.name}"
        new = new.updated(observed_generation=job["metadata"]["generation"], lease=lease)
        if new == old:
            return job
        if written := await self._kube.write_status(job, new.to_json()):
            metrics.STATUS_WRITES.inc()
            if key in self._store.jobs:
                self._store.update_job(written)
            self.event_recorder.record_change(JobRef.of(job), old, new)
            return written
        namespace, uid = key
        live = await self._kube.get("RLJob", namespace, job["metadata"]["name"])
        if live and live["metadata"]["uid"] == uid:
            self._store.update_job(live)
        else:
            self._store.forget(key)
        self._queue.add(key)
        return None

    def _update_driver_connection(self, key: ObjectKey, ref: JobRef, cache: JobCache, decision: Decision) -> None:
        """Connects to the driver that the decision names, and to no other, and passes on requests to save or stop."""
        driver = decision.sync_with
        if cache.connection and (driver is None or cache.connection.pod_uid != driver.uid):
            cache.connection.close()
            cache.connection = None
        if driver and driver.address and not cache.connection:
            sync_key = sync.derive_key(self._operator_key, "sync", ref.uid, driver.attempt)
            url = driver_sync.sync_url(driver.address, driver.sync_port)
            cache.connection = driver_sync.DriverConnection(driver.uid, url, sync_key, lambda: self._queue.add(key))
        if cache.connection:
            cache.connection.request(stop=decision.ask_to_stop, evicted=decision.evict, save_for=decision.save_for)

    async def _remove_children(self, ref: JobRef, decision: Decision) -> None:
        """Stops and deletes the pods and RayClusters that the decision lists."""
        for pod in decision.stop:
            await self._kube.stop_pod(ref.namespace, pod.name, pod.uid)
        for pod in decision.delete_quickly:
            await self._kube.delete("Pod", ref.namespace, pod.name, pod.uid, grace=grace.SHORT_GRACE_SECONDS)
        for child in decision.delete:
            kind = "Pod" if isinstance(child, ObservedPod) else "RayCluster"
            await self._kube.delete(kind, ref.namespace, child.name, child.uid)

    async def _create_children(
        self, key: ObjectKey, job: Json, cache: JobCache, decision: Decision, observed: ObservedState
    ) -> bool:
        """Provisions the claim, records the run, and creates the children that the decision asks for.

        Returns whether the job can be deleted without losing a run that should outlive it.
        """
        status = decision.status
        active, blockers = cache.active_launch(status)
        if active is None:
            return not contents.may_hold_a_run(status, observed.pods)
        context = _build_context(job, active, status, observed)
        old_blockers = replace(blockers)
        owned_pods = [pod for pod in observed.pods if pod.role in JOB_OWNED_ROLES and not pod.deleted]
        lacks_claim = any(
            pod.start_problem and "persistentvolumeclaim" in pod.start_problem.message for pod in owned_pods
        )
        # A driver needs its RayCluster, which may have disappeared since the decision.
        creates = decision.create and (decision.create != "driver" or context.cluster)
        run_is_safe = False
        try:
            if creates or lacks_claim:
                context = await self._with_limits(context)
                conflict = (
                    folders.find_conflict(job, self._store.jobs.values()) if decision.create == "preflight" else None
                )
                blockers.obstacle = conflict or await cache.retention.provision_claim(context, job, status, owned_pods)
            starts_driver = decision.create == "driver" and not blockers.obstacle
            await cache.retention.record(context, job, status, observed.pods, starts_driver=starts_driver)
            run_is_safe = True
            if creates and not blockers.obstacle:
                blockers.obstacle = await cache.creator.create_child(context, decision)
        except (ApiError, Refusal) as error:
            blockers.record_error(error, context.limits)
        if decision.sync_with:
            with contextlib.suppress(ApiError):  # The next reconcile tries again.
                await cache.creator.add_driver_as_policy_owner(context, decision.sync_with)
        if not run_is_safe:
            self._queue.add_after(key, RECHECK_SECONDS, urgent=False)
        if decision.check_edit:
            await self._start_edit_check(key, job, cache, status, observed)
        if blockers != old_blockers:
            self._queue.add_after(key, 1)
        elif blockers.obstacle and blockers.obstacle.reason == Reason.WAITING_FOR_VOLUME:
            self._queue.add_after(key, VOLUME_POLL_SECONDS)
        return run_is_safe

    async def _start_edit_check(
        self, key: ObjectKey, job: Json, cache: JobCache, status: RLJobStatus, observed: ObservedState
    ) -> None:
        """Creates the preflight pod that checks an edit, once the edit has passed its dry run."""
        if not (cache.current and cache.dry_run_passed and status.edit):
            return
        context = await self._with_limits(_build_context(job, cache.current, status))
        blockers = cache.current_blockers
        old_blockers = replace(blockers)
        driver = next((pod for pod in observed.pods if pod.role == "driver" and pod.running_since), None)
        try:
            blockers.obstacle = await cache.creator.create_edit_check(context, status.edit.generation, driver)
        except ApiError as error:
            blockers.record_error(error, context.limits)
        if blockers != old_blockers:
            self._queue.add_after(key, 1)

    async def _with_limits(self, context: BuildContext) -> BuildContext:
        """Returns the context with the LimitRanges and quotas of the job's namespace."""
        return replace(context, limits=await self._lookups.namespace_limits(context.job.namespace))

    async def _reconcile_sandboxes(
        self, ref: JobRef, cache: JobCache, status: RLJobStatus, observed: ObservedState
    ) -> None:
        """Tells the sandbox manager which preflight or driver pod, if any, may have sandboxes now."""
        owner_uid = status.attempt.pod_uid if status.attempt and not status.finished else None
        owner = next((pod for pod in observed.pods if pod.uid == owner_uid), None)
        cluster = _current_cluster(status, observed)
        placement = cluster.placements.get(sandboxes.SANDBOX_ROLE, {}) if cluster else {}
        active, _ = cache.active_launch(status)
        await self._sandbox_manager.reconcile_job(ref, active.spec if active else None, owner_uid, owner, placement)

    async def _handle_deletion(self, key: ObjectKey) -> None:
        """Drops all state about a deleted job, and deletes its claim or run record if the run is known to be empty."""
        await self._sandbox_manager.forget(key)
        if (cache := self._caches.pop(key, None)) is None:
            return
        contact = cache.connection.contact if cache.connection else None
        if cache.connection:
            cache.connection.close()
        active, _ = cache.active_launch(cache.status)
        if active and contents.is_empty(active.spec, cache.status, cache.pods, contact, now()):
            await cache.retention.discard()


def _build_context(
    job: Json, parsed: ParsedLaunch, status: RLJobStatus, observed: ObservedState | None = None
) -> BuildContext:
    """Collects the inputs from which the current attempt's objects are built."""
    ref = JobRef.of(job)
    attempt = status.attempt
    cluster = _current_cluster(status, observed) if observed else None
    is_auto_sized = launch.owns_claim(ref, parsed.launch) and "size" not in launch.claim_settings(parsed.launch, job)
    is_unused = observed is not None and not (status.restarts or contents.may_hold_a_run(status, observed.pods))
    return BuildContext(
        ref,
        parsed.spec,
        parsed.launch,
        attempt.number if attempt else 1,
        status.resolved,
        # Only training attempts count as restarts, so a restart implies that a preflight has passed.
        origin_copied=status.restarts > 0 or status.resolved is not None,
        queue_labels=queue_labels(job),
        cluster=cluster,
        queues_driver=bool(observed and cluster and "driver" in observed.uncounted.get(cluster.uid, ())),
        claim_may_grow=is_auto_sized and is_unused and status.claim_size is None,
        saves_early=bool(attempt and attempt.saves_early),
        bad_nodes=tuple(node.name for node in status.bad_nodes),
    )


def _current_cluster(status: RLJobStatus, observed: ObservedState) -> ObservedCluster | None:
    if status.attempt is None:
        return None
    return next((cluster for cluster in observed.clusters if cluster.uid == status.attempt.cluster_uid), None)
