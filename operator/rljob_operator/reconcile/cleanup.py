"""Ends whatever is not of the current attempt. The newest preflight and driver pods stay, for their logs."""

from dataclasses import replace

from rljob_api.status import AttemptStatus, RLJobStatus
from rljob_operator.reconcile import edits
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.observed import OWN_ROLES, TRIAL_ROLE, Observed, ObservedCluster, ObservedPod

KEPT_PODS = 3


def with_cleanup(decision: Decision, seen: Observed) -> Decision:
    status = decision.status
    attempt = status.attempt or AttemptStatus(number=0)
    clusters = [each for each in seen.clusters if _is_past(each, attempt.cluster_number, status) and not each.deleted]
    delete: list[ObservedPod | ObservedCluster] = [*clusters, *_idle_trials(status, seen)]
    stop: list[ObservedPod] = []
    hurry = _ray_pods_without_driver(clusters, seen)
    current_role = "driver" if status.resolved else "preflight"
    for role in OWN_ROLES:
        pods = sorted((pod for pod in seen.pods if pod.role == role and not pod.deleted), key=lambda pod: -pod.attempt)
        for age, pod in enumerate(pods):
            if role == current_role and not _is_past(pod, attempt.number, status):
                continue
            if pod.lingers and role == "driver":  # Its sidecars would have the grace period that is meant for saving.
                hurry.append(pod)
            elif age >= KEPT_PODS or not (pod.exit or pod.running_since):
                delete.append(pod)
            elif (pod.lingers or not pod.exit) and not pod.stopping:
                stop.append(pod)
    return replace(decision, stop=tuple(stop), hurry=tuple(hurry), delete=tuple(delete))


def _is_past(child: ObservedPod | ObservedCluster, number: int, status: RLJobStatus) -> bool:
    """A child of a later attempt than the status knows means that the status is stale, and is left alone."""
    return status.finished or child.attempt < number


def _ray_pods_without_driver(clusters: list[ObservedCluster], seen: Observed) -> list[ObservedPod]:
    if any(pod.role == "driver" and pod.running_since and (pod.ends_by or not pod.deleted) for pod in seen.pods):
        return []
    owners = {cluster.uid for cluster in clusters}
    return [pod for pod in seen.pods if pod.owner in owners and not pod.deleted]


def _idle_trials(status: RLJobStatus, seen: Observed) -> list[ObservedPod]:
    """That of a refused edit stays once it has ended, for its log."""
    wanted = edits.trial_of(status, seen) if status.edit and not status.edit.fallback else None
    if wanted and status.edit and (status.edit.refusal or status.finished) and (wanted.lingers or not wanted.exit):
        wanted = None
    return [pod for pod in seen.pods if pod.role == TRIAL_ROLE and not pod.deleted and pod != wanted]
