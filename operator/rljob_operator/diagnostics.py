"""Fetches details that a job's pods and RayClusters do not show themselves, such as why they wait.

The details come from Events, Kueue's Workloads and pod logs. Those are not watched, because few jobs ever need them.
"""

import contextlib
import time
from dataclasses import dataclass, field, replace

from rljob_api.base import Json
from rljob_api.launch import CONTAINER
from rljob_api.outcome import OUTCOME_PREFIX
from rljob_api.status import now
from rljob_operator.kube import API_ERRORS, ApiError, KubeApi
from rljob_operator.names import KUEUE_PREFIX
from rljob_operator.reconcile.observed import ObservedCluster, ObservedPod, ObservedState

REFRESH_SECONDS = 5
# A younger pod's Events are not read. A healthy pod may have warnings at first, such as about an unsynced cache.
MIN_POD_WAIT_SECONDS = 10


@dataclass
class ChildDiagnostics:
    """The details that have been fetched for one job's children."""

    hints: dict[str, str] = field(default_factory=dict)
    """Why a pod or RayCluster waits, by its UID."""
    hints_fetched_at: float = -REFRESH_SECONDS
    uncounted_groups: dict[str, frozenset[str]] = field(default_factory=dict)
    """The placeholder groups that Kueue does not count against quota, by the queued RayCluster's UID."""
    counted_generation: int = 0
    """The RayCluster's generation when `uncounted_groups` was last read."""
    logged_outcomes: dict[str, str] = field(default_factory=dict)
    """The outcome from a pod's log, by the pod's UID, if its termination message was truncated."""

    def with_full_outcome(self, pod: ObservedPod) -> ObservedPod:
        """Returns the pod with a truncated termination message replaced by the outcome from its log."""
        if pod.exit and (message := self.logged_outcomes.get(pod.uid)):
            return replace(pod, exit=replace(pod.exit, message=message))
        return pod

    async def refresh(self, kube: KubeApi, namespace: str, observed: ObservedState) -> bool:
        """Updates the details. Returns whether a child waits for a reason that is not known yet."""
        await self._read_logged_outcomes(kube, namespace, observed)
        await self._read_uncounted_groups(kube, namespace, observed)
        waiting: list[ObservedPod | ObservedCluster] = [
            cluster for cluster in observed.clusters if cluster.suspended and not cluster.deleted
        ]
        creating = {
            pod.creating_since: pod for pod in observed.pods if pod.creating_since and not (pod.deleted or pod.exit)
        }
        if creating and (now() - min(creating)).total_seconds() >= MIN_POD_WAIT_SECONDS:
            waiting.append(creating[min(creating)])
        if not waiting:
            self.hints = {}
        elif time.monotonic() - self.hints_fetched_at >= REFRESH_SECONDS:
            self.hints_fetched_at = time.monotonic()
            with contextlib.suppress(*API_ERRORS):  # A hint only improves the message of a job that waits anyway.
                hints = {child.uid: await _fetch_hint(kube, namespace, child) for child in waiting}
                self.hints = {uid: hint for uid, hint in hints.items() if hint}
        return bool(waiting or creating) and not self.hints

    async def _read_logged_outcomes(self, kube: KubeApi, namespace: str, observed: ObservedState) -> None:
        uids = {pod.uid for pod in observed.pods}
        self.logged_outcomes = {uid: outcome for uid, outcome in self.logged_outcomes.items() if uid in uids}
        for pod in observed.pods:
            if pod.outcome_is_truncated and pod.uid not in self.logged_outcomes:
                lines: list[str] = []
                with contextlib.suppress(ApiError):  # The node may be gone. The pod then counts as failed.
                    lines = await kube.tail_log(namespace, pod.name, CONTAINER)
                outcomes = (line for line in reversed(lines) if line.startswith(OUTCOME_PREFIX))
                self.logged_outcomes[pod.uid] = next(outcomes, "")

    async def _read_uncounted_groups(self, kube: KubeApi, namespace: str, observed: ObservedState) -> None:
        """Reads which placeholder groups Kueue ignores. Some versions clamp a group's replicas to its maxReplicas."""
        queued = [cluster for cluster in observed.clusters if cluster.queue and not cluster.deleted]
        uids = {cluster.uid for cluster in queued}
        self.uncounted_groups = {uid: groups for uid, groups in self.uncounted_groups.items() if uid in uids}
        for cluster in queued:
            if cluster.uid not in self.uncounted_groups or cluster.generation != self.counted_generation:
                workloads = await _list_workloads(kube, namespace, cluster)
                pod_sets = (pod_set for workload in workloads for pod_set in workload["spec"]["podSets"])
                counted = {pod_set["name"] for pod_set in pod_sets if pod_set.get("count")}
                if workloads or not cluster.suspended:
                    uncounted = cluster.placements.keys() - counted if workloads else ()
                    self.uncounted_groups[cluster.uid] = frozenset(uncounted)
                    self.counted_generation = cluster.generation


async def _list_workloads(kube: KubeApi, namespace: str, cluster: ObservedCluster) -> list[Json]:
    return await kube.list("Workload", namespace, f"{KUEUE_PREFIX}job-uid={cluster.uid}")


async def _fetch_hint(kube: KubeApi, namespace: str, child: ObservedPod | ObservedCluster) -> str | None:
    """Returns why Kueue has not admitted a RayCluster, or a pod's latest Event if that is a warning."""
    if isinstance(child, ObservedCluster):
        workloads = await _list_workloads(kube, namespace, child)
        unmet = {
            condition["type"]: condition.get("message")
            for workload in workloads
            for condition in workload.get("status", {}).get("conditions", [])
            if condition["status"] == "False"
        }
        return unmet.get("QuotaReserved") or unmet.get("Admitted")
    events = await kube.list("Event", namespace, fields=f"involvedObject.uid={child.uid}")
    latest = max(events, key=lambda event: int(event["metadata"]["resourceVersion"]), default=None)
    return latest.get("message") if latest and latest.get("type") == "Warning" else None
