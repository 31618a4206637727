"""The real MLflow server, TensorBoard's own reader and the W&B client each see one run across its attempts."""

import os

import pytest

from rljob.storage.backend import read_bytes
from rljob.storage.factory import open_backend
from rljob.telemetry import tracking
from rljob_api.errors import Refusal
from rljob_api.status import Phase
from tests.support import jobs, runs, trackers
from tests.support.recorders import folder_at, groups, start_attempt
from tests.support.s3 import BUCKET
from tests.support.trackers import advance_to, reward, run_attempt, two_attempts

AS_IN_THE_FOLDER = [(step, reward(step, 1 + (step > 3))) for step in range(1, 8)]
HELD_OUT = [(0, 0.5), (2, 0.75)]


def test_tensorboard_and_wandb_hold_the_steps_that_the_folder_does(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("HOME", str(tmp_path))
    theirs = ["tensorboard/notes.txt", "wandb/offline-run-20260101_000000-theirs/notes.txt"]
    for name in theirs:
        open_backend(str(folder := tmp_path / "run")).write(name, [b"mine"])
    two_attempts(folder, {"tensorboard": {}, "wandb": {"project": "tests"}})
    assert all((folder / name).exists() for name in theirs)
    assert [(line["step"], line["reward"]) for line in runs.lines(folder / "metrics.jsonl")] == AS_IN_THE_FOLDER
    for name, values in (("train/reward", AS_IN_THE_FOLDER), ("eval/environments/sums/reward", HELD_OUT)):
        assert trackers.read_tensorboard(folder, name) == trackers.read_wandb(folder, name)[1] == values


def test_tensorboards_events_reach_a_bucket(tmp_path, s3):
    for arguments in ((1, {"tensorboard": {}}, 5, 3), (2, {"tensorboard": {}}, 7)):
        run_attempt(location := f"s3://{BUCKET}/tracked", *arguments)
    backend, copy = open_backend(location), open_backend(str(tmp_path))
    for name in backend.names("tensorboard"):
        copy.write(f"tensorboard/{name}", [read_bytes(backend, f"tensorboard/{name}")])
    assert trackers.read_tensorboard(tmp_path, "train/reward") == AS_IN_THE_FOLDER


@pytest.mark.long
def test_mlflow_catches_up_after_it_was_down_and_has_each_step_once(tmp_path, monkeypatch):
    def down():
        advance_to(recorder, recorder.step + 1)
        return {entry["type"]: entry for entry in runs.status(tmp_path / "late")["conditions"]}.get("TrackerDown", {})

    monkeypatch.setattr(tracking, "MAX_BACKOFF_SECONDS", 1)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://user:secret@127.0.0.1:{(port := trackers.free_port())}")
    recorder = start_attempt(tmp_path / "late", 1, tracking={"mlflow": {"experiment": "late"}}, steps=999)
    recorder.record_evaluation(0, groups(0.5))
    advance_to(recorder, tracking.MAX_RECENT_LINES + 5)
    condition = runs.until(down, "a condition")
    assert (condition["status"], "ConnectError" in condition["message"], "secret" in condition["message"]) == (
        "True",
        True,
        False,
    )

    with trackers.mlflow_server(tmp_path, port) as client:
        runs.until(lambda: down()["status"] == "False", "MLflow to catch up", pause=1)
        recorder.trackers.close(Phase.SUSPENDED, 300)
        [(run, values)] = trackers.read_mlflow(client, "late", "train/reward")
        assert (run["info"]["status"], values) == (
            "KILLED",
            [(step, reward(step, 1)) for step in range(1, recorder.step + 1)],
        )

        two_attempts(tmp_path / "run", {"mlflow": {}})
        [(run, values)] = trackers.read_mlflow(client, "rljob", "train/reward")
        assert values == [(step, reward(step, 1 + (step > 5))) for step in range(1, 8)]
        assert next(trackers.read_mlflow(client, "rljob", "eval/pass_at_1"))[1] == [(0, 0), (2, 0)]
        assert (run["info"]["run_name"], run["info"]["status"]) == ("test", "FINISHED")
        assert {"key": "model.name", "value": "org/model"} in run["data"]["params"]

        # A folder without a checkpoint may start afresh with other settings.
        for number in (1, 2):
            run_attempt(tmp_path / "afresh", number, {"mlflow": {"experiment": "afresh"}}, 1, seed=number)
        assert len(list(trackers.read_mlflow(client, "afresh", "train/reward"))) == 2


def test_a_tracker_that_cannot_work_is_refused(monkeypatch, s3):
    monkeypatch.delitem(os.environ, "MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("WANDB_MODE", "offline")
    for settings, phrase in (({"mlflow": {}}, "MLFLOW_TRACKING_URI"), ({"wandb": {}}, "on a volume")):
        with pytest.raises(Refusal, match=phrase):
            tracking.check(jobs.spec(tracking=settings).tracking, folder_at(f"s3://{BUCKET}/refused"))
