"""Lets the driver save during an eviction's grace period, and warns when evictions prevent all progress."""

from datetime import datetime

from rljob_api.conditions import EVICTED_OFTEN
from rljob_api.reasons import Reason
from rljob_api.status import Phase, RLJobStatus
from rljob_api.worker_groups import REPLACEABLE_ROLES
from rljob_operator.reconcile.cause import Cause
from rljob_operator.reconcile.context import ReconcileContext
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.observed import ObservedCluster, ObservedPod

MIN_EVICTIONS_TO_WARN = 2


def save_if_evicted(
    context: ReconcileContext, driver: ObservedPod | None, cluster: ObservedCluster | None, ray_pods: list[ObservedPod]
) -> Decision | None:
    """Asks the driver to save at once and exit, if an essential pod is terminating or Kueue is preempting the job.

    The essential pods are the driver, the Ray head and the trainer's. A preStop hook keeps Ray's pods alive for the
    duration of the save (see `resources.grace`). Returns None if there is no eviction, or it is too late to save.
    """
    if context.status.phase != Phase.RUNNING or not (driver and driver.running_since and driver.address):
        return None
    essential = [driver, *(pod for pod in ray_pods if pod.role not in REPLACEABLE_ROLES)]
    if any(pod.exit or (pod.deleted and not pod.ends_by) for pod in essential):
        return None
    pods_by_deadline = {pod.ends_by: pod for pod in essential if pod.ends_by}
    contact = context.observed.contact
    if pods_by_deadline:
        deadline = min(pods_by_deadline)
        pod = pods_by_deadline[deadline]
        seconds_left = -context.seconds_since(deadline)
        explanation = f"The {pod.role} pod {pod.name} is ending."
    elif cluster and cluster.suspended and contact and not contact.silent_seconds:
        seconds_left = 1
        explanation = "Kueue is taking the job's quota back."
    else:
        return None
    if seconds_left <= 0:
        return None
    cause = Cause(Reason.EVICTING, f"{explanation} The job saves its last finished step first.")
    return Decision(context.status_in(Phase.RUNNING, cause), sync_with=driver, evict=True, wake_in=seconds_left)


def with_eviction_condition(status: RLJobStatus, now: datetime) -> RLJobStatus:
    """Updates the EvictedOften condition, which holds after repeated evictions with no new checkpoint."""
    attempt = status.attempt
    saved_step = status.checkpoint.latest.step if status.checkpoint else 0
    if attempt and attempt.evictions >= MIN_EVICTIONS_TO_WARN and saved_step <= attempt.from_step:
        message = (
            f"The job was evicted {attempt.evictions} times in a row before it had saved a new step. "
            "It now saves sooner. Give it a higher priority, steadier nodes or a longer terminationGracePeriodSeconds."
        )
        return status.with_condition(EVICTED_OFTEN, True, Reason.NO_PROGRESS, message, now)
    if any(condition.type == EVICTED_OFTEN for condition in status.conditions):
        return status.with_condition(EVICTED_OFTEN, False, Reason.RECOVERED, "", now)
    return status
