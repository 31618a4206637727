"""Drives a real `TrainingRecorder` with synthetic steps, to test storage without running a job."""

from rljob.episodes import Episode
from rljob.runs.checkpoint_manager import Snapshot
from rljob.runs.training_recorder import TrainingRecorder
from rljob.storage.backend import PendingFile
from rljob.storage.checkpoints import CheckpointStore
from rljob.storage.folder import RunFolder, RunRecord
from tests.support import jobs

TIMINGS = {"Sampling": 1.0, "Learning": 2.0, "SendingWeights": 0.5}
WEIGHTS = "weights-00001.safetensors"


def groups(*rewards, environment="sums"):
    """Returns a list of one group, with an episode for each reward. A reward of None is a fault."""
    return [
        [
            Episode(environment, "t", [], "stop", 1, reward, error="it broke" if reward is None else None)
            for reward in rewards
        ]
    ]


def folder_at(location, retry_policy=None):
    return RunFolder(location, str(location), retry_policy)


def start_attempt(location, number, retry_policy=None, **changes):
    """Claims the run folder for attempt `number`, and returns an open recorder.

    The recorder gets an extra attribute, `folder`, for tests to use.
    """
    folder = folder_at(location, retry_policy)
    folder.claim(number)
    spec = jobs.spec(**changes)
    recorder = TrainingRecorder(
        spec, RunRecord(name="test", spec=spec.to_json(), resolved=jobs.RESOLVED), folder, lambda **_: None
    )
    recorder.open()
    recorder.folder = folder
    return recorder


def save(recorder, files=None):
    """Saves a checkpoint of the current step, by default with one small weights file, and waits for the write."""
    step = recorder.step
    recorder.save(lambda: Snapshot({"at": step}, files or [PendingFile.of(WEIGHTS, f"step {step}".encode())]))
    recorder.checkpoints.wait_for_save()


def advance(recorder, held_out=None, saving=False):
    """Records one more step, with an evaluation if a `held_out` reward is given. Saves if due, or if `saving`."""
    step = recorder.step + 1
    recorder.record_episodes(step, groups(1.0, 0.0))
    metrics = {} if held_out is None else recorder.record_evaluation(step, groups(held_out))
    recorder.record_step(step, groups(1.0, 0.0), metrics, TIMINGS)
    if saving or recorder.checkpoint_due():
        save(recorder)
    recorder.folder.flush()


def saved_steps(location):
    return [checkpoint.step for checkpoint in CheckpointStore(folder_at(location)).all()]
