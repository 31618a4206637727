"""Detects that a job's status is stale because no operator is updating it."""

from datetime import datetime

from rljob_api.status import Phase, RLJobStatus, now
from rljob_cli.cluster import Forbidden, KubeClient

# The leading operator renews its Lease every two seconds, and a new leader takes over within twenty.
MAX_LEASE_AGE_SECONDS = 30
# A step is overdue after the time of OVERDUE_STEPS steps plus OVERDUE_SECONDS.
OVERDUE_STEPS = 3
OVERDUE_SECONDS = 120
ADVICE = "The job itself may still be training. See: rljob doctor"


def warning(cluster: KubeClient, status: RLJobStatus) -> str | None:
    """Returns a warning if the status is or may be stale, judging by the operator's leader-election Lease."""
    if status.finished or not status.lease:
        return None
    namespace, _, name = status.lease.partition("/")
    try:
        lease = cluster.get(f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{name}")
    except Forbidden:
        return _warning_from_step_time(status)
    spec = lease["spec"] if lease else {}
    if spec.get("holderIdentity") and _seconds_since(datetime.fromisoformat(spec["renewTime"])) < MAX_LEASE_AGE_SECONDS:
        return None
    return f"This status is stale: no operator is running. {ADVICE}"


def _warning_from_step_time(status: RLJobStatus) -> str | None:
    """Returns a warning if the next step is overdue. This is the fallback for users who may not read the Lease."""
    if status.phase != Phase.RUNNING or status.reason or not (status.trend and status.last_step_time):
        return None
    if _seconds_since(status.last_step_time) < OVERDUE_STEPS * status.trend.seconds_per_step + OVERDUE_SECONDS:
        return None
    return f"This status may be stale: the next step is overdue, and the operator may be gone. {ADVICE}"


def _seconds_since(moment: datetime) -> float:
    return (now() - moment).total_seconds()
