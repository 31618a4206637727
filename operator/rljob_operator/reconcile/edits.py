"""Applies edits of a job's spec without risking a healthy run.

An edit is first checked by a preflight pod of its own, while the current attempt keeps running. That check is skipped
if the job is suspended or finished, or if the cluster has no room for the pod. The edit is then applied, and the
earlier spec is kept as the fallback. Once the edited spec has trained a step, the fallback is dropped. If the edited
spec cannot run, the job rolls back to the fallback.

An edition is the hash of one version of the spec (see `RLJobSpec.edition`).
"""

from dataclasses import dataclass, replace
from datetime import datetime

from rljob_api.base import parse_duration
from rljob_api.conditions import EDIT_REFUSED
from rljob_api.outcome import AttemptResult
from rljob_api.quantities import GPU
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import AttemptStatus, EditFallback, EditStatus, Phase, RLJobStatus, sanitize_text
from rljob_operator.reconcile import lifecycle
from rljob_operator.reconcile.cause import Cause
from rljob_operator.reconcile.context import ReconcileContext
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.failures import diagnose_failure, to_explanation
from rljob_operator.reconcile.observed import EDIT_CHECK_ROLE, ObservedPod, ObservedState

# Fragments of the scheduler's and the API server's messages that say that there is no room for a check pod. The running
# attempt may be what takes that room, so such a message is no reason to refuse the edit.
NO_CAPACITY_PHRASES = (
    "pod affinity",
    "ReadWriteOncePod",
    "Insufficient",
    "Too many pods",
    "exceeded quota",
    "to be admitted",
)
# How long a check pod waits for capacity before the check is skipped. Kueue gates even a pod that it admits at once.
CAPACITY_WAIT_SECONDS = 20
# An applied edit is rolled back if a pod cannot start, for one of these reasons, for this long.
STUCK_REASONS = (Reason.IMAGE_PULL_FAILED, Reason.POD_CANNOT_START)
STUCK_SECONDS = 120


@dataclass(frozen=True)
class SpecSelection:
    """The spec that a job should run now, and the state of its edit."""

    spec: RLJobSpec | None
    """Either the edited spec, or the last one that passed a preflight."""
    status: RLJobStatus
    edit_progress: Cause | None = None
    """What a pending edit is waiting for."""
    needs_edit_check: bool = False
    """Whether a pod that checks the edit must be created."""


def protected_edition(status: RLJobStatus) -> str | None:
    """Returns the edition that has passed a preflight, and that must keep running if an edit is bad."""
    if status.edit and status.edit.fallback:
        return status.edit.fallback.edition
    return status.attempt.edition if status.attempt and status.resolved and status.phase != Phase.FAILED else None


def select_spec(spec: RLJobSpec | None, status: RLJobStatus, observed: ObservedState, now: datetime) -> SpecSelection:
    """Chooses between the job's current spec and the last accepted one, and updates status.edit."""
    if (accepted := observed.accepted) is None:
        return SpecSelection(spec, status.updated(edit=None))
    if spec and status.phase == Phase.SUCCEEDED and not lifecycle.should_reopen(spec, status):
        return SpecSelection(accepted, status.updated(edit=None))
    edit = _current_edit(spec, status, observed.generation)
    status = status.updated(edit=edit)
    if observed.edit_rejection or spec is None:
        assert observed.edit_rejection
        return SpecSelection(accepted, _refuse_edit(status, observed.edit_rejection, now))
    if edit.fallback:
        return SpecSelection(spec, status)
    if edit.refusal and not spec.suspend:
        return SpecSelection(accepted, status)
    if observed.edit_obstacle and not _lacks_capacity(observed.edit_obstacle):
        waiting = _edit_waiting(observed.edit_obstacle)
        return SpecSelection(accepted, status, waiting, needs_edit_check=not status.finished)
    # No check is needed if nothing is running, and none is possible if there is no capacity for its pod.
    if status.finished or spec.suspend or status.phase == Phase.SUSPENDED or observed.edit_obstacle:
        return SpecSelection(spec, _apply_edit(status))
    return _select_by_check(ReconcileContext(spec, status, status.attempt or AttemptStatus(), observed, now), accepted)


def is_pending(status: RLJobStatus) -> bool:
    """Returns whether there is an edit that has been neither applied nor refused."""
    return status.edit is not None and not (status.edit.fallback or status.edit.refusal)


def find_check_pod(status: RLJobStatus, observed: ObservedState) -> ObservedPod | None:
    """Returns the pod that checks the current edit, unless it was deleted or evicted."""
    generation = status.edit.generation if status.edit else None
    pods = (pod for pod in observed.pods if (pod.role, pod.attempt) == (EDIT_CHECK_ROLE, generation))
    return next((pod for pod in pods if not pod.deleted and pod.disruption is None), None)


def commit_or_roll_back(spec: RLJobSpec, old_status: RLJobStatus, decision: Decision, now: datetime) -> Decision:
    """Drops the fallback once the edited spec has trained a step, or returns to it if that spec fails or is stuck."""
    status = decision.status
    edit = status.edit
    if not (edit and edit.fallback and status.attempt and status.attempt.edition == edit.edition):
        return decision
    if status.phase in (Phase.RUNNING, Phase.SUCCEEDED):
        return replace(decision, status=status.updated(edit=None))
    just_failed = status.phase == Phase.FAILED and not old_status.finished
    if not (just_failed or _is_stuck(spec, status, now)):
        return decision
    cause = Cause(Reason(status.reason or Reason.FAILED), status.message or "")
    unfinished = status.updated(conditions=old_status.conditions, completion_time=None)
    return Decision(_refuse_edit(unfinished, cause, now), needs_live_read=decision.needs_live_read, wake_in=0)


