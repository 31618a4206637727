"""The inputs of one reconcile of one job, with helpers that query and update them."""

from dataclasses import dataclass, replace
from datetime import datetime

from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import AttemptStatus, Phase, RLJobStatus
from rljob_operator.reconcile.cause import Cause
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.failures import AttemptFailure, status_after_failure
from rljob_operator.reconcile.observed import JOB_OWNED_ROLES, ObservedCluster, ObservedPod, ObservedState

SLOW_POD_AFTER_SECONDS = 60


@dataclass(frozen=True)
class ReconcileContext:
    """A job's spec, status, current attempt and observed state at one moment."""

    spec: RLJobSpec
    status: RLJobStatus
    attempt: AttemptStatus
    observed: ObservedState
    now: datetime

    def with_attempt(self, **changes: object) -> "ReconcileContext":
        """Returns a copy with these fields changed in both `attempt` and `status.attempt`."""
        attempt = self.attempt.updated(**changes)
        return replace(self, attempt=attempt, status=self.status.updated(attempt=attempt))

    def with_waiting_since(self, cause: Cause | None) -> "ReconcileContext":
        """Returns a copy whose `attempt.waiting_since` says since when `cause` has kept a pod from starting.

        The time restarts when the reason changes. It is cleared if there is no cause, or if the pod is merely slow to
        start, as when it is pulling its image.
        """
        if cause is None or cause.reason == Reason.POD_NOT_STARTED:
            return self.with_attempt(waiting_since=None)
        since = self.attempt.waiting_since if cause.reason == self.status.reason else None
        return self.with_attempt(waiting_since=since or self.now)

    def attempt_pod(self, role: str) -> ObservedPod | None:
        """Returns the current attempt's preflight or driver pod."""
        pods = (pod for pod in self.observed.pods if (pod.role, pod.attempt) == (role, self.attempt.number))
        return next((pod for pod in pods if self.attempt.pod_uid in (None, pod.uid)), None)

    @property
    def cluster(self) -> ObservedCluster | None:
        """The current attempt's RayCluster."""
        clusters = self.observed.clusters
        return next((cluster for cluster in clusters if cluster.attempt == self.attempt.cluster_number), None)

    def ray_pods(self, cluster: ObservedCluster) -> list[ObservedPod]:
        """Returns the cluster's head and worker pods, except those that ended in an earlier preemption."""
        cutoff = self.attempt.kept_cluster.pods_until if self.attempt.kept_cluster else None

        def was_preempted(pod: ObservedPod) -> bool:
            return bool((pod.deleted or pod.exit) and cutoff and pod.created and pod.created <= cutoff)

        pods = (pod for pod in self.observed.pods if pod.owner == cluster.uid and pod.role not in JOB_OWNED_ROLES)
        return [pod for pod in pods if not was_preempted(pod)]

    def why_not_started(self, *candidates: ObservedPod | None) -> Cause | None:
        """Returns why one of these pods has not started, or None if none has a problem or is slow."""
        pods = [pod for pod in candidates if pod]
        for pod in pods:
            if pod.start_problem:
                return pod.start_problem
        for pod in pods:
            # Some problems, such as a volume that cannot be mounted, show only in the pod's Events.
            if pod.creating_since and (hint := self.observed.hints.get(pod.uid)):
                return Cause(Reason.POD_CANNOT_START, f"The {pod.role} pod cannot start: {hint}")
        for pod in pods:
            if self.seconds_since(pod.creating_since) > SLOW_POD_AFTER_SECONDS:
                return Cause(
                    Reason.POD_NOT_STARTED,
                    f"The {pod.role} pod has not started: its image may still be downloading. "
                    f"See: kubectl describe pod {pod.name}",
                )
        return None

    def seconds_since(self, moment: datetime | None) -> float:
        """Returns the seconds that have passed since `moment`, or 0 if it is None."""
        return (self.now - moment).total_seconds() if moment else 0

    def status_in(self, phase: Phase, cause: Cause | None) -> RLJobStatus:
        """Returns the status in `phase`, with the reason and message of `cause`."""
        if cause is None:
            return self.status.in_phase(phase, None, None, self.now)
        return self.status.in_phase(phase, cause.reason, cause.message, self.now)

    def fail_attempt(self, failure: AttemptFailure, *, needs_live_read: bool = False) -> Decision:
        """Returns the decision to end the attempt, and either to retry or to fail the job."""
        status = status_after_failure(self.status, self.attempt, failure, self.spec.backoff_limit, self.now)
        return Decision(status, needs_live_read=needs_live_read, wake_in=0)
