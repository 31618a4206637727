"""`decide`, the pure function at the core of the operator. It maps a job's state to its next status and actions."""

from dataclasses import replace
from datetime import datetime

from rljob_api.conditions import DURABLE, EARLIER_RUN
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import DEGRADED, AttemptStatus, Phase, RLJobStatus, sanitize_text
from rljob_operator.reconcile import bad_nodes, download, edits, evictions, lifecycle, stages
from rljob_operator.reconcile.cleanup import with_cleanup
from rljob_operator.reconcile.context import ReconcileContext
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.observed import ObservedState

RECHECK_SECONDS = 30


def decide(spec: RLJobSpec | None, status: RLJobStatus, observed: ObservedState, now: datetime) -> Decision:
    """Returns the job's next status and the actions that the controller must take.

    `spec` is None if the job's spec is invalid or could not be loaded. `observed` then says why.
    """
    selection = edits.select_spec(spec, bad_nodes.without_forgotten(status, observed.forget_nodes, now), observed, now)
    if selection.status.attempt != status.attempt:
        # An edit was rolled back. `observed` does not describe the earlier spec, so reconcile again.
        decision = Decision(selection.status, wake_in=0)
    else:
        edited = observed.edited or edits.is_pending(status)
        decide_phase = _decide_finished if selection.status.finished else _decide_unfinished
        decision = decide_phase(selection.spec, selection.status, replace(observed, edited=edited), now)
    if not decision.status.finished and decision.wake_in is None:
        decision = replace(decision, wake_in=RECHECK_SECONDS)
    if selection.spec:
        decision = edits.commit_or_roll_back(selection.spec, selection.status, decision, now)
        decision = lifecycle.with_deadline(selection.spec, decision, now)
        if decision.status.finished and edits.is_pending(decision.status):  # The edit may give the job more to do.
            decision = replace(decision, wake_in=RECHECK_SECONDS if status.finished else 0)
        else:
            decision = lifecycle.with_ttl(selection.spec, decision, now)
    new_status = edits.with_edit_state(decision.status, selection.edit_progress, now)
    new_status = evictions.with_eviction_condition(new_status, now)
    new_status = download.with_cache_condition(new_status, now)
    new_status = _with_degraded_cleared(new_status, now)
    new_status = _with_gpu_usage(new_status, status, observed, now)
    check_edit = selection.needs_edit_check and not new_status.finished
    return with_cleanup(replace(decision, status=new_status, check_edit=check_edit), observed)


def _decide_finished(spec: RLJobSpec | None, status: RLJobStatus, observed: ObservedState, now: datetime) -> Decision:
    """Decides for a job that has succeeded or failed. Only an edit can make it run again."""
    if spec and observed.edited and lifecycle.should_reopen(spec, status):
        return lifecycle.reopen(spec, status.with_progress(status, spec.last_step), now)
    if status.reason == Reason.DEADLINE_EXCEEDED and spec and status.attempt:
        # The driver saves a checkpoint after the job has been marked as failed.
        driver = next((pod for pod in observed.pods if pod.uid == status.attempt.pod_uid), None)
        if driver and driver.outcome and driver.outcome.progress:
            status = status.with_progress(driver.outcome.progress, spec.last_step)
    return Decision(_with_durable_condition(status, observed, now) if observed.owns_claim else status)


def _decide_unfinished(spec: RLJobSpec | None, status: RLJobStatus, observed: ObservedState, now: datetime) -> Decision:
    """Decides for a job that has not finished: halts it for a suspension or an edit, or advances its attempt."""
    attempt = status.attempt or AttemptStatus()
    if not attempt.edition:
        attempt = attempt.updated(edition=spec.edition if spec else None)
    status = status.updated(start_time=status.start_time or now, attempt=attempt)
    if observed.rejection:
        return Decision(status.in_phase(Phase.FAILED, observed.rejection.reason, observed.rejection.message, now))
    if spec is None:
        assert observed.obstacle
        return Decision(status.in_phase(status.phase, observed.obstacle.reason, observed.obstacle.message, now))
    status = _with_durable_condition(status.with_progress(status, spec.last_step), observed, now)
    if observed.earlier_run_notice:
        status = status.with_condition(EARLIER_RUN, True, Reason.SAME_NAME, observed.earlier_run_notice, now)
    halting = lifecycle.must_halt(spec, attempt)
    if status.phase == Phase.SUSPENDED and not halting:
        status = lifecycle.resume(status, now)
    if halting and status.phase != Phase.RUNNING:
        return lifecycle.halt(spec, status, now)
    if attempt.not_before and now < attempt.not_before:
        return Decision(status, wake_in=(attempt.not_before - now).total_seconds())
    decision = stages.decide_stage(ReconcileContext(spec, status, attempt, observed, now))
    if not halting or decision.status.finished:
        return decision
    if decision.status.phase == Phase.RUNNING:
        return lifecycle.request_stop(spec, decision, now)
    # The driver was meant to stop, so however it ended, that does not count as a failure.
    stopped = decision.status.updated(attempt=attempt, restarts=status.restarts, history=status.history)
    return replace(lifecycle.halt(spec, stopped, now), needs_live_read=decision.needs_live_read)


def _with_gpu_usage(
    status: RLJobStatus, old_status: RLJobStatus, observed: ObservedState, now: datetime
) -> RLJobStatus:
    """Updates status.usage, unless nothing but the time has changed. That alone must not cause a status write."""
    if status.finished or status.phase == Phase.SUSPENDED:
        gpus = 0
    else:
        cluster_uids = {cluster.uid for cluster in observed.clusters}
        ray_pods = (pod for pod in observed.pods if pod.owner in cluster_uids)
        gpus = sum(pod.gpus for pod in ray_pods if pod.scheduled and not (pod.exit or pod.deleted))
    unchanged = status == old_status and gpus == (status.usage.gpus if status.usage else 0)
    return status if unchanged else status.with_gpus(gpus, now)


def _with_degraded_cleared(status: RLJobStatus, now: datetime) -> RLJobStatus:
    """Sets the Degraded condition to false once the job is no longer running."""
    if status.phase != Phase.RUNNING and any(condition.type == DEGRADED for condition in status.conditions):
        return status.with_condition(DEGRADED, False, Reason.NOT_RUNNING, "", now)
    return status


def _with_durable_condition(status: RLJobStatus, observed: ObservedState, now: datetime) -> RLJobStatus:
    """Sets the Durable condition, which says whether and where the run is stored."""
    if observed.bucket:
        return status.with_condition(DURABLE, True, Reason.OBJECT_STORAGE, f"The run is in {observed.bucket}.", now)
    if observed.claim is None:
        message = "Nothing is stored: checkpoints and the trained model end with the driver's pod."
        return status.with_condition(DURABLE, False, Reason.EPHEMERAL, message, now)
    if not observed.owns_claim:
        message = f"The run is on the claim {observed.claim}."
        return status.with_condition(DURABLE, True, Reason.NAMED_CLAIM, message, now)
    retention = "outlives the job" if observed.retains_claim else "is deleted with the job"
    message = f"The run is on the claim {observed.claim}, which {retention}."
    if observed.resize_error:
        message += f" It could not be expanded: {observed.resize_error}"
    return status.with_condition(DURABLE, True, Reason.OWNED_CLAIM, sanitize_text(message), now)
