"""Gives a driver the grace period of an eviction in which to save, and tells of evictions that allow no progress."""

from datetime import datetime

from rljob_api.conditions import EVICTED_OFTEN
from rljob_api.groups import REPLACEABLE
from rljob_api.reasons import Reason
from rljob_api.status import Phase, RLJobStatus
from rljob_operator.reconcile.context import ReconcileContext
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.observed import Cause, ObservedCluster, ObservedPod

OFTEN = 2


def saving(
    look: ReconcileContext, driver: ObservedPod | None, cluster: ObservedCluster | None, ray_pods: list[ObservedPod]
) -> Decision | None:
    """While a pod that the attempt needs is ending, but still runs. A hook keeps Ray's pods for that long."""
    if look.status.phase != Phase.RUNNING or not (driver and driver.running_since and driver.address):
        return None
    needed = [driver, *(pod for pod in ray_pods if pod.role not in REPLACEABLE)]
    if any(pod.exit or (pod.deleted and not pod.ends_by) for pod in needed):
        return None
    deadlines = {pod.ends_by: f"The {pod.role} pod {pod.name} is ending." for pod in needed if pod.ends_by}
    contact = look.seen.contact
    if deadlines:
        left, what = -look.since(min(deadlines)), deadlines[min(deadlines)]
    elif cluster and cluster.suspended and contact and not contact.silent_seconds:
        left, what = 1, "Kueue is taking the job's quota back."
    else:
        return None
    if left <= 0:
        return None
    status = look.waiting(Phase.RUNNING, Cause(Reason.EVICTING, f"{what} The job saves its last finished step first."))
    return Decision(status, sync_with=driver, evict=True, wake_in=left)


def shown(status: RLJobStatus, now: datetime) -> RLJobStatus:
    attempt = status.attempt
    saved_step = status.checkpoint.latest.step if status.checkpoint else 0
    if attempt and attempt.evictions >= OFTEN and saved_step <= attempt.from_step:
        message = (
            f"The job was evicted {attempt.evictions} times in a row before it had saved a new step. "
            "It now saves sooner. Give it a higher priority, steadier nodes or a longer terminationGracePeriodSeconds."
        )
        return status.with_condition(EVICTED_OFTEN, True, Reason.NO_PROGRESS, message, now)
    if any(condition.type == EVICTED_OFTEN for condition in status.conditions):
        return status.with_condition(EVICTED_OFTEN, False, Reason.RECOVERED, "", now)
    return status
