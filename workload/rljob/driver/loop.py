"""The one loop that every kind of job runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from rljob.driver.journal import Journal
from rljob.driver.phases import Phases
from rljob.rollout.episodes import Episode
from rljob.storage.checkpoints import Checkpoint, Stream
from rljob_api.base import Json


@dataclass(frozen=True)
class Batch:
    episodes: Sequence[Sequence[Episode]]
    """By group."""
    data: Any
    """References to what the learner needs. The data itself never passes through the driver."""


class Job(Protocol):
    def start(self, checkpoint: Checkpoint | None) -> None: ...

    def collect(self, step: int) -> Batch: ...

    def learn(self, batch: Batch, step: int) -> Json:
        """Returns figures for the step's line of metrics."""

    def publish(self, step: int) -> None: ...

    def evaluate(self, step: int) -> Sequence[Sequence[Episode]]: ...

    def snapshot(self) -> tuple[Json, Stream]: ...

    def export(self, folder: Path) -> None: ...

    def close(self) -> None:
        """Lets the environments tidy up."""


def train(job: Job, journal: Journal, phases: Phases, stop_requested: Callable[[], bool]) -> bool:
    """Whether the last step was reached."""
    job.start(journal.checkpoint)
    if journal.step == 0:
        phases.enter("Evaluating")
        journal.evaluated(0, job.evaluate(0))

    for step in range(journal.step + 1, journal.steps + 1):
        phases.enter("Sampling")
        phases.seconds.clear()
        batch = job.collect(step)
        journal.collected(step, batch.episodes)
        phases.enter("Learning")
        figures = job.learn(batch, step)
        phases.enter("SendingWeights")
        job.publish(step)
        phases.enter("Reporting")
        timings = dict(phases.seconds)
        if journal.evaluation_due(step):
            phases.enter("Evaluating")
            figures |= journal.evaluated(step, job.evaluate(step))
        journal.stepped(step, batch.episodes, figures, timings)
        stopping = stop_requested() and step < journal.steps
        if stopping or journal.checkpoint_due():
            phases.enter("Saving")
            journal.save(*job.snapshot())
        if stopping:
            break
    else:
        phases.enter("Exporting")
        journal.export(job.export)
    job.close()
    return journal.step == journal.steps