def with_edit_state(status: RLJobStatus, edit_progress: Cause | None, now: datetime) -> RLJobStatus:
    """Updates the EditRefused condition.

    A running job that has no other reason also shows the refusal, or the edit's progress, as its status.reason.
    """
    cause = edit_progress
    if status.edit and (refusal := status.edit.refusal):
        message = sanitize_text(f"The edit was not applied, and the job continues unchanged. {refusal.message}")
        status = status.with_condition(EDIT_REFUSED, True, Reason(refusal.reason), message, now)
        cause = Cause(Reason(EDIT_REFUSED), message)
    elif any(condition.type == EDIT_REFUSED for condition in status.conditions):
        status = status.with_condition(EDIT_REFUSED, False, Reason.RECOVERED, "", now)
    has_other_reason = status.reason not in (None, EDIT_REFUSED, Reason.TRYING_EDIT, Reason.EDIT_WAITING)
    if status.phase != Phase.RUNNING or has_other_reason:
        return status
    if cause is None:
        return status.in_phase(Phase.RUNNING, None, None, now)
    return status.in_phase(Phase.RUNNING, cause.reason, cause.message, now)


def _current_edit(spec: RLJobSpec | None, status: RLJobStatus, generation: int) -> EditStatus:
    """Returns status.edit if it describes `spec`, or else a new record for that spec."""
    edition = spec.edition if spec else f"invalid-{generation}"
    if status.edit and status.edit.edition == edition:
        return status.edit
    return EditStatus(edition=edition, generation=generation, fallback=_active_fallback(status))


def _active_fallback(status: RLJobStatus) -> EditFallback | None:
    """Returns the fallback, if the attempt that ran it has already been ended for an edit."""
    fallback = status.edit.fallback if status.edit else None
    return fallback if fallback and status.attempt and status.attempt.edition != fallback.edition else None


def _select_by_check(context: ReconcileContext, accepted: RLJobSpec) -> SpecSelection:
    """Applies the edit, refuses it or keeps it pending, according to the state of its check pod."""
    status = context.status
    checking = Cause(Reason.TRYING_EDIT, "The edit is being checked while the job continues.")
    if (pod := find_check_pod(status, context.observed)) is None:
        return SpecSelection(accepted, status, checking, needs_edit_check=True)
    problem = context.why_not_started(pod)
    cannot_fit = problem and _lacks_capacity(problem) and context.seconds_since(pod.created) > CAPACITY_WAIT_SECONDS
    if (pod.outcome and pod.outcome.result == AttemptResult.DONE) or cannot_fit:
        return SpecSelection(context.spec, _apply_edit(status))
    if failure := diagnose_failure(pod):
        return SpecSelection(accepted, _refuse_edit(status, failure, context.now))
    if context.seconds_since(pod.running_since) > parse_duration(accepted.timeouts.startup):
        timed_out = Cause(Reason.STALLED, "Its preflight did not end within spec.timeouts.startup.")
        return SpecSelection(accepted, _refuse_edit(status, timed_out, context.now))
    return SpecSelection(accepted, status, _edit_waiting(problem) if problem else checking)


def _edit_waiting(cause: Cause) -> Cause:
    message = f"The edit has not been applied yet, and the job continues unchanged. {cause.message}"
    return Cause(Reason.EDIT_WAITING, message)


def _lacks_capacity(cause: Cause) -> bool:
    return any(phrase in cause.message for phrase in NO_CAPACITY_PHRASES)


def _apply_edit(status: RLJobStatus) -> RLJobStatus:
    """Marks the edit as applied, by recording the running spec as its fallback."""
    assert status.edit and status.attempt and status.attempt.edition and status.resolved
    fallback = EditFallback(
        edition=status.attempt.edition,
        resolved=status.resolved,
        export=status.export,
        succeeded=status.phase == Phase.SUCCEEDED,
    )
    return status.updated(edit=status.edit.updated(fallback=fallback, refusal=None))


def _is_stuck(spec: RLJobSpec, status: RLJobStatus, now: datetime) -> bool:
    """Returns whether the edited spec's pods have been unable to start for too long.

    A wait for free GPUs does not count, because the earlier spec might have to wait for them too.
    """
    since = status.attempt.waiting_since if status.attempt else None
    waited = (now - since).total_seconds() if since else 0
    if status.reason in STUCK_REASONS:
        return waited > STUCK_SECONDS
    if f"Insufficient {GPU}" in (status.message or ""):
        return False
    return status.reason == Reason.GPUS_RELEASED or waited > parse_duration(spec.timeouts.scheduling)


def _refuse_edit(status: RLJobStatus, cause: Cause, now: datetime) -> RLJobStatus:
    """Records the refusal. If the edit has already ended the earlier spec's attempt, rolls back to that spec."""
    assert status.edit and status.attempt
    attempt = status.attempt
    refusal = to_explanation(cause)
    fallback = _active_fallback(status)
    status = status.updated(edit=status.edit.updated(refusal=refusal, fallback=None))
    if fallback is None:
        return status
    next_attempt = AttemptStatus(
        number=attempt.number + 1, edition=fallback.edition, from_step=attempt.from_step, previous=refusal
    )
    status = status.with_ended_attempt(attempt.number, cause.reason, cause.message, now).updated(
        attempt=next_attempt,
        resolved=fallback.resolved,
        export=fallback.export,
        restarts=lifecycle.restarts_after(status, attempt),
    )
    if fallback.succeeded:
        return status.in_phase(Phase.SUCCEEDED, Reason.COMPLETED, None, now)
    phase = Phase.SUSPENDED if status.phase == Phase.SUSPENDED else Phase.RESTARTING
    return status.in_phase(phase, cause.reason, cause.message, now)
