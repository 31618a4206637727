import json
import shutil

import pytest

from rljob.driver.journal import Journal
from rljob.rollout.episodes import Episode
from rljob.storage.checkpoints import CheckpointStore
from rljob.storage.folder import RunFolder, RunRecord
from rljob_api.errors import Failure, Refusal
from tests.support import jobs, runs

RESOLVED = jobs.RESOLVED
TIMINGS = {"Sampling": 1.0, "Learning": 2.0, "SendingWeights": 0.5}


def groups(*rewards, environment="sums"):
    return [
        [
            Episode(environment, "t", [], "stop", 1, reward, error="it broke" if reward is None else None)
            for reward in rewards
        ]
    ]


def attempt(path, number, **changes):
    folder = RunFolder(path, str(path))
    folder.claim(number)
    return Journal(jobs.spec(**changes), RunRecord(name="test", spec={}, resolved=RESOLVED), folder, lambda **_: None)


def advance(journal, held_out=None, save=False):
    step = journal.step + 1
    journal.collected(step, groups(1.0, 0.0))
    figures = {} if held_out is None else journal.evaluated(step, groups(held_out))
    journal.stepped(step, groups(1.0, 0.0), figures, TIMINGS)
    if save or journal.checkpoint_due():
        journal.save({"at": step}, [("weights-00001.safetensors", [b"step ", str(step).encode()])])


def saved_steps(path):
    return [checkpoint.step for checkpoint in CheckpointStore(RunFolder(path, "")).all()]


def test_the_newest_and_the_best_are_kept(tmp_path):
    journal = attempt(tmp_path, 1, checkpoint={"every": 3, "keep": 2})
    journal.evaluated(0, groups(0.1))
    for step in range(1, 11):
        advance(journal, {1: 0.5, 2: 0.9, 5: 0.9, 10: 0.3}.get(step))
    assert saved_steps(tmp_path) == [2, 9, 10]
    status = runs.status(tmp_path)
    assert [status["evaluation"][which]["step"] for which in ("first", "best", "last")] == [0, 2, 10]
    assert [status["checkpoint"][which]["step"] for which in ("best", "latest")] == [2, 10]


@pytest.mark.parametrize(("every", "steps"), [("0ms", [1, 2]), ("1h", [])])
def test_checkpoints_by_time(tmp_path, every, steps):
    journal = attempt(tmp_path, 1, checkpoint={"every": every})
    advance(journal)
    advance(journal)
    assert saved_steps(tmp_path) == steps


def test_after_a_resume_each_step_is_recorded_once(tmp_path):
    first = attempt(tmp_path, 1)
    for step in range(1, 5):
        advance(first, save=step == 2)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "rew')
    second = attempt(tmp_path, 2)
    assert (second.step, second.checkpoint.manifest.state) == (2, {"at": 2})
    advance(second)
    assert [line["step"] for line in runs.lines(tmp_path / "metrics.jsonl")] == [1, 2, 3]
    assert len(list(tmp_path.glob("episodes/*"))) == 3


def test_a_save_that_is_cut_off_leaves_nothing(tmp_path):
    def content():
        yield "weights-00001.safetensors", [b"half"]
        raise OSError("the volume is full")

    journal = attempt(tmp_path, 1)
    advance(journal, save=True)
    advance(journal)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(OSError, match="full"):
        journal.save({}, content())
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("file", ["weights-00001.safetensors", "manifest.json"])
def test_a_damaged_checkpoint_falls_back_and_is_not_deleted(tmp_path, file):
    journal = attempt(tmp_path, 1)
    advance(journal, save=True)
    advance(journal, save=True)
    next(tmp_path.glob(f"checkpoints/*02-attempt-1/{file}")).write_text("step 9")
    assert attempt(tmp_path, 2).step == 1
    assert len(list(tmp_path.glob("damaged/*"))) == 1
    next(tmp_path.glob(f"checkpoints/*/{file}")).unlink()
    with pytest.raises(Failure, match="No checkpoint"):
        attempt(tmp_path, 3)
    assert len(runs.lines(tmp_path / "metrics.jsonl")) == 1


