"""Reads what exists, has `decide` say what should follow, and applies that with at most one status write."""

from dataclasses import dataclass, field, replace

from rljob_api import sync
from rljob_api.base import Json
from rljob_api.errors import Failure, Refusal, validate
from rljob_api.launch import JOB_UID_LABEL, ROLE_LABEL, Launch
from rljob_api.spec import RLJobSpec
from rljob_api.status import RLJobStatus, now
from rljob_operator import children, hints, metrics
from rljob_operator.announcer import Announcer
from rljob_operator.installation import Installation
from rljob_operator.kube import ApiError, Kube
from rljob_operator.launches import Launches
from rljob_operator.reconcile.decide import RECHECK_SECONDS, decide
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.observed import OWN_ROLES, Cause, Cluster, Observed, Pod
from rljob_operator.resources import sandboxes
from rljob_operator.resources.names import QUEUE_LABEL, JobRef, queue_labels
from rljob_operator.resources.template import Blueprint
from rljob_operator.sandboxes.fleet import Fleet
from rljob_operator.watch import links
from rljob_operator.watch.queue import WorkQueue
from rljob_operator.watch.store import Key, Store


@dataclass
class Memory:
    """What is kept of a job between looks. All of it can be found again after a restart."""

    launch: Launch | None = None
    spec: RLJobSpec | None = None
    generation: int = 0
    """Of the job, when its spec was read."""
    link: links.Link | None = None
    obstacle: Cause | None = None
    rejection: Cause | None = None
    asked: hints.Hints = field(default_factory=hints.Hints)

    def note_refusal(self, error: ApiError) -> None:
        if children.is_final(error):
            self.rejection = children.cause_of(error)
        else:
            self.obstacle = children.cause_of(error)


