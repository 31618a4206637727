"""Tells whether an operator still keeps a job's status current."""

from datetime import datetime

from rljob_api.status import Phase, RLJobStatus, now
from rljob_cli.cluster import Denied, KubeClient

# A leader renews its Lease every two seconds, and a new one takes over within twenty.
LEASE_SECONDS = 30
OVERDUE_STEPS, OVERDUE_SECONDS = 3, 120
ADVICE = "The job itself may still be training. See: rljob doctor"


def warning(cluster: KubeClient, status: RLJobStatus) -> str | None:
    if status.finished or not status.lease:
        return None
    namespace, _, name = status.lease.partition("/")
    try:
        lease = cluster.get(f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{name}")
    except Denied:
        return _by_pace(status)
    terms = lease["spec"] if lease else {}
    if terms.get("holderIdentity") and _age(datetime.fromisoformat(terms["renewTime"])) < LEASE_SECONDS:
        return None
    return f"This status is stale: no operator is running. {ADVICE}"


def _by_pace(status: RLJobStatus) -> str | None:
    """For a user who may not read the operator's Lease."""
    if status.phase != Phase.RUNNING or status.reason or not (status.trend and status.last_step_time):
        return None
    if _age(status.last_step_time) < OVERDUE_STEPS * status.trend.seconds_per_step + OVERDUE_SECONDS:
        return None
    return f"This status may be stale: the next step is overdue, and the operator may be gone. {ADVICE}"


def _age(moment: datetime) -> float:
    return (now() - moment).total_seconds()
