"""An edit is tried before it disturbs the job, and is taken back if the job then cannot run."""

from dataclasses import dataclass, replace
from datetime import datetime

from rljob_api.base import seconds
from rljob_api.conditions import EDIT_REFUSED
from rljob_api.launch import Result
from rljob_api.quantities import GPU
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import AttemptStatus, Edit, Ending, Fallback, Phase, RLJobStatus, plain
from rljob_operator.reconcile import lifecycle
from rljob_operator.reconcile.context import ReconcileContext
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.failures import blame
from rljob_operator.reconcile.observed import TRIAL_ROLE, Cause, Observed, ObservedPod

TRYING = Reason.TRYING_EDIT
WAITING = Reason.EDIT_WAITING
# The scheduler's and the API server's words for a trial that only the running attempt is in the way of.
NO_ROOM = ("pod affinity", "ReadWriteOncePod", "Insufficient", "Too many pods", "exceeded quota", "to be admitted")
# Kueue gates even a pod that it admits at once.
ROOM_SECONDS = 20
STUCK, STUCK_SECONDS = (Reason.IMAGE_PULL_FAILED, Reason.POD_CANNOT_START), 120


@dataclass(frozen=True)
class Choice:
    spec: RLJobSpec | None
    """What the job runs for now: the edited spec, or the one before."""
    status: RLJobStatus
    progress: Cause | None = None
    """How an edit stands that is neither taken nor refused."""
    needs_trial: bool = False


def protected_edition(status: RLJobStatus) -> str | None:
    """The edition that has passed a preflight, and that a bad edit must leave running."""
    if status.edit and status.edit.fallback:
        return status.edit.fallback.edition
    return status.attempt.edition if status.attempt and status.resolved and status.phase != Phase.FAILED else None


def choose(spec: RLJobSpec | None, status: RLJobStatus, seen: Observed, now: datetime) -> Choice:
    if (accepted := seen.accepted) is None:
        return Choice(spec, status.but(edit=None))
    if spec and status.phase == Phase.SUCCEEDED and not lifecycle.reopens(spec, status):
        return Choice(accepted, status.but(edit=None))
    edit = _current(spec, status, seen.generation)
    status = status.but(edit=edit)
    if seen.objection or spec is None:
        assert seen.objection
        return Choice(accepted, _refused(status, seen.objection, now))
    if edit.fallback:
        return Choice(spec, status)
    if edit.refusal and not spec.suspend:
        return Choice(accepted, status)
    if seen.edit_obstacle and not _lacks_room(seen.edit_obstacle):
        return Choice(accepted, status, _waiting(seen.edit_obstacle), needs_trial=not status.finished)
    if status.finished or spec.suspend or status.phase == Phase.SUSPENDED or seen.edit_obstacle:
        return Choice(spec, _taken(status))
    return _by_trial(ReconcileContext(spec, status, status.attempt or AttemptStatus(), seen, now), accepted)


def is_pending(status: RLJobStatus) -> bool:
    """Whether an edit is neither taken nor refused."""
    return status.edit is not None and not (status.edit.fallback or status.edit.refusal)


def trial_of(status: RLJobStatus, seen: Observed) -> ObservedPod | None:
    generation = status.edit.generation if status.edit else None
    trials = (pod for pod in seen.pods if (pod.role, pod.attempt) == (TRIAL_ROLE, generation))
    return next((pod for pod in trials if not pod.deleted and pod.disruption is None), None)


def concluded(spec: RLJobSpec, before: RLJobStatus, decision: Decision, now: datetime) -> Decision:
    """Forgets the earlier spec once the edited one has trained a step, and goes back to it if that cannot be."""
    status, edit = decision.status, decision.status.edit
    if not (edit and edit.fallback and status.attempt and status.attempt.edition == edit.edition):
        return decision
    if status.phase in (Phase.RUNNING, Phase.SUCCEEDED):
        return replace(decision, status=status.but(edit=None))
    if not ((status.phase == Phase.FAILED and not before.finished) or _is_stuck(spec, status, now)):
        return decision
    cause = Cause(status.reason or Reason.FAILED, status.message or "")
    unfinished = status.but(conditions=before.conditions, completion_time=None)
    return Decision(_refused(unfinished, cause, now), rests_on_absence=decision.rests_on_absence, wake_in=0)


