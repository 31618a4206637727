"""Suspends, resumes and reopens jobs, and enforces activeDeadlineSeconds and ttlSecondsAfterFinished."""

from dataclasses import replace
from datetime import datetime

from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import AttemptStatus, Phase, RLJobStatus
from rljob_operator.reconcile.cause import Cause
from rljob_operator.reconcile.decision import Decision


def must_halt(spec: RLJobSpec, attempt: AttemptStatus) -> bool:
    """Returns whether the attempt must end because the job was suspended or edited."""
    return spec.suspend or attempt.edition != spec.edition


def request_stop(spec: RLJobSpec, decision: Decision, now: datetime) -> Decision:
    """Asks a running job's driver to save and exit, so that a suspension or an edit loses no steps."""
    status = decision.status
    if status.reason is None:
        next_action = "is suspended" if spec.suspend else "applies the edit"
        message = f"The job saves after this step, and then {next_action}."
        status = status.in_phase(Phase.RUNNING, Reason.STOPPING, message, now)
    return replace(decision, status=status, ask_to_stop=True)


def halt(spec: RLJobSpec, status: RLJobStatus, now: datetime) -> Decision:
    """Ends the current attempt for a suspension or an edit.

    Raising the attempt number makes all existing pods and clusters obsolete, so the cleanup removes them.
    An edited job goes through the preflight again.
    """
    attempt = status.attempt or AttemptStatus()
    edited = attempt.edition != spec.edition
    if edited or status.phase != Phase.SUSPENDED:
        next_attempt = AttemptStatus(
            number=attempt.number + 1,
            edition=spec.edition,
            failures=0 if edited else attempt.failures,
            from_step=attempt.from_step,
        )
        if attempt.pod_uid or attempt.cluster_uid:
            cause = _halt_cause(spec, status)
            status = status.with_ended_attempt(attempt.number, cause.reason, cause.message, now)
        status = status.updated(
            attempt=next_attempt,
            restarts=restarts_after(status, attempt),
            resolved=None if edited else status.resolved,
        )
    if not spec.suspend:
        return Decision(status.in_phase(Phase.PREFLIGHT, Reason.EDITED, None, now), wake_in=0)
    saved = f"Step {status.checkpoint.latest.step} is saved." if status.checkpoint else "Nothing is saved yet."
    message = f"{saved} Set spec.suspend to false to resume."
    status = status.updated(start_time=None).with_condition("Suspended", True, Reason.SUSPENDED, message, now)
    return Decision(status.in_phase(Phase.SUSPENDED, Reason.SUSPENDED, message, now))


def restarts_after(status: RLJobStatus, attempt: AttemptStatus) -> int:
    """Returns status.restarts after ending `attempt` on purpose. Only an attempt that had a RayCluster counts."""
    return status.restarts if attempt.cluster_uid is None else status.restarts + 1


def _halt_cause(spec: RLJobSpec, status: RLJobStatus) -> Cause:
    """Returns the cause that status.history records for the attempt that `halt` ends."""
    if status.phase == Phase.FAILED:
        return Cause(Reason(status.reason or Reason.FAILED), status.message or "")
    if status.phase == Phase.SUCCEEDED and spec.steps > status.step:
        return Cause(Reason.EXTENDED, f"The job had succeeded, and spec.steps was raised to {spec.steps}.")
    if spec.suspend:
        return Cause(Reason.SUSPENDED, "spec.suspend was set.")
    return Cause(Reason.EDITED, "The spec was edited.")


def resume(status: RLJobStatus, now: datetime) -> RLJobStatus:
    """Returns the status of a job whose suspension was lifted."""
    status = status.with_condition("Suspended", False, Reason.RESUMED, "", now)
    return status.in_phase(Phase.STARTING if status.resolved else Phase.PREFLIGHT, None, None, now)


def should_reopen(spec: RLJobSpec, status: RLJobStatus) -> bool:
    """Returns whether an edit gives a succeeded job more steps or another export, or may fix a job that failed."""
    if status.phase == Phase.SUCCEEDED:
        # The edition must differ too, because an entrypoint may exit successfully before spec.steps.
        has_more_to_do = spec.steps > status.step or _changes_export(spec, status)
        return has_more_to_do and not (status.attempt and status.attempt.edition == spec.edition)
    if status.reason == Reason.DEADLINE_EXCEEDED and status.start_time and status.completion_time:
        active_seconds = (status.completion_time - status.start_time).total_seconds()
        return spec.active_deadline_seconds is None or spec.active_deadline_seconds > active_seconds
    if status.reason in (Reason.STORAGE_TOO_SMALL, Reason.STORAGE_FULL):
        return True  # The fix is a larger storage.size, which does not change the edition.
    return status.attempt is None or status.attempt.edition != spec.edition


def _changes_export(spec: RLJobSpec, status: RLJobStatus) -> bool:
    """Returns whether model.lora.merge differs from the value that the job's export was written with."""
    if not (spec.model and spec.model.lora and status.resolved and status.export):
        return False
    # A stored status may lack resolved.lora. If its export is merged after all, the driver sees that and keeps it.
    was_merged = status.resolved.lora is not None and status.resolved.lora.merge
    return spec.model.lora.merge != was_merged


def reopen(spec: RLJobSpec, status: RLJobStatus, now: datetime) -> Decision:
    """Clears a finished job's completion, and starts a new attempt."""
    conditions = [condition for condition in status.conditions if condition.type not in ("Complete", "Failed")]
    return halt(spec, status.updated(conditions=conditions, start_time=None, completion_time=None, export=None), now)


def with_deadline(spec: RLJobSpec, decision: Decision, now: datetime) -> Decision:
    """Fails the job if it is past spec.activeDeadlineSeconds, or else schedules a reconcile by that time."""
    status = decision.status
    if spec.active_deadline_seconds is None or status.start_time is None or status.finished:
        return decision
    seconds_left = spec.active_deadline_seconds - (now - status.start_time).total_seconds()
    if seconds_left > 0:
        wake_in = seconds_left if decision.wake_in is None else min(seconds_left, decision.wake_in)
        return replace(decision, wake_in=wake_in)
    message = f"The job was active for more than spec.activeDeadlineSeconds, {spec.active_deadline_seconds}."
    return Decision(status.in_phase(Phase.FAILED, Reason.DEADLINE_EXCEEDED, message, now))


def with_ttl(spec: RLJobSpec, decision: Decision, now: datetime) -> Decision:
    """Deletes a finished job if it is past spec.ttlSecondsAfterFinished, or else schedules a reconcile for then."""
    completion_time = decision.status.completion_time
    if spec.ttl_seconds_after_finished is None or completion_time is None:
        return decision
    seconds_left = spec.ttl_seconds_after_finished - (now - completion_time).total_seconds()
    return replace(decision, wake_in=seconds_left) if seconds_left > 0 else replace(decision, delete_job=True)
