"""A driver's dealings with storage, without a job."""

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
    return [
        [
            Episode(environment, "t", [], "stop", 1, reward, error="it broke" if reward is None else None)
            for reward in rewards
        ]
    ]


def folder_at(location, patience=None):
    return RunFolder(location, str(location), patience)


def attempt(location, number, patience=None, **changes):
    (folder := folder_at(location, patience)).claim(number)
    spec = jobs.spec(**changes)
    journal = TrainingRecorder(
        spec, RunRecord(name="test", spec=spec.to_json(), resolved=jobs.RESOLVED), folder, lambda **_: None
    )
    journal.open()
    journal.folder = folder
    return journal


def save(journal, files=None):
    step = journal.step
    journal.save(lambda: Snapshot({"at": step}, files or [PendingFile.of(WEIGHTS, f"step {step}".encode())]))
    journal.checkpoints.wait_for_save()


def advance(journal, held_out=None, saving=False):
    step = journal.step + 1
    journal.record_episodes(step, groups(1.0, 0.0))
    figures = {} if held_out is None else journal.record_evaluation(step, groups(held_out))
    journal.record_step(step, groups(1.0, 0.0), figures, TIMINGS)
    if saving or journal.checkpoint_due():
        save(journal)
    journal.folder.flush()


def saved_steps(location):
    return [checkpoint.step for checkpoint in CheckpointStore(folder_at(location)).all()]
