"""Asks what a child itself does not say, such as why it waits. Nothing of this is watched, as few jobs ever need it."""

import contextlib
import time
from dataclasses import dataclass, field, replace

from rljob_api.base import Json
from rljob_api.launch import CONTAINER, OUTCOME_START
from rljob_api.status import now
from rljob_operator.kube import API_TROUBLE, ApiError, Kube
from rljob_operator.reconcile.observed import Observed, ObservedCluster, ObservedPod
from rljob_operator.resources.names import KUEUE

PAUSE_SECONDS = 5
# A pod that is only slow to start has such Events too, such as of a cache that has yet to fill.
PATIENCE_SECONDS = 10


@dataclass
class Hints:
    found: dict[str, str] = field(default_factory=dict)
    asked_at: float = -PAUSE_SECONDS
    uncounted: dict[str, frozenset[str]] = field(default_factory=dict)
    """By a queued cluster's UID, its placeholder groups that Kueue counts as nothing."""
    counted_generation: int = 0
    outcomes: dict[str, str] = field(default_factory=dict)
    """By a pod's UID, the outcome from its log, if its termination message was cut."""

    def with_whole_outcome(self, pod: ObservedPod) -> ObservedPod:
        if pod.exit and (message := self.outcomes.get(pod.uid)):
            return replace(pod, exit=replace(pod.exit, message=message))
        return pod

    async def refresh(self, kube: Kube, namespace: str, seen: Observed) -> bool:
        """Whether something waits for a reason that is not yet known."""
        await self._read_outcomes(kube, namespace, seen)
        await self._read_counts(kube, namespace, seen)
        waiting: list[ObservedPod | ObservedCluster] = [
            each for each in seen.clusters if each.suspended and not each.deleted
        ]
        creating = {
            pod.creating_since: pod for pod in seen.pods if pod.creating_since and not (pod.deleted or pod.exit)
        }
        if creating and (now() - min(creating)).total_seconds() >= PATIENCE_SECONDS:
            waiting.append(creating[min(creating)])
        if not waiting:
            self.found = {}
        elif time.monotonic() - self.asked_at >= PAUSE_SECONDS:
            self.asked_at = time.monotonic()
            with contextlib.suppress(*API_TROUBLE):  # The job waits all the same.
                self.found = {each.uid: hint for each in waiting if (hint := await _ask(kube, namespace, each))}
        return bool(waiting or creating) and not self.found

    async def _read_outcomes(self, kube: Kube, namespace: str, seen: Observed) -> None:
        self.outcomes = {pod.uid: self.outcomes[pod.uid] for pod in seen.pods if pod.uid in self.outcomes}
        for pod in seen.pods:
            if pod.outcome_is_cut and pod.uid not in self.outcomes:
                lines: list[str] = []
                with contextlib.suppress(ApiError):  # Its node may be gone. It then counts as a pod that failed.
                    lines = await kube.last_lines(namespace, pod.name, CONTAINER)
                self.outcomes[pod.uid] = next((line for line in reversed(lines) if line.startswith(OUTCOME_START)), "")

    async def _read_counts(self, kube: Kube, namespace: str, seen: Observed) -> None:
        """Some versions of Kueue clamp a group's replicas to its maxReplicas."""
        queued = [cluster for cluster in seen.clusters if cluster.queue and not cluster.deleted]
        self.uncounted = {
            cluster.uid: self.uncounted[cluster.uid] for cluster in queued if cluster.uid in self.uncounted
        }
        for cluster in queued:
            if cluster.uid not in self.uncounted or cluster.generation != self.counted_generation:
                workloads = await _workloads_of(kube, namespace, cluster)
                sets = (pod_set for workload in workloads for pod_set in workload["spec"]["podSets"])
                counted = {pod_set["name"] for pod_set in sets if pod_set.get("count")}
                if workloads or not cluster.suspended:
                    self.uncounted[cluster.uid] = frozenset(cluster.placements.keys() - counted if workloads else ())
                    self.counted_generation = cluster.generation


async def _workloads_of(kube: Kube, namespace: str, cluster: ObservedCluster) -> list[Json]:
    return await kube.list("Workload", namespace, f"{KUEUE}job-uid={cluster.uid}")


async def _ask(kube: Kube, namespace: str, child: ObservedPod | ObservedCluster) -> str | None:
    if isinstance(child, ObservedCluster):
        workloads = await _workloads_of(kube, namespace, child)
        conditions = (each for workload in workloads for each in workload.get("status", {}).get("conditions", []))
        unmet = {each["type"]: each.get("message") for each in conditions if each["status"] == "False"}
        return unmet.get("QuotaReserved") or unmet.get("Admitted")
    events = await kube.list("Event", namespace, fields=f"involvedObject.uid={child.uid}")
    last = max(events, key=lambda each: int(each["metadata"]["resourceVersion"]), default=None)
    return last.get("message") if last and last.get("type") == "Warning" else None
