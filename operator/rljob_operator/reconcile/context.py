"""A job and what exists of it, at one moment."""

from dataclasses import dataclass, replace
from datetime import datetime

from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import AttemptStatus, Phase, RLJobStatus
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.failures import AttemptFailure, after_loss
from rljob_operator.reconcile.observed import OWN_ROLES, Cause, Observed, ObservedCluster, ObservedPod

SLOW_POD_AFTER_SECONDS = 60


@dataclass(frozen=True)
class ReconcileContext:
    spec: RLJobSpec
    status: RLJobStatus
    attempt: AttemptStatus
    seen: Observed
    now: datetime

    def noting(self, **notes: object) -> "ReconcileContext":
        attempt = self.attempt.but(**notes)
        return replace(self, attempt=attempt, status=self.status.but(attempt=attempt))

    def held_up_by(self, cause: Cause | None) -> "ReconcileContext":
        """Notes since when a pod has been unable to start for this reason. One that only pulls its image is able."""
        if cause is None or cause.reason == Reason.POD_NOT_STARTED:
            return self.noting(waiting_since=None)
        since = self.attempt.waiting_since if cause.reason == self.status.reason else None
        return self.noting(waiting_since=since or self.now)

    def own_pod(self, role: str) -> ObservedPod | None:
        pods = (pod for pod in self.seen.pods if (pod.role, pod.attempt) == (role, self.attempt.number))
        return next((pod for pod in pods if self.attempt.pod_uid in (None, pod.uid)), None)

    @property
    def cluster(self) -> ObservedCluster | None:
        return next((each for each in self.seen.clusters if each.attempt == self.attempt.cluster_number), None)

    def ray_pods(self, cluster: ObservedCluster) -> list[ObservedPod]:
        until = self.attempt.kept_cluster and self.attempt.kept_cluster.pods_until

        def preempted(pod: ObservedPod) -> bool:
            return bool((pod.deleted or pod.exit) and until and pod.created and pod.created <= until)

        own = (pod for pod in self.seen.pods if pod.owner == cluster.uid and pod.role not in OWN_ROLES)
        return [pod for pod in own if not preempted(pod)]

    def trouble(self, *pods: ObservedPod | None) -> Cause | None:
        """Why one of these has not started. A volume that cannot be mounted shows only in the pod's Events."""
        present = [pod for pod in pods if pod]
        known = next((pod.trouble for pod in present if pod.trouble), None)
        for pod in () if known else present:
            if pod.creating_since and (hint := self.seen.hints.get(pod.uid)):
                return Cause(Reason.POD_CANNOT_START, f"The {pod.role} pod cannot start: {hint}")
        slow = next((pod for pod in present if self.since(pod.creating_since) > SLOW_POD_AFTER_SECONDS), None)
        if known or not slow:
            return known
        why = "its image may still be downloading"
        return Cause(
            Reason.POD_NOT_STARTED, f"The {slow.role} pod has not started: {why}. See: kubectl describe pod {slow.name}"
        )

    def since(self, moment: datetime | None) -> float:
        return (self.now - moment).total_seconds() if moment else 0

    def waiting(self, phase: Phase, cause: Cause | None) -> RLJobStatus:
        return self.status.in_phase(phase, cause.reason if cause else None, cause.message if cause else None, self.now)

    def lost(self, loss: AttemptFailure, absent: bool = False) -> Decision:
        status = after_loss(self.status, self.attempt, loss, self.spec.backoff_limit, self.now)
        return Decision(status, rests_on_absence=absent, wake_in=0)