class Controller:
    def __init__(
        self, kube: Kube, store: Store, queue: WorkQueue, fleet: Fleet, installation: Installation, key: str
    ) -> None:
        self._kube, self._store, self._queue, self._fleet, self._key = kube, store, queue, fleet, key
        self.announcer = Announcer(kube)
        self._launches = Launches(kube, installation.defaults)
        self._children = children.Children(kube, installation, key)
        self._memories: dict[Key, Memory] = {}

    async def reconcile(self, key: Key) -> None:
        job = self._store.jobs.get(key)
        if job is None or "deletionTimestamp" in job["metadata"]:
            self._forget(key)
            await self._fleet.forget(key)
            return
        ref, memory = JobRef.of(job), self._memories.setdefault(key, Memory())
        status = RLJobStatus.model_validate(job.get("status", {}))
        generation = job["metadata"]["generation"]
        if memory.spec is None or memory.generation != generation:
            memory.spec, memory.rejection, memory.generation = None, None, generation
            await self._load_launch(job, memory)

        if await memory.asked.refresh(self._kube, ref.namespace, self._observe(key, ref, memory)):
            self._queue.add_after(key, hints.PAUSE_SECONDS)

        def decided() -> Decision:
            seen, queue = self._observe(key, ref, memory), queue_labels(job).get(QUEUE_LABEL)
            seen = replace(seen, edited=generation != status.observed_generation, queue=queue)
            return decide(memory.spec, status, seen, now())

        if (decision := decided()).rests_on_absence:
            await self._read_children(key, ref)
            decision = decided()
        if status.finished and memory.spec is None and memory.rejection is None:
            # The API server failed. Marking this generation as seen would lose an edit.
            self._queue.add_after(key, RECHECK_SECONDS)
            return
        if (written := await self._write_status(key, job, status, decision.status)) is None:
            if "status" not in job:  # It only seemed new, and may have a launch.
                memory.spec = None
            return
        await self._apply(key, ref, memory, decision)
        if decision.create:
            await self._create(key, job, memory, decision)
        await self._serve_sandboxes(key, ref, memory, decision.status)
        if decision.delete_job:
            # With the version, an edit that has just extended the job or its time keeps it.
            await self._kube.delete("RLJob", ref.namespace, ref.name, ref.uid, written["metadata"]["resourceVersion"])
        elif decision.wake_in is not None:
            self._queue.add_after(key, decision.wake_in, urgent=decision.wake_in != RECHECK_SECONDS)

    def _observe(self, key: Key, ref: JobRef, memory: Memory) -> Observed:
        known, claim = self._store.children(key), memory.launch.claim if memory.launch else None
        # Anyone can copy a label, so only what the job owns counts as its own.
        return Observed(
            pods=tuple(
                each
                for each in known
                if isinstance(each, Pod) and (each.role not in OWN_ROLES or each.owner == ref.uid)
            ),
            clusters=tuple(each for each in known if isinstance(each, Cluster) and each.owner == ref.uid),
            contact=memory.link.contact if memory.link else None,
            obstacle=memory.obstacle,
            rejection=memory.rejection,
            claim=claim,
            owns_claim=claim == ref.name_of("storage"),
            bucket=memory.launch.uri if memory.launch and memory.launch.durable and not claim else None,
            hints=memory.asked.found,
        )

    async def _read_children(self, key: Key, ref: JobRef) -> None:
        selector = f"{JOB_UID_LABEL}={ref.uid},{ROLE_LABEL}!={sandboxes.ROLE}"
        live_pods = [Pod.of(each) for each in await self._kube.list("Pod", ref.namespace, selector)]
        clusters = [Cluster.of(each) for each in await self._kube.list("RayCluster", ref.namespace, selector)]
        self._store.replace_children(key, [*live_pods, *clusters])

    async def _load_launch(self, job: Json, memory: Memory) -> None:
        try:
            found = await self._launches.of(job)
            memory.launch, memory.spec, memory.obstacle = found, validate(RLJobSpec, found.spec, "spec"), None
        except Refusal as refusal:
            memory.rejection = Cause(refusal.reason, refusal.message)
        except Failure as wait:
            memory.obstacle = Cause(wait.reason, wait.message)
        except ApiError as error:
            memory.note_refusal(error)

    async def _write_status(self, key: Key, job: Json, old: RLJobStatus, new: RLJobStatus) -> Json | None:
        """The job as it then is, or None if it had changed."""
        new = new.but(observed_generation=job["metadata"]["generation"])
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

    async def _apply(self, key: Key, ref: JobRef, memory: Memory, decision: Decision) -> None:
        self._link(key, ref, memory, decision.sync_with)
        if decision.ask_to_stop and memory.link:
            memory.link.ask_to_stop()
        for pod in decision.stop:
            await self._kube.stop_pod(ref.namespace, pod.name, pod.uid)
        for child in decision.delete:
            await self._kube.delete(
                "Pod" if isinstance(child, Pod) else "RayCluster", ref.namespace, child.name, child.uid
            )

    async def _create(self, key: Key, job: Json, memory: Memory, decision: Decision) -> None:
        status, before = decision.status, (memory.obstacle, memory.rejection)
        assert memory.spec and memory.launch and status.attempt
        plan = Blueprint(
            ref := JobRef.of(job),
            memory.spec,
            memory.launch,
            status.attempt.number,
            status.resolved,
            origin_copied=status.restarts > 0,  # Only an attempt counts as one, and that follows a passed preflight.
            queue_labels=queue_labels(job),
            cluster=_cluster_of(status, self._observe(key, ref, memory)),
        )
        if decision.create == "driver" and not plan.cluster:
            return  # It has gone meanwhile.
        try:
            memory.obstacle = await self._children.make(plan, decision)
        except ApiError as error:
            memory.note_refusal(error)
        if (memory.obstacle, memory.rejection) != before:
            self._queue.add_after(key, 1)

    async def _serve_sandboxes(self, key: Key, ref: JobRef, memory: Memory, status: RLJobStatus) -> None:
        uid = status.attempt.pod_uid if status.attempt and not status.finished else None
        seen = self._observe(key, ref, memory)
        owner, cluster = next((each for each in seen.pods if each.uid == uid), None), _cluster_of(status, seen)
        placement = cluster.placements.get(sandboxes.ROLE, {}) if cluster else {}
        await self._fleet.serve(ref, memory.spec, uid, owner, placement)

    def _link(self, key: Key, ref: JobRef, memory: Memory, driver: Pod | None) -> None:
        if memory.link and memory.link.pod_uid != (driver and driver.uid):
            memory.link.close()
            memory.link = None
        if driver and driver.address and not memory.link:
            sync_key = sync.derive_key(self._key, "sync", ref.uid, driver.attempt)
            url = links.url_of(driver.address, driver.sync_port)
            memory.link = links.Link(driver.uid, url, sync_key, lambda: self._queue.add(key))

    def _forget(self, key: Key) -> None:
        if (memory := self._memories.pop(key, None)) and memory.link:
            memory.link.close()


def _cluster_of(status: RLJobStatus, seen: Observed) -> Cluster | None:
    return next((each for each in seen.clusters if status.attempt and each.uid == status.attempt.cluster_uid), None)
