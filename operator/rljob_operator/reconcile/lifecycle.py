"""What a job's owner may do to it from outside: suspend it, edit it, give it a deadline, have it removed."""

from dataclasses import replace
from datetime import datetime

from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import AttemptStatus, Phase, RLJobStatus
from rljob_operator.reconcile.decision import Decision


def must_halt(spec: RLJobSpec, attempt: AttemptStatus) -> bool:
    return spec.suspend or attempt.edition != spec.edition


def saving(spec: RLJobSpec, decision: Decision, now: datetime) -> Decision:
    """While steps advance there is something to lose, so the driver is first asked to save."""
    status, then = decision.status, "is suspended" if spec.suspend else "takes up the edit"
    if status.reason is None:
        status = status.in_phase(
            Phase.RUNNING, Reason.STOPPING, f"The job saves after this step, and then {then}.", now
        )
    return replace(decision, status=status, ask_to_stop=True)


def halted(spec: RLJobSpec, status: RLJobStatus, now: datetime) -> Decision:
    """Moves on to a new attempt, which makes all that exists a thing of the past. An edit is first checked again."""
    attempt = status.attempt or AttemptStatus()
    edited = attempt.edition != spec.edition
    if edited or status.phase != Phase.SUSPENDED:
        following = AttemptStatus(
            number=attempt.number + 1,
            edition=spec.edition,
            failures=0 if edited else attempt.failures,
            from_step=attempt.from_step,
        )
        if attempt.pod_uid or attempt.cluster_uid:
            status = status.with_ending(attempt.number, *_why_halted(spec, status), now)
        restarts = status.restarts + (attempt.cluster_uid is not None)
        status = status.but(attempt=following, restarts=restarts, resolved=None if edited else status.resolved)
    if not spec.suspend:
        return Decision(status.in_phase(Phase.PREFLIGHT, Reason.EDITED, None, now), wake_in=0)
    saved = f"Step {status.checkpoint.latest.step} is saved." if status.checkpoint else "Nothing is saved yet."
    message = f"{saved} Set spec.suspend to false to go on."
    status = status.but(start_time=None).with_condition("Suspended", True, Reason.SUSPENDED, message, now)
    return Decision(status.in_phase(Phase.SUSPENDED, Reason.SUSPENDED, message, now))


def _why_halted(spec: RLJobSpec, status: RLJobStatus) -> tuple[str, str]:
    if status.phase == Phase.FAILED:
        return status.reason or Reason.FAILED, status.message or ""
    if status.phase == Phase.SUCCEEDED:
        return "Extended", f"The job had succeeded, and spec.steps was raised to {spec.steps}."
    return (Reason.SUSPENDED, "spec.suspend was set.") if spec.suspend else (Reason.EDITED, "The spec was edited.")


def resumed(status: RLJobStatus, now: datetime) -> RLJobStatus:
    status = status.with_condition("Suspended", False, Reason.RESUMED, "", now)
    return status.in_phase(Phase.STARTING if status.resolved else Phase.PREFLIGHT, None, None, now)


def reopens(spec: RLJobSpec, status: RLJobStatus) -> bool:
    """Whether an edit gives a finished job more to do, or another chance."""
    if status.phase == Phase.SUCCEEDED:
        # An entrypoint may have ended by itself, short of its steps.
        return spec.steps > status.step and not (status.attempt and status.attempt.edition == spec.edition)
    if status.reason == Reason.DEADLINE_EXCEEDED and status.start_time and status.completion_time:
        used = (status.completion_time - status.start_time).total_seconds()
        return spec.active_deadline_seconds is None or spec.active_deadline_seconds > used
    if status.reason in (Reason.STORAGE_TOO_SMALL, Reason.STORAGE_FULL):  # storage.size is in no edition.
        return True
    return status.attempt is None or status.attempt.edition != spec.edition


def reopened(spec: RLJobSpec, status: RLJobStatus, now: datetime) -> Decision:
    conditions = [each for each in status.conditions if each.type not in ("Complete", "Failed")]
    return halted(spec, status.but(conditions=conditions, start_time=None, completion_time=None, export=None), now)


def with_deadline(spec: RLJobSpec, decision: Decision, now: datetime) -> Decision:
    status = decision.status
    if spec.active_deadline_seconds is None or status.start_time is None or status.finished:
        return decision
    if (left := spec.active_deadline_seconds - (now - status.start_time).total_seconds()) > 0:
        return replace(decision, wake_in=left if decision.wake_in is None else min(left, decision.wake_in))
    message = f"The job was active for more than spec.activeDeadlineSeconds, {spec.active_deadline_seconds}."
    return Decision(status.in_phase(Phase.FAILED, Reason.DEADLINE_EXCEEDED, message, now))


def with_expiry(spec: RLJobSpec, decision: Decision, now: datetime) -> Decision:
    if spec.ttl_seconds_after_finished is None or (ended := decision.status.completion_time) is None:
        return decision
    left = spec.ttl_seconds_after_finished - (now - ended).total_seconds()
    return replace(decision, wake_in=left) if left > 0 else replace(decision, delete_job=True)