def test_an_old_attempt_that_wakes_up_writes_nothing(tmp_path):
    old = attempt(tmp_path, 1)
    advance(old, save=True)
    attempt(tmp_path, 2)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    for write in (
        lambda: advance(old),
        lambda: old.save({}, []),
        lambda: old.export(lambda _: None),
        lambda: attempt(tmp_path, 2),
    ):
        with pytest.raises(Failure, match="attempt"):
            write()
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    advance(attempt(tmp_path, 1), save=True)
    manifest = next(tmp_path.glob("checkpoints/*/manifest.json"))
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"formatVersion": 99}))
    with pytest.raises(Refusal, match="newer release"):
        attempt(tmp_path, 2)


def test_someone_elses_folder_is_not_written_over(tmp_path):
    (tmp_path / "export").mkdir()
    with pytest.raises(Refusal, match="not a run's folder"):
        RunFolder(tmp_path, "here").record()


def test_a_fault_is_counted_and_is_no_part_of_the_mean(tmp_path):
    attempt(tmp_path, 1).stepped(1, groups(1.0, None, 0.5), {}, TIMINGS)
    [line] = runs.lines(tmp_path / "metrics.jsonl")
    assert (line["reward"], line["scored"], line["faulted"], line["seconds"]) == (0.75, 2, 1, 3.5)


def test_too_many_faults_in_one_environment_fail_the_run(tmp_path):
    journal = attempt(tmp_path, 1)
    journal.collected(1, groups(*[1.0] * 500) + groups(*[None] * 16, *[1.0] * 16, environment="shaky"))
    with pytest.raises(Failure, match=r"shaky, 17 of the last 33 .* it broke"):
        journal.collected(2, groups(None, environment="shaky"))


def test_a_short_run_of_nothing_but_faults_does_not_succeed(tmp_path):
    with pytest.raises(Failure, match="2 of the last 2"):
        attempt(tmp_path, 1, steps=1).collected(1, groups(None, None))


def test_the_metric_decides_the_best_evaluation(tmp_path):
    journal = attempt(tmp_path, 1, evaluation={"metric": "hard/reward"})
    for step, (easy, hard) in enumerate([(0.9, 0.1), (0.0, 0.5), (1.0, 0.4)]):
        journal.evaluated(step, groups(easy) + groups(hard, environment="hard"))
    assert runs.status(tmp_path)["evaluation"]["best"] == {
        "step": 1,
        "reward": 0.25,
        "metric": 0.5,
        "scored": 2,
        "faulted": 0,
    }
    assert [line["environments"]["sums"]["reward"] for line in runs.lines(tmp_path / "evaluations.jsonl")] == [
        0.9,
        0,
        1,
    ]


def of_size(parameters):
    return RESOLVED.but(parameters=parameters, trained_parameters=parameters)


def test_a_volume_that_cannot_hold_the_checkpoints_is_refused(tmp_path):
    free, notices = shutil.disk_usage(tmp_path).free, []
    RunFolder(tmp_path, "here").check_room(jobs.spec(), of_size(free // 100), notices.append)
    assert notices == []
    RunFolder(tmp_path, "here").check_room(jobs.spec(), of_size(free // 40), notices.append)
    assert "checkpoint.keep" in notices[0]
    with pytest.raises(Refusal, match="larger volume"):
        RunFolder(tmp_path, "here").check_room(jobs.spec(), of_size(free // 20), notices.append)
    adapted = jobs.spec(model={"name": "m", "lora": {}})
    RunFolder(tmp_path, "here").check_room(adapted, of_size(free).but(trained_parameters=1000), notices.append)
    assert len(notices) == 1


def test_an_alert_is_a_condition_and_counts_the_steps_before_a_restart(tmp_path):
    def troubled(journal, count):
        for _ in range(count):
            journal.stepped(journal.step + 1, groups(1.0, 0.0), {"mismatch": 0.5}, TIMINGS)
        journal.save({}, [])
        return [(each["type"], each["status"]) for each in runs.status(tmp_path)["conditions"]]

    assert troubled(attempt(tmp_path, 1, steps=99), 9) == []
    assert troubled(attempt(tmp_path, 2, steps=99), 1) == [("HighMismatch", "True")]
