"""The one loop that every kind of job runs."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from rljob.runs.metrics import Groups
from rljob.runs.phases import PhaseTimer
from rljob.runs.recorder import Snapshot
from rljob.runs.stop_requests import Evicted, StopRequests
from rljob.runs.training_recorder import TrainingRecorder
from rljob.storage.backend import File
from rljob.storage.checkpoints import Checkpoint
from rljob_api.base import Json
from rljob_api.errors import Failure
from rljob_api.reasons import Reason
from rljob_api.status import Alert


@dataclass(frozen=True)
class Meanwhile:
    """What a job does about once a second while it waits for episodes."""

    requests: StopRequests
    save: Callable[[], None] = lambda: None

    def poll(self, can_save: bool = True, starved: bool = False) -> None:
        """`starved` means that the wait may be long."""
        if self.requests.evicted:
            raise Evicted
        if can_save and (starved or self.requests.take_save()):
            self.save()


class Job(Protocol):
    def start(self, checkpoint: Checkpoint | None) -> None: ...

    def collect(self, step: int, meanwhile: Meanwhile) -> Groups:
        """Leaves what it needs with the learner, never with the driver."""

    def learn(self, groups: Groups, step: int) -> Json:
        """Returns figures for the step's line of metrics."""

    def publish(self, step: int) -> None: ...

    def evaluate(self, step: int, meanwhile: Meanwhile) -> Groups: ...

    def abandon(self) -> None:
        """Gives up the episodes under way, so that the last finished step can be saved."""

    def usage(self) -> Json:
        """Figures of how its workers have spent the time since the last call."""

    def alerts(self) -> list[Alert]: ...

    def snapshot(self) -> Snapshot: ...

    def export(self) -> Iterable[File]: ...

    def close(self) -> None:
        """Lets the environments tidy up."""


def train(job: Job, journal: TrainingRecorder, phases: PhaseTimer, requests: StopRequests) -> bool:
    """Whether the last step was reached."""
    job.start(journal.checkpoint)
    try:
        _steps(job, journal, phases, requests)
    except Evicted:
        phases.enter(Reason.SAVING)
        if journal.has_unsaved_steps:
            job.abandon()
            journal.save(job.snapshot)
        journal.finish_saving()
        return False
    except Failure:
        phases.enter(Reason.SAVING)
        with contextlib.suppress(Failure):  # Whatever has failed, a save that is under way may still succeed.
            journal.finish_saving()
        raise
    journal.finish_saving()
    if journal.trains and journal.step == journal.steps:
        phases.enter(Reason.EXPORTING)
        journal.export(job.export())
    job.close()
    return journal.step == journal.steps


def _steps(job: Job, journal: TrainingRecorder, phases: PhaseTimer, requests: StopRequests) -> None:
    meanwhile = Meanwhile(requests, lambda: journal.save_unless_saved(job.snapshot))
    if journal.step == 0 or journal.owes_evaluation:
        phases.enter(Reason.EVALUATING)
        journal.evaluated(journal.step, job.evaluate(journal.step, meanwhile))
        job.usage()
        if journal.step:
            journal.save(job.snapshot)

    journal.begin_steps()
    for step in range(journal.step + 1, journal.steps + 1):
        phases.enter(Reason.SAMPLING)
        phases.seconds.clear()
        groups = job.collect(step, meanwhile)
        journal.collected(step, groups)
        phases.enter(Reason.LEARNING)
        figures = job.learn(groups, step)
        phases.enter(Reason.SENDING_WEIGHTS)
        if not requests.evicted:
            job.publish(step)
        phases.enter(Reason.REPORTING)
        timings = dict(phases.seconds)
        journal.owes_evaluation = journal.evaluation_due(step)
        if journal.owes_evaluation and not requests.evicted:
            phases.enter(Reason.EVALUATING)
            with contextlib.suppress(Evicted):  # The step counts all the same.
                figures |= journal.evaluated(step, job.evaluate(step, meanwhile))
        journal.stepped(step, groups, figures | job.usage(), timings, job.alerts())
        meanwhile.poll(can_save=False)
        stopping = requests.stop
        if stopping or requests.take_save() or journal.checkpoint_due():
            phases.enter(Reason.SAVING)
            journal.save(job.snapshot)
        if stopping:
            return
