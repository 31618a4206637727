"""Selects the pods and RayClusters of past attempts to stop or delete."""

from dataclasses import replace

from rljob_api.status import AttemptStatus, RLJobStatus
from rljob_operator.reconcile import edits
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.observed import (
    EDIT_CHECK_ROLE,
    JOB_OWNED_ROLES,
    ObservedCluster,
    ObservedPod,
    ObservedState,
)

# This many of the newest preflight pods, and as many download and driver pods, are kept for their logs.
KEPT_PODS = 3


def with_cleanup(decision: Decision, observed: ObservedState) -> Decision:
    """Returns the decision with the actions that end everything not belonging to the current attempt."""
    status = decision.status
    attempt = status.attempt or AttemptStatus(number=0)
    old_clusters = [
        cluster
        for cluster in observed.clusters
        if _is_obsolete(cluster, attempt.cluster_number, status) and not cluster.deleted
    ]
    delete: list[ObservedPod | ObservedCluster] = [*old_clusters, *_obsolete_check_pods(status, observed)]
    stop: list[ObservedPod] = []
    delete_quickly = _ray_pods_without_driver(old_clusters, observed)
    current_role = _current_role(status)
    for role in JOB_OWNED_ROLES:
        pods = [pod for pod in observed.pods if pod.role == role and not pod.deleted]
        for age, pod in enumerate(sorted(pods, key=lambda pod: -pod.attempt)):
            if role == current_role and not _is_obsolete(pod, attempt.number, status):
                continue
            if pod.lingers and role == "driver":  # Its sidecars would get the long grace period meant for saving.
                delete_quickly.append(pod)
            elif age >= KEPT_PODS or not (pod.exit or pod.running_since):
                delete.append(pod)
            elif (pod.lingers or not pod.exit) and not pod.stopping:
                stop.append(pod)
    return replace(decision, stop=tuple(stop), delete_quickly=tuple(delete_quickly), delete=tuple(delete))


def _current_role(status: RLJobStatus) -> str:
    """Returns the role of the pod that does the work of the job's current stage."""
    if status.resolved is None:
        return "preflight"
    return "driver" if status.may_train else "download"


def _is_obsolete(child: ObservedPod | ObservedCluster, current_attempt: int, status: RLJobStatus) -> bool:
    """Returns whether the child belongs to a finished job or to an earlier attempt.

    A child of a later attempt means that the status is stale, and is left alone.
    """
    return status.finished or child.attempt < current_attempt


def _ray_pods_without_driver(clusters: list[ObservedCluster], observed: ObservedState) -> list[ObservedPod]:
    """Returns the pods of these clusters, unless a driver still runs and may need them to save."""
    if any(pod.role == "driver" and pod.running_since and (pod.ends_by or not pod.deleted) for pod in observed.pods):
        return []
    cluster_uids = {cluster.uid for cluster in clusters}
    return [pod for pod in observed.pods if pod.owner in cluster_uids and not pod.deleted]


def _obsolete_check_pods(status: RLJobStatus, observed: ObservedState) -> list[ObservedPod]:
    """Returns the edit check pods to delete. A refused edit's pod is kept for its log, provided that it has exited."""
    kept = edits.find_check_pod(status, observed) if status.edit and not status.edit.fallback else None
    if kept and status.edit and (status.edit.refusal or status.finished) and (kept.lingers or not kept.exit):
        kept = None
    return [pod for pod in observed.pods if pod.role == EDIT_CHECK_ROLE and not pod.deleted and pod != kept]
