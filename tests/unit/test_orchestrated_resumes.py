"""Stops, evictions and damaged checkpoints of a language job, on fake actors."""

import itertools
from unittest import mock

import pytest

from rljob.storage.checkpoints import CheckpointStore
from rljob.storage.folder import RunFolder
from rljob_api.errors import Failure
from tests.support import runs
from tests.support.orchestration import GROUPS, SHARED_GPU, Trainer, Worker, saved_steps, trained


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_stopped_run_resumes_with_its_weights_and_its_place_in_the_tasks(fake_run, staleness):
    algorithm = {"maxStaleness": staleness}
    assert len(fake_run("same", algorithm=algorithm).train(stop_after=2)) == 2
    metrics = (resumed := fake_run("same", algorithm=algorithm)).train()
    assert trained(metrics) == trained(fake_run(algorithm=algorithm).train())
    assert resumed.called("receive_weights", "run_group")[1] == ("receive_weights", 2)
    assert resumed.runtime.actors["trainer 0"].actor.updates == 4


def flip_last_bit(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize("layout", [{}, SHARED_GPU], ids=["apart", "shared"])
def test_damage_that_shows_only_in_the_load_sends_the_same_attempt_back_to_an_older_checkpoint(fake_run, layout):
    settings = {"checkpoint": {"every": 1, "keep": 3}, **layout}
    (stopped := fake_run("same", **settings)).train(stop_after=3)
    *_, older, newest = sorted(stopped.path.glob("checkpoints/*"))
    flip_last_bit(newest / "exp_avg_sq-00001.safetensors")
    flip_last_bit(older / "weights-00001.safetensors")

    metrics = (resumed := fake_run("same", **settings)).train()
    assert trained(metrics) == trained(fake_run(**settings).train())
    assert resumed.called("learn") == [("learn", step) for step in (2, 3, 4)]
    assert (len(resumed.called("rehearse")), len(resumed.called("finish_restore"))) == (1, 1)
    assert resumed.runtime.actors["trainer 0"].actor.updates == 4
    assert sorted(path.name for path in stopped.path.glob("damaged/*")) == [older.name, newest.name]
    status = runs.status(stopped.path)
    [condition] = [condition for condition in status["conditions"] if condition["type"] == "FellBack"]
    assert "back to step 1" in condition["message"] and "exp_avg_sq-00001" in condition["message"]
    assert len(status["history"]) == 1


def test_a_run_whose_checkpoints_are_all_damaged_fails_and_discards_nothing(fake_run):
    (stopped := fake_run("same", checkpoint={"every": 1})).train(stop_after=2)
    for file in stopped.path.glob("checkpoints/*/weights-*"):
        flip_last_bit(file)
    resumed = fake_run("same", checkpoint={"every": 1})
    with pytest.raises(Failure, match="No checkpoint in here is intact"):
        resumed.train()
    assert not resumed.called("finish_restore", "learn")
    assert saved_steps(stopped) == [1, 2] and runs.steps_done(stopped.path) == 2


def evict_at(job, method, call):
    """Raises the flag as that actor's method is called for that time, counted from 1."""
    counter = itertools.count(1)
    owner = {"run_group": Worker, "learn": Trainer}[method]
    original = getattr(owner, method)

    def evicting(self, *arguments):
        if next(counter) == call:
            job.requests.evicted = True
        return original(self, *arguments)

    return mock.patch.object(owner, method, evicting)


@pytest.mark.parametrize(
    "layout",
    [{}, {"inference": {"engine": "transformers", "colocate": True}}, SHARED_GPU],
    ids=["apart", "both", "turns"],
)
@pytest.mark.parametrize(
    ("method", "call", "saved"),
    [("run_group", 2 + 2 * (GROUPS + 1) + 1, 2), ("run_group", 2 + 3 * (GROUPS + 1), 2), ("learn", 3, 3)],
    ids=["while sampling", "while refilling", "while learning"],
)
def test_an_eviction_loses_at_most_the_step_under_way(fake_run, layout, method, call, saved):
    settings = {
        **layout,
        "algorithm": {"maxRefills": 1},
        "has_signal": lambda group: False,
    }
    undisturbed = fake_run(**settings)
    undisturbed.train()
    evicted = fake_run("evicted", **settings)
    with evict_at(evicted, method, call):
        assert len(evicted.train()) == saved
    assert saved_steps(evicted) == [saved]

    resumed = fake_run("evicted", **settings)
    resumed.train()

    def tasks(job):
        return [[line["task"] for line in runs.lines(path)] for path in sorted(job.path.glob("episodes/train-*"))]

    assert tasks(resumed) == tasks(undisturbed)


def test_an_evaluation_that_an_eviction_cut_short_is_made_up_for(fake_run):
    evicted = fake_run("evicted")
    with evict_at(evicted, "run_group", 2 + 4 * GROUPS + 1):
        evicted.train()
    assert saved_steps(evicted) == [4]
    assert [line["step"] for line in runs.lines(evicted.path / "evaluations.jsonl")] == [0]
    assert not (evicted.path / "export").exists()

    assert len(fake_run("evicted").train()) == 4
    assert [line["step"] for line in runs.lines(evicted.path / "evaluations.jsonl")] == [0, 4]
    assert CheckpointStore(RunFolder(evicted.path, "here")).best().step == 4


def test_a_request_to_save_stops_nothing(fake_run):
    job = fake_run(checkpoint={"keep": 9})
    learn = Trainer.learn

    def asking(self, step):
        job.requests.save = step == 2
        return learn(self, step)

    with mock.patch.object(Trainer, "learn", asking):
        assert len(job.train()) == 4
    assert saved_steps(job) == [2, 4]


def test_after_a_costly_eviction_saves_come_sooner(fake_run):
    fake_run("early", steps=14).train(stop_after=3)
    job = fake_run("early", steps=14, checkpoint={"keep": 9})
    job.train(saves_early=True)
    assert saved_steps(job) == [3, 4, 5, 7, 11, 14]
