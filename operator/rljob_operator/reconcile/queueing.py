"""Decisions for a job that waits for capacity: queued in Kueue, preempted by it, or only partly scheduled."""

from dataclasses import replace

from rljob_api.base import parse_duration
from rljob_api.reasons import Reason
from rljob_api.status import Phase, QueueAdmission, RetainedCluster
from rljob_operator.reconcile.cause import Cause
from rljob_operator.reconcile.context import ReconcileContext
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.failures import AttemptFailure, diagnose_failure
from rljob_operator.reconcile.observed import ObservedCluster, ObservedPod

# After releasing its GPUs a job waits this long, so that the scheduler can give them to a job that can use them.
RELEASE_BACKOFF_SECONDS = 60


def wait_in_queue(context: ReconcileContext, queue: str | None, explanation: str = "") -> Decision:
    """Puts the job in the phase Queued. Clears its start time, so activeDeadlineSeconds counts from the admission."""
    summary = f"In the queue {queue}." if queue else "The RayCluster is suspended, as Kueue does until it admits one."
    status = context.status_in(Phase.QUEUED, Cause(Reason.WAITING_FOR_QUOTA, f"{summary} {explanation}".strip()))
    return Decision(status.updated(start_time=None))


def with_admission(context: ReconcileContext, cluster: ObservedCluster) -> ReconcileContext:
    """Records the time and the RayCluster's generation when a queued job is first seen to be admitted."""
    if context.attempt.admission or not (cluster.queue or context.status.phase == Phase.QUEUED):
        return context
    return context.with_attempt(admission=QueueAdmission(time=context.now, generation=cluster.generation))


def restart_if_preempted(
    context: ReconcileContext, cluster: ObservedCluster, driver: ObservedPod | None
) -> Decision | None:
    """Ends the attempt if Kueue has preempted the job. The RayCluster is kept, to keep its position in the queue.

    Kueue preempts by suspending the cluster, and may admit it again before the next reconcile. That is detected from
    the cluster's generation, which has then risen by two.
    """
    attempt = context.attempt
    if not attempt.admission or cluster.deleted:
        return None
    driver_failure = diagnose_failure(driver)
    if driver_failure and driver_failure.final:
        return None
    pods = context.ray_pods(cluster)
    ended_pods = [pod for pod in pods if cluster.suspended or pod.deleted or pod.exit]
    live_uids = {pod.uid for pod in pods} - {pod.uid for pod in ended_pods}
    lost_pods = attempt.head_uid not in live_uids if attempt.head_uid else bool(ended_pods)
    was_readmitted = lost_pods and cluster.generation >= attempt.admission.generation + 2
    if not (cluster.suspended or was_readmitted):
        return None
    message = "Kueue took the job's quota back. The job keeps its position in the queue."
    decision = context.fail_attempt(AttemptFailure(Reason.PREEMPTED, message, exempt=True), needs_live_read=True)
    if decision.status.finished or not decision.status.attempt:
        return decision
    creation_times = [pod.created for pod in ended_pods if pod.created]
    if attempt.kept_cluster and attempt.kept_cluster.pods_until:
        creation_times.append(attempt.kept_cluster.pods_until)
    kept_cluster = RetainedCluster(attempt=cluster.attempt, pods_until=max(creation_times, default=None))
    next_attempt = decision.status.attempt.updated(kept_cluster=kept_cluster, cluster_uid=cluster.uid)
    return replace(decision, status=decision.status.updated(attempt=next_attempt))


def fail_if_sandboxes_uncounted(context: ReconcileContext, cluster: ObservedCluster) -> Decision | None:
    """Fails the job if Kueue would let its sandboxes run outside the queue's quota."""
    if "sandbox" not in context.observed.uncounted.get(cluster.uid, ()):
        return None
    message = (
        "This Kueue does not count a job's sandboxes with its RayCluster, so they would run outside the queue's quota. "
        "Run the job outside the queue, in a namespace with a ResourceQuota."
    )
    return context.fail_attempt(AttemptFailure(Reason.QUOTA_NOT_COUNTED, message, final=True))


def release_gpus_if_stuck(
    context: ReconcileContext, ray_pods: list[ObservedPod], wait_cause: Cause | None
) -> Decision | None:
    """Ends an attempt that has held GPUs for too long without its driver starting.

    Otherwise two jobs that each hold half of the GPUs would wait for each other forever.
    """
    timeouts = context.spec.timeouts
    held_seconds = max((context.seconds_since(pod.scheduled_since) for pod in ray_pods if pod.gpus), default=0)
    waited_seconds = context.seconds_since(context.attempt.waiting_since)
    if wait_cause and min(held_seconds, waited_seconds) > parse_duration(timeouts.scheduling):
        limit = f"{timeouts.scheduling} (spec.timeouts.scheduling) while another pod waited"
    elif held_seconds > parse_duration(timeouts.startup) + parse_duration(timeouts.scheduling):
        limit = "spec.timeouts.startup and scheduling together, and not all pods have started"
    else:
        return None
    message = f"GPUs were held for over {limit}. {wait_cause.message if wait_cause else ''}".strip()
    failure = AttemptFailure(Reason.GPUS_RELEASED, message, exempt=True, min_delay_seconds=RELEASE_BACKOFF_SECONDS)
    return _without_storage_mount_if_suspect(context, ray_pods).fail_attempt(failure)


def _without_storage_mount_if_suspect(context: ReconcileContext, ray_pods: list[ObservedPod]) -> ReconcileContext:
    """Keeps later trainer pods from mounting the run's claim, if that may be why one is stuck and nobody asked for it.

    The job works without that mount, as its checkpoints then pass through the driver.
    """
    resolved = context.status.resolved
    is_stuck = any(
        pod.role == "trainer" and pod.creating_since and pod.uid in context.observed.hints for pod in ray_pods
    )
    if not (resolved and is_stuck) or context.spec.trainer.mount_storage:
        return context
    return replace(context, status=context.status.updated(resolved=resolved.updated(ranks_use_storage=False)))
