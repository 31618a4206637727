"""Asks why a child waits, where the child itself does not say. Nothing of this is watched, as few jobs ever need it."""

import contextlib
import time
from dataclasses import dataclass, field

from rljob_api.status import now
from rljob_operator.kube import API_TROUBLE, Kube
from rljob_operator.reconcile.observed import Cluster, Observed, Pod
from rljob_operator.resources.names import KUEUE

PAUSE_SECONDS = 5
# A pod that is only slow to start has such Events too, such as of a cache that has yet to fill.
PATIENCE_SECONDS = 10


@dataclass
class Hints:
    found: dict[str, str] = field(default_factory=dict)
    asked_at: float = -PAUSE_SECONDS

    async def refresh(self, kube: Kube, namespace: str, seen: Observed) -> bool:
        """Whether something waits for a reason that is not yet known."""
        waiting: list[Pod | Cluster] = [each for each in seen.clusters if each.suspended and not each.deleted]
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


async def _ask(kube: Kube, namespace: str, child: Pod | Cluster) -> str | None:
    if isinstance(child, Cluster):
        workloads = await kube.list("Workload", namespace, f"{KUEUE}job-uid={child.uid}")
        conditions = (each for workload in workloads for each in workload.get("status", {}).get("conditions", []))
        unmet = {each["type"]: each.get("message") for each in conditions if each["status"] == "False"}
        return unmet.get("QuotaReserved") or unmet.get("Admitted")
    events = await kube.list("Event", namespace, fields=f"involvedObject.uid={child.uid}")
    last = max(events, key=lambda each: int(each["metadata"]["resourceVersion"]), default=None)
    return last.get("message") if last and last.get("type") == "Warning" else None
