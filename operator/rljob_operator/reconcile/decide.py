"""One pure function from a job and what exists to its next status and the changes to make."""

from dataclasses import replace
from datetime import datetime

from rljob_api.conditions import DURABLE, EARLIER_RUN
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import DEGRADED, AttemptStatus, Phase, RLJobStatus, plain
from rljob_operator.reconcile import edits, evictions, lifecycle, stages
from rljob_operator.reconcile.cleanup import with_cleanup
from rljob_operator.reconcile.context import ReconcileContext
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.observed import Observed

RECHECK_SECONDS = 30


def decide(spec: RLJobSpec | None, status: RLJobStatus, seen: Observed, now: datetime) -> Decision:
    """`spec` is None if the job has no usable launch; `seen` then says why."""
    choice = edits.choose(spec, status, seen, now)
    if choice.status.attempt != status.attempt:  # It has gone back to the earlier spec, of which `seen` knows nothing.
        decision = Decision(choice.status, wake_in=0)
    else:
        decision = _follow(
            choice.spec, choice.status, replace(seen, edited=seen.edited or edits.is_pending(status)), now
        )
    if not decision.status.finished and decision.wake_in is None:
        decision = replace(decision, wake_in=RECHECK_SECONDS)
    if choice.spec:
        decision = edits.concluded(choice.spec, choice.status, decision, now)
        decision = lifecycle.with_deadline(choice.spec, decision, now)
        if decision.status.finished and edits.is_pending(decision.status):  # The edit may give it more to do.
            decision = replace(decision, wake_in=RECHECK_SECONDS if status.finished else 0)
        else:
            decision = lifecycle.with_expiry(choice.spec, decision, now)
    following = evictions.shown(edits.shown(decision.status, choice.progress, now), now)
    following = _with_usage(_without_old_trouble(following, now), status, seen, now)
    try_edit = choice.needs_trial and not following.finished
    return with_cleanup(replace(decision, status=following, try_edit=try_edit), seen)


def _follow(spec: RLJobSpec | None, status: RLJobStatus, seen: Observed, now: datetime) -> Decision:
    if not status.finished:
        return _advance(spec, status, seen, now)
    if spec and seen.edited and lifecycle.reopens(spec, status):
        return lifecycle.reopened(spec, status.with_progress(status, spec.last_step), now)
    if status.reason == Reason.DEADLINE_EXCEEDED and spec and status.attempt:  # Its driver has saved since.
        driver = next((pod for pod in seen.pods if pod.uid == status.attempt.pod_uid), None)
        if driver and driver.outcome and driver.outcome.progress:
            status = status.with_progress(driver.outcome.progress, spec.last_step)
    return Decision(_with_durability(status, seen, now) if seen.owns_claim else status)


def _with_usage(status: RLJobStatus, before: RLJobStatus, seen: Observed, now: datetime) -> RLJobStatus:
    """The passing of time alone is no reason to write a status."""
    own = {cluster.uid for cluster in seen.clusters}
    held = sum(pod.gpus for pod in seen.pods if pod.owner in own and pod.scheduled and not (pod.exit or pod.deleted))
    held = 0 if status.finished or status.phase == Phase.SUSPENDED else held
    unchanged = status == before and held == (status.usage.gpus if status.usage else 0)
    return status if unchanged else status.with_gpus(held, now)


def _without_old_trouble(status: RLJobStatus, now: datetime) -> RLJobStatus:
    if status.phase != Phase.RUNNING and any(each.type == DEGRADED for each in status.conditions):
        return status.with_condition(DEGRADED, False, Reason.NOT_RUNNING, "", now)
    return status


def _advance(spec: RLJobSpec | None, status: RLJobStatus, seen: Observed, now: datetime) -> Decision:
    attempt = status.attempt or AttemptStatus()
    attempt = attempt.but(edition=attempt.edition or (spec and spec.edition))
    status = status.but(start_time=status.start_time or now, attempt=attempt)
    if seen.rejection:
        return Decision(status.in_phase(Phase.FAILED, seen.rejection.reason, seen.rejection.message, now))
    if spec is None:
        assert seen.obstacle
        return Decision(status.in_phase(status.phase, seen.obstacle.reason, seen.obstacle.message, now))
    status = _with_durability(status.with_progress(status, spec.last_step), seen, now)
    if seen.namesake:
        status = status.with_condition(EARLIER_RUN, True, Reason.SAME_NAME, seen.namesake, now)
    halting = lifecycle.must_halt(spec, attempt)
    if status.phase == Phase.SUSPENDED and not halting:
        status = lifecycle.resumed(status, now)
    if halting and status.phase != Phase.RUNNING:
        return lifecycle.halted(spec, status, now)
    if attempt.not_before and now < attempt.not_before:
        return Decision(status, wake_in=(attempt.not_before - now).total_seconds())
    stage = stages.training if status.resolved else stages.preflight
    decision = stage(ReconcileContext(spec, status, attempt, seen, now))
    if not halting or decision.status.finished:
        return decision
    if decision.status.phase == Phase.RUNNING:
        return lifecycle.saving(spec, decision, now)
    # However the driver ended, it was meant to.
    ended = decision.status.but(attempt=attempt, restarts=status.restarts, history=status.history)
    return replace(lifecycle.halted(spec, ended, now), rests_on_absence=decision.rests_on_absence)


def _with_durability(status: RLJobStatus, seen: Observed, now: datetime) -> RLJobStatus:
    if seen.bucket:
        return status.with_condition(DURABLE, True, Reason.OBJECT_STORAGE, f"The run is in {seen.bucket}.", now)
    if seen.claim is None:
        message = "Nothing is stored: checkpoints and the trained model end with the driver's pod."
        return status.with_condition(DURABLE, False, Reason.EPHEMERAL, message, now)
    if not seen.owns_claim:
        return status.with_condition(DURABLE, True, Reason.NAMED_CLAIM, f"The run is on the claim {seen.claim}.", now)
    fate = "outlives the job" if seen.retains_claim else "is deleted with the job"
    message = f"The run is on the claim {seen.claim}, which {fate}."
    if seen.resize_refusal:
        message += f" It could not be expanded: {seen.resize_refusal}"
    return status.with_condition(DURABLE, True, Reason.OWNED_CLAIM, plain(message), now)
