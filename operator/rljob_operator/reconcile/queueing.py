"""Waiting for room: in Kueue's queue, after its preemption, and with only some of the pods placed."""

from dataclasses import replace

from rljob_api.base import seconds
from rljob_api.reasons import Reason
from rljob_api.status import Admission, KeptCluster, Phase
from rljob_operator.reconcile.context import ReconcileContext
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.failures import AttemptFailure, blame
from rljob_operator.reconcile.observed import Cause, ObservedCluster, ObservedPod

# For the scheduler to give the GPUs to a job that can use them.
STEP_BACK_SECONDS = 60
NOT_COUNTED = Reason.QUOTA_NOT_COUNTED


def queued(look: ReconcileContext, queue: str | None, why: str = "") -> Decision:
    """As for a suspended Job, activeDeadlineSeconds counts from the admission."""
    place = f"In the queue {queue}." if queue else "The RayCluster is suspended, as Kueue does until it admits one."
    status = look.waiting(Phase.QUEUED, Cause(Reason.WAITING_FOR_QUOTA, f"{place} {why}".strip()))
    return Decision(status.but(start_time=None))


def admitted(look: ReconcileContext, cluster: ObservedCluster) -> ReconcileContext:
    if look.attempt.admission or not (cluster.queue or look.status.phase == Phase.QUEUED):
        return look
    return look.noting(admission=Admission(time=look.now, generation=cluster.generation))


def preemption(look: ReconcileContext, cluster: ObservedCluster, driver: ObservedPod | None) -> Decision | None:
    """Kueue suspends the cluster and may admit it again before anyone has looked. That shows in its generation."""
    admission, pods = look.attempt.admission, look.ray_pods(cluster)
    if not admission or cluster.deleted or ((loss := blame(driver)) and loss.final):
        return None
    gone = [pod for pod in pods if cluster.suspended or pod.deleted or pod.exit]
    present = {pod.uid for pod in pods} - {pod.uid for pod in gone}
    emptied = look.attempt.head_uid not in present if look.attempt.head_uid else bool(gone)
    if not (cluster.suspended or (emptied and cluster.generation >= admission.generation + 2)):
        return None
    decision = look.lost(
        AttemptFailure(Reason.PREEMPTED, "Kueue took the job's quota back. It keeps its place.", free=True), True
    )
    if decision.status.finished or not decision.status.attempt:
        return decision
    before = look.attempt.kept_cluster.pods_until if look.attempt.kept_cluster else None
    until = max(filter(None, [before, *(pod.created for pod in gone)]), default=None)
    kept = KeptCluster(attempt=cluster.attempt, pods_until=until)
    following = decision.status.attempt.but(kept_cluster=kept, cluster_uid=cluster.uid)
    return replace(decision, status=decision.status.but(attempt=following))


def uncounted_sandboxes(look: ReconcileContext, cluster: ObservedCluster) -> Decision | None:
    if "sandbox" not in look.seen.uncounted.get(cluster.uid, ()):
        return None
    message = (
        "This Kueue does not count a job's sandboxes with its RayCluster, so they would run outside the queue's quota. "
        "Run the job outside the queue, in a namespace with a ResourceQuota."
    )
    return look.lost(AttemptFailure(NOT_COUNTED, message, final=True))


def release(look: ReconcileContext, ray_pods: list[ObservedPod], cause: Cause | None) -> Decision | None:
    """Before the driver runs. Two jobs that each hold half of the GPUs would else wait for each other for ever."""
    timeouts = look.spec.timeouts
    held = max((look.since(pod.scheduled_since) for pod in ray_pods if pod.gpus), default=0)
    if cause and min(held, look.since(look.attempt.waiting_since)) > seconds(timeouts.scheduling):
        limit = f"{timeouts.scheduling} (spec.timeouts.scheduling) while another pod waited"
    elif held > seconds(timeouts.startup) + seconds(timeouts.scheduling):
        limit = "spec.timeouts.startup and scheduling together, and not all pods have started"
    else:
        return None
    message = f"GPUs were held for over {limit}. {cause.message if cause else ''}".strip()
    return look.lost(AttemptFailure(Reason.GPUS_RELEASED, message, free=True, pause=STEP_BACK_SECONDS))