def shown(status: RLJobStatus, progress: Cause | None, now: datetime) -> RLJobStatus:
    """A refusal is a condition. A job with nothing else to say also has it, or the trial's progress, as its reason."""
    if status.edit and (refusal := status.edit.refusal):
        message = plain(f"The edit was not taken, and the job goes on as it was. {refusal.message}")
        status = status.with_condition(EDIT_REFUSED, True, refusal.reason, message, now)
        progress = Cause(EDIT_REFUSED, message)
    elif any(condition.type == EDIT_REFUSED for condition in status.conditions):
        status = status.with_condition(EDIT_REFUSED, False, Reason.RECOVERED, "", now)
    if status.phase != Phase.RUNNING or status.reason not in (None, EDIT_REFUSED, TRYING, WAITING):
        return status
    if progress is None:
        return status.in_phase(Phase.RUNNING, None, None, now)
    return status.in_phase(Phase.RUNNING, progress.reason, progress.message, now)


def _current(spec: RLJobSpec | None, status: RLJobStatus, generation: int) -> Edit:
    edition = spec.edition if spec else f"invalid-{generation}"
    if status.edit and status.edit.edition == edition:
        return status.edit
    return Edit(edition=edition, generation=generation, fallback=_fallback_in_use(status))


def _fallback_in_use(status: RLJobStatus) -> Fallback | None:
    """The earlier spec, if its attempt has already been ended for an edit."""
    fallback = status.edit.fallback if status.edit else None
    return fallback if fallback and status.attempt and status.attempt.edition != fallback.edition else None


def _by_trial(look: ReconcileContext, accepted: RLJobSpec) -> Choice:
    status, trying = look.status, Cause(TRYING, "The edit is being checked, while the job goes on.")
    if (pod := trial_of(status, look.seen)) is None:
        return Choice(accepted, status, trying, needs_trial=True)
    trouble = look.trouble(pod)
    is_crowded_out = trouble and _lacks_room(trouble) and look.since(pod.created) > ROOM_SECONDS
    if (pod.outcome and pod.outcome.result == Result.DONE) or is_crowded_out:
        return Choice(look.spec, _taken(status))
    if loss := blame(pod):
        return Choice(accepted, _refused(status, Cause(loss.reason, loss.message), look.now))
    if look.since(pod.running_since) > seconds(accepted.timeouts.startup):
        late = Cause(Reason.STALLED, "Its preflight did not end within spec.timeouts.startup.")
        return Choice(accepted, _refused(status, late, look.now))
    return Choice(accepted, status, _waiting(trouble) if trouble else trying)


def _waiting(cause: Cause) -> Cause:
    return Cause(WAITING, f"The edit has not been taken yet, and the job goes on as it was. {cause.message}")


def _lacks_room(cause: Cause) -> bool:
    return any(words in cause.message for words in NO_ROOM)


def _taken(status: RLJobStatus) -> RLJobStatus:
    assert status.edit and status.attempt and status.attempt.edition and status.resolved
    fallback = Fallback(
        edition=status.attempt.edition,
        resolved=status.resolved,
        export=status.export,
        succeeded=status.phase == Phase.SUCCEEDED,
    )
    return status.but(edit=status.edit.but(fallback=fallback, refusal=None))


def _is_stuck(spec: RLJobSpec, status: RLJobStatus, now: datetime) -> bool:
    """A wait for free GPUs is not: the earlier spec might have to wait for them too."""
    since = status.attempt.waiting_since if status.attempt else None
    waited = (now - since).total_seconds() if since else 0
    if status.reason in STUCK:
        return waited > STUCK_SECONDS
    if f"Insufficient {GPU}" in (status.message or ""):
        return False
    return status.reason == Reason.GPUS_RELEASED or waited > seconds(spec.timeouts.scheduling)


def _refused(status: RLJobStatus, cause: Cause, now: datetime) -> RLJobStatus:
    assert status.edit and status.attempt
    ending, fallback = Ending(reason=plain(cause.reason, 63), message=plain(cause.message)), _fallback_in_use(status)
    attempt = status.attempt
    status = status.but(edit=status.edit.but(refusal=ending, fallback=None))
    if fallback is None:
        return status
    following = AttemptStatus(
        number=attempt.number + 1, edition=fallback.edition, from_step=attempt.from_step, previous=ending
    )
    status = status.with_ending(attempt.number, cause.reason, cause.message, now).but(
        attempt=following,
        resolved=fallback.resolved,
        export=fallback.export,
        restarts=status.restarts + (attempt.cluster_uid is not None),
    )
    if fallback.succeeded:
        return status.in_phase(Phase.SUCCEEDED, Reason.COMPLETED, None, now)
    phase = Phase.SUSPENDED if status.phase == Phase.SUSPENDED else Phase.RESTARTING
    return status.in_phase(phase, cause.reason, cause.message, now)
