"""Derives the Kubernetes Events to record from a change of a job's status."""

from collections.abc import Iterator
from dataclasses import dataclass

from rljob_api.conditions import DURABLE, EDIT_REFUSED, NOTICES
from rljob_api.reasons import Reason
from rljob_api.status import ALERT_TYPES, DEGRADED, Phase, RLJobStatus
from rljob_operator.reconcile.cause import Cause

# These reasons give Events of type Normal rather than Warning.
NORMAL_REASONS = (
    Reason.SUSPENDED,
    Reason.EDITED,
    Reason.TRYING_EDIT,
    Reason.STOPPING,
    Reason.ENLARGING_CLAIM,
    Reason.DOWNLOADING_MODEL,
    Reason.WAITING_FOR_VOLUME,
    Reason.WAITING_FOR_SWEEP,
    Reason.WAITING_FOR_EPISODES,
    Reason.WAITING_FOR_QUOTA,
    Reason.GATED,
    Reason.NODES_FORGOTTEN,
)


@dataclass(frozen=True)
class JobEvent(Cause):
    """A Kubernetes Event to record for a job. Its reason may also be the name of a phase or of a condition."""

    warning: bool = False
    subject: str = ""
    """Distinguishes this Event from another with the same reason at the same step."""


def events_for_change(old: RLJobStatus, new: RLJobStatus) -> list[JobEvent]:
    """Returns the Events for a change of status.

    A finished step, a new stage of the driver's startup and a message that is merely reworded give none.
    """
    return [*_phase_events(old, new), *_reason_events(old, new), *_condition_events(old, new)]


def _phase_events(old: RLJobStatus, new: RLJobStatus) -> Iterator[JobEvent]:
    """Yields the Event for a reopened job, an ended attempt or a new phase."""
    if old.finished and new.phase == Phase.PREFLIGHT:
        yield JobEvent(Reason.EDITED, "The job had ended, and continues because of an edit.")
    elif new.history[-1:] != old.history[-1:] and new.phase != Phase.SUSPENDED:
        ended = new.history[-1]
        message = f"Attempt {ended.attempt} ended. {ended.message}"
        yield JobEvent(Reason(ended.reason), message, warning=ended.reason not in NORMAL_REASONS)
    elif new.phase != old.phase and (phase_message := _phase_message(new)):
        failed = new.phase == Phase.FAILED
        reason = new.reason if failed and new.reason else new.phase
        yield JobEvent(Reason(reason), phase_message, warning=failed)


def _reason_events(old: RLJobStatus, new: RLJobStatus) -> Iterator[JobEvent]:
    """Yields the Event for a new status.reason, unless another Event reports the same thing."""
    if new.finished or new.phase == Phase.SUSPENDED:
        return
    reported = [old.reason, EDIT_REFUSED]
    if new.history and new.phase in (Phase.PREFLIGHT, Phase.RESTARTING):
        reported.append(new.history[-1].reason)
    if new.reason and new.message and new.reason not in reported:
        yield JobEvent(Reason(new.reason), new.message, warning=new.reason not in NORMAL_REASONS)


def _phase_message(new: RLJobStatus) -> str | None:
    """Returns the message of the Event for entering the status's phase, or nothing if there is no such Event."""
    result = new.evaluation.last if new.evaluation else None
    held_out = f" Held-out {result.measure} is {result.describe_measure()}." if result else ""
    return {
        Phase.PREFLIGHT: "Checking the model, data, code and storage.",
        Phase.QUEUED: None,  # The reason WaitingForQuota has an Event of its own.
        Phase.STARTING: "The checks have passed. Starting a Ray cluster.",
        Phase.RUNNING: f"The job has reached step {new.step}.",
        Phase.SUCCEEDED: f"The job has finished with step {new.step}.{held_out}" if new.step else held_out.strip(),
    }.get(new.phase, new.message or new.reason)


def _condition_events(old: RLJobStatus, new: RLJobStatus) -> Iterator[JobEvent]:
    """Yields the Events for conditions that have appeared or flipped."""
    old_statuses = {condition.type: condition.status for condition in old.conditions}
    for condition in new.conditions:
        if condition.status == old_statuses.get(condition.type):
            continue
        if condition.type == DURABLE and condition.status == "False":
            yield JobEvent(Reason(condition.reason), condition.message, warning=True)
        elif condition.type in NOTICES and condition.status == "True":
            yield JobEvent(Reason(condition.type), condition.message, warning=True)
        elif condition.type in ALERT_TYPES and condition.reason == Reason.RECOVERED:
            yield JobEvent(Reason.RECOVERED, f"The condition {condition.type} has passed.", subject=condition.type)
        # The cause of Degraded is also the job's status.reason, which has an Event already.
        elif condition.type in ALERT_TYPES and condition.type != DEGRADED and condition.status == "True":
            yield JobEvent(Reason(condition.type), condition.message, warning=True)
