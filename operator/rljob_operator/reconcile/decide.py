"""One pure function from a job and what exists to its next status and the changes to make."""

from dataclasses import replace
from datetime import datetime

from rljob_api.spec import RLJobSpec
from rljob_api.status import DEGRADED, Attempt, Phase, RLJobStatus
from rljob_operator.reconcile import lifecycle, stages
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.look import Look
from rljob_operator.reconcile.observed import OWN_ROLES, Cluster, Observed, Pod

KEPT_PODS = 3
RECHECK_SECONDS = 30


def decide(spec: RLJobSpec | None, status: RLJobStatus, seen: Observed, now: datetime) -> Decision:
    """`spec` is None if the job has no usable launch; `seen` then says why."""
    if not status.finished:
        decision = _advance(spec, status, seen, now)
    elif spec and seen.edited and lifecycle.reopens(spec, status):
        decision = lifecycle.reopened(spec, status.with_progress(status, spec.last_step), now)
    else:
        decision = Decision(status)
    if not decision.status.finished and decision.wake_in is None:
        decision = replace(decision, wake_in=RECHECK_SECONDS)
    if spec:
        decision = lifecycle.with_expiry(spec, lifecycle.with_deadline(spec, decision, now), now)
    following = _with_usage(_without_old_trouble(decision.status, now), status, seen, now)
    return _tidy(replace(decision, status=following), seen)


def _with_usage(status: RLJobStatus, before: RLJobStatus, seen: Observed, now: datetime) -> RLJobStatus:
    """The passing of time alone is no reason to write a status."""
    own = {cluster.uid for cluster in seen.clusters}
    held = sum(pod.gpus for pod in seen.pods if pod.owner in own and pod.scheduled and not (pod.exit or pod.deleted))
    held = 0 if status.finished or status.phase == Phase.SUSPENDED else held
    unchanged = status == before and held == (status.usage.gpus if status.usage else 0)
    return status if unchanged else status.with_gpus(held, now)


def _without_old_trouble(status: RLJobStatus, now: datetime) -> RLJobStatus:
    if status.phase != Phase.RUNNING and any(each.type == DEGRADED for each in status.conditions):
        return status.with_condition(DEGRADED, False, "NotRunning", "", now)
    return status


def _advance(spec: RLJobSpec | None, status: RLJobStatus, seen: Observed, now: datetime) -> Decision:
    attempt = status.attempt or Attempt()
    attempt = attempt.but(edition=attempt.edition or (spec and spec.edition))
    status = status.but(start_time=status.start_time or now, attempt=attempt)
    if seen.rejection:
        return Decision(status.in_phase(Phase.FAILED, seen.rejection.reason, seen.rejection.message, now))
    if spec is None:
        assert seen.obstacle
        return Decision(status.in_phase(status.phase, seen.obstacle.reason, seen.obstacle.message, now))
    status = _with_durability(status.with_progress(status, spec.last_step), seen, now)
    halting = lifecycle.must_halt(spec, attempt)
    if status.phase == Phase.SUSPENDED and not halting:
        status = lifecycle.resumed(status, now)
    if halting and status.phase != Phase.RUNNING:
        return lifecycle.halted(spec, status, now)
    if attempt.not_before and now < attempt.not_before:
        return Decision(status, wake_in=(attempt.not_before - now).total_seconds())
    stage = stages.training if status.resolved else stages.preflight
    decision = stage(Look(spec, status, attempt, seen, now))
    if not halting or decision.status.finished:
        return decision
    if decision.status.phase == Phase.RUNNING:
        return lifecycle.saving(spec, decision, now)
    # However the driver ended, it was meant to.
    ended = decision.status.but(attempt=attempt, restarts=status.restarts, history=status.history)
    return replace(lifecycle.halted(spec, ended, now), rests_on_absence=decision.rests_on_absence)


def _with_durability(status: RLJobStatus, seen: Observed, now: datetime) -> RLJobStatus:
    if seen.bucket:
        return status.with_condition("Durable", True, "ObjectStorage", f"The run is in {seen.bucket}.", now)
    if seen.claim is None:
        message = "Nothing is saved: there is no spec.storage, no default in the chart, and no default StorageClass."
        return status.with_condition("Durable", False, "NoStorage", message, now)
    if seen.owns_claim:
        message = f"The run is on the claim {seen.claim}, which is deleted with the job."
        return status.with_condition("Durable", True, "OwnedClaim", message, now)
    return status.with_condition("Durable", True, "NamedClaim", f"The run is on the claim {seen.claim}.", now)


def _tidy(decision: Decision, seen: Observed) -> Decision:
    """Ends whatever is not of the current attempt. The newest preflight and driver pods stay, for their logs."""
    status = decision.status
    attempt = status.attempt or Attempt(number=0)
    role = "driver" if status.resolved else "preflight"
    delete: list[Pod | Cluster] = [
        each for each in seen.clusters if _is_past(each, attempt.cluster_number, status) and not each.deleted
    ]
    stop = []
    for kind in OWN_ROLES:
        pods = sorted((pod for pod in seen.pods if pod.role == kind and not pod.deleted), key=lambda pod: -pod.attempt)
        for age, pod in enumerate(pods):
            if kind == role and not _is_past(pod, attempt.number, status):
                continue
            if age >= KEPT_PODS or not (pod.exit or pod.running_since):
                delete.append(pod)
            elif not pod.exit and not pod.stopping:
                stop.append(pod)
    return replace(decision, stop=tuple(stop), delete=tuple(delete))


def _is_past(child: Pod | Cluster, number: int, status: RLJobStatus) -> bool:
    """A child of a later attempt than the status knows means that the status is stale, and is left alone."""
    return status.finished or child.attempt < number
