"""The one loop that every kind of job runs."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Protocol

from rljob.driver.figures import Groups
from rljob.driver.journal import Journal
from rljob.driver.logbook import Snapshot
from rljob.driver.phases import Phases
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.place import File
from rljob_api.base import Json
from rljob_api.errors import Failure
from rljob_api.status import Alert


class Job(Protocol):
    def start(self, checkpoint: Checkpoint | None) -> None: ...

    def collect(self, step: int, save: Callable[[], None]) -> Groups:
        """Leaves what it needs with the learner, never with the driver. It calls `save` if it must wait for long."""

    def learn(self, groups: Groups, step: int) -> Json:
        """Returns figures for the step's line of metrics."""

    def publish(self, step: int) -> None: ...

    def evaluate(self, step: int) -> Groups: ...

    def usage(self) -> Json:
        """Figures of how its workers have spent the time since the last call."""

    def alerts(self) -> list[Alert]: ...

    def snapshot(self) -> Snapshot: ...

    def export(self) -> Iterable[File]: ...

    def close(self) -> None:
        """Lets the environments tidy up."""


def train(job: Job, journal: Journal, phases: Phases, stop_requested: Callable[[], bool]) -> bool:
    """Whether the last step was reached."""
    job.start(journal.checkpoint)
    try:
        _steps(job, journal, phases, stop_requested)
    except Failure:
        phases.enter("Saving")
        with contextlib.suppress(Failure):  # Whatever has failed, a save that is under way may still succeed.
            journal.finish_saving()
        raise
    journal.finish_saving()
    if journal.trains and journal.step == journal.steps:
        phases.enter("Exporting")
        journal.export(job.export())
    job.close()
    return journal.step == journal.steps


def _steps(job: Job, journal: Journal, phases: Phases, stop_requested: Callable[[], bool]) -> None:
    if journal.step == 0:
        phases.enter("Evaluating")
        journal.evaluated(0, job.evaluate(0))
        job.usage()

    journal.begin_steps()
    for step in range(journal.step + 1, journal.steps + 1):
        phases.enter("Sampling")
        phases.seconds.clear()
        groups = job.collect(step, lambda: journal.save_unless_saved(job.snapshot))
        journal.collected(step, groups)
        phases.enter("Learning")
        figures = job.learn(groups, step)
        phases.enter("SendingWeights")
        job.publish(step)
        phases.enter("Reporting")
        timings = dict(phases.seconds)
        if journal.evaluation_due(step):
            phases.enter("Evaluating")
            figures |= journal.evaluated(step, job.evaluate(step))
        journal.stepped(step, groups, figures | job.usage(), timings, job.alerts())
        stopping = stop_requested()
        if stopping or journal.checkpoint_due():
            phases.enter("Saving")
            journal.save(job.snapshot)
        if stopping:
            return
