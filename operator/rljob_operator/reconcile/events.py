"""The Events that a change of status gives rise to."""

from collections.abc import Iterator
from dataclasses import dataclass

from rljob_api.conditions import DURABLE, EDIT_REFUSED, NOTICES
from rljob_api.reasons import Reason
from rljob_api.status import ALERTS, DEGRADED, Phase, RLJobStatus

ORDERLY = (
    *(Reason.SUSPENDED, Reason.EDITED, Reason.TRYING_EDIT, Reason.STOPPING, Reason.ENLARGING_CLAIM),
    *(Reason.WAITING_FOR_VOLUME, Reason.WAITING_FOR_SWEEP, Reason.WAITING_FOR_QUOTA, Reason.GATED),
)


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool = False
    about: str = ""
    """Tells it from another with the same reason at the same step."""


def events(old: RLJobStatus, new: RLJobStatus) -> list[Event]:
    """A step, a phase of the driver's start and a message that is only reworded give none."""
    return [*_of_phase(old, new), *_of_conditions(old, new)]


def _of_phase(old: RLJobStatus, new: RLJobStatus) -> Iterator[Event]:
    if old.finished and new.phase == Phase.PREFLIGHT:
        yield Event(Reason.EDITED, "The job had ended, and goes on because of an edit.")
    elif new.history[-1:] != old.history[-1:] and new.phase != Phase.SUSPENDED:
        ended = new.history[-1]
        yield Event(ended.reason, f"Attempt {ended.attempt} ended. {ended.message}", ended.reason not in ORDERLY)
    elif new.phase != old.phase and (message := _arrival(new)):
        reason = new.reason if new.phase == Phase.FAILED else None
        yield Event(reason or new.phase, message, new.phase == Phase.FAILED)
    told = {each.reason for each in new.history[-1:] if new.phase in (Phase.PREFLIGHT, Phase.RESTARTING)}
    news = new.reason and new.message and new.reason not in (old.reason, EDIT_REFUSED, *told)
    if news and not new.finished and new.phase != Phase.SUSPENDED:
        yield Event(new.reason or "", new.message or "", new.reason not in ORDERLY)


def _arrival(new: RLJobStatus) -> str | None:
    held_out = f" Held-out reward is {new.evaluation.last.describe()}." if new.evaluation else ""
    return {
        Phase.PREFLIGHT: "Checking the model, data, code and storage.",
        Phase.QUEUED: None,  # Its reason tells of it.
        Phase.STARTING: "The checks have passed. Starting a Ray cluster.",
        Phase.RUNNING: f"The job has reached step {new.step}.",
        Phase.SUCCEEDED: f"The job has finished with step {new.step}.{held_out}" if new.step else held_out.strip(),
    }.get(new.phase, new.message or new.reason)


def _of_conditions(old: RLJobStatus, new: RLJobStatus) -> Iterator[Event]:
    before = {each.type: each.status for each in old.conditions}
    for each in new.conditions:
        if each.status == before.get(each.type):
            continue
        if each.type == DURABLE and each.status == "False":
            yield Event(each.reason, each.message, True)
        elif each.type in NOTICES and each.status == "True":
            yield Event(each.type, each.message, True)
        elif each.type in ALERTS and each.reason == Reason.RECOVERED:
            yield Event(Reason.RECOVERED, f"The condition {each.type} has passed.", about=each.type)
        # What degrades a job is also its reason, which has an Event already.
        elif each.type in ALERTS and each.type != DEGRADED and each.status == "True":
            yield Event(each.type, each.message, True)
