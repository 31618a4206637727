"""The training loop, which language-model jobs and Gymnasium jobs both run."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from rljob.episodes import LossSum
from rljob.runs.checkpoint_manager import Snapshot
from rljob.runs.metrics import Groups
from rljob.runs.phases import PhaseTimer
from rljob.runs.stop_requests import Evicted, StopRequests
from rljob.runs.training_recorder import TrainingRecorder
from rljob.storage.backend import PendingFile
from rljob.storage.checkpoints import Checkpoint, DamagedCheckpoint
from rljob_api.base import Json
from rljob_api.errors import Failure
from rljob_api.reasons import Reason
from rljob_api.status import Alert


@dataclass(frozen=True)
class RequestPoller:
    """Reacts to evictions and requests to save. A job polls it about once a second while it waits for episodes."""

    requests: StopRequests
    save: Callable[[], None] = lambda: None

    def poll(self, can_save: bool = True, starved: bool = False) -> None:
        """Raises `Evicted` if the job is being evicted. Otherwise saves a checkpoint if one was requested.

        Args:
            can_save: False while the job cannot save. A request then stays pending.
            starved: Whether the job can get no new sandboxes, because the operator is unreachable. That may last long,
                so it saves without a request.
        """
        if self.requests.evicted:
            raise Evicted
        if can_save and (starved or self.requests.consume_save_request()):
            self.save()


class TrainingJob(Protocol):
    """The operations that the loop needs of a job."""

    def start(self, checkpoint: Checkpoint | None) -> None:
        """Starts the actors, and restores them from `checkpoint`.

        If it raises `DamagedCheckpoint`, it may be called once more, with an older checkpoint.
        """

    def collect(self, step: int, poller: RequestPoller) -> Groups:
        """Runs a step's episodes and returns their records. The training data goes straight to the trainer."""

    def learn(self, step: int) -> Json:
        """Trains on the data that `collect` gave the trainer. Returns metrics."""

    def publish(self, step: int) -> None:
        """Sends the new weights to the actors that run episodes."""

    def measure_losses(self, poller: RequestPoller) -> Mapping[str, LossSum]:
        """Returns the loss on the held-out tasks' own replies, for each environment that has such replies."""

    def evaluate(self, step: int, poller: RequestPoller) -> Groups:
        """Runs the held-out episodes."""

    def abandon(self) -> None:
        """Gives up any running episodes that would keep the last finished step from being saved."""

    def reset_usage(self) -> None:
        """Discards what has been measured for `take_usage` so far."""

    def take_usage(self) -> Json:
        """Returns metrics such as the engines' idle share since the last call, or since `reset_usage`."""

    def alerts(self) -> list[Alert]: ...

    def snapshot(self) -> Snapshot:
        """Returns the contents of a checkpoint of the last finished step."""

    def export(self) -> Iterable[PendingFile]:
        """Returns the files of the trained model."""

    def close(self) -> None:
        """Lets the environments clean up."""


def train(job: TrainingJob, recorder: TrainingRecorder, phases: PhaseTimer, requests: StopRequests) -> bool:
    """Runs the job's remaining steps and, in mode train, exports the model.

    Returns False if it stopped before that, on request or because of an eviction.
    """
    _start(job, recorder)
    try:
        _run_steps(job, recorder, phases, requests)
    except Evicted:
        phases.enter(Reason.SAVING)
        try:
            if recorder.has_unsaved_steps:
                job.abandon()
                recorder.save(job.snapshot)
            recorder.checkpoints.wait_for_save()
        finally:
            if requests.failure:  # It names a node to keep off, which matters more than an error of the save.
                raise requests.failure
        return False
    except Failure:
        phases.enter(Reason.SAVING)
        with contextlib.suppress(Failure):  # Whatever has failed, a save that is under way may still succeed.
            recorder.checkpoints.wait_for_save()
        raise
    recorder.checkpoints.wait_for_save()
    finished = recorder.step == recorder.total_steps
    if recorder.is_training and finished:
        phases.enter(Reason.EXPORTING)
        recorder.export(job.export())
    job.close()
    return finished


def _start(job: TrainingJob, recorder: TrainingRecorder) -> None:
    """Starts the job from the run's newest checkpoint, or from an older one if loading shows that to be damaged."""
    try:
        job.start(recorder.checkpoint)
    except DamagedCheckpoint as error:
        if recorder.checkpoint is None or recorder.checkpoint.is_origin:
            raise
        recorder.fall_back(error.damage)
        job.start(recorder.checkpoint)


def _run_steps(job: TrainingJob, recorder: TrainingRecorder, phases: PhaseTimer, requests: StopRequests) -> None:
    poller = RequestPoller(requests, lambda: recorder.save_if_needed(job.snapshot))
    if recorder.step == 0 or recorder.evaluation_pending:
        phases.enter(Reason.EVALUATING)
        _evaluate(job, recorder, recorder.step, poller)
        job.reset_usage()
        if recorder.step:
            recorder.save(job.snapshot)

    recorder.start_step_timer()
    for step in range(recorder.step + 1, recorder.total_steps + 1):
        phases.enter(Reason.SAMPLING)
        phases.seconds.clear()
        groups = job.collect(step, poller)
        recorder.record_episodes(step, groups)
        phases.enter(Reason.LEARNING)
        metrics = job.learn(step)
        phases.enter(Reason.SENDING_WEIGHTS)
        if not requests.evicted:
            job.publish(step)
        phases.enter(Reason.REPORTING)
        timings = dict(phases.seconds)
        recorder.evaluation_pending = recorder.evaluation_due(step)
        if recorder.evaluation_pending and not requests.evicted:
            phases.enter(Reason.EVALUATING)
            with contextlib.suppress(Evicted):  # The step still counts, and the next attempt evaluates it.
                metrics |= _evaluate(job, recorder, step, poller)
        recorder.record_step(step, groups, metrics | job.take_usage(), timings, job.alerts())
        poller.poll(can_save=False)
        stopping = requests.stop
        if stopping or requests.consume_save_request() or recorder.checkpoint_due():
            phases.enter(Reason.SAVING)
            recorder.save(job.snapshot)
        if stopping:
            return


def _evaluate(job: TrainingJob, recorder: TrainingRecorder, step: int, poller: RequestPoller) -> Json:
    """Runs and records the evaluation after `step`. Returns metrics to add to that step's line."""
    losses = job.measure_losses(poller)
    return recorder.record_evaluation(step, job.evaluate(step, poller), losses)
