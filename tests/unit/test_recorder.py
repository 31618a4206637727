import shutil

import pytest

from rljob.episodes import Episode, has_mixed_outcomes
from rljob.storage import capacity, episode_files
from rljob.storage.folder import RunFolder
from rljob_api.errors import Failure, Refusal
from tests.support import jobs, runs
from tests.support.recorders import TIMINGS, advance, groups, save, saved_steps, start_attempt

RESOLVED = jobs.RESOLVED


@pytest.mark.parametrize(("every", "steps"), [("0ms", [1, 2]), ("1h", [])])
def test_checkpoints_by_time(tmp_path, every, steps):
    recorder = start_attempt(tmp_path, 1, checkpoint={"every": every})
    advance(recorder)
    advance(recorder)
    assert saved_steps(tmp_path) == steps


def test_a_line_that_a_power_cut_spoilt_is_dropped(tmp_path):
    advance(start_attempt(tmp_path, 1), saving=True)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('\0\0\0 1}\n{"step": 3, "rew')
    advance(start_attempt(tmp_path, 2))
    assert [line["step"] for line in runs.lines(tmp_path / "metrics.jsonl")] == [1, 2]


def test_episode_files_are_thinned_out_to_their_bound_also_across_attempts(tmp_path, monkeypatch):
    advance(recorder := start_attempt(tmp_path, 1, steps=100))
    monkeypatch.setattr(
        episode_files,
        "MAX_TOTAL_BYTES",
        bound := int(20.5 * (tmp_path / "episodes/train-00000001.jsonl").stat().st_size),
    )
    while recorder.step < 90:
        advance(recorder, saving=recorder.step == 49)
        recorder = (
            start_attempt(tmp_path, 2, steps=100) if (recorder.step, recorder.folder.attempt) == (50, 1) else recorder
        )
    files = sorted(tmp_path.glob("episodes/*"))
    assert sum(file.stat().st_size for file in files) <= bound
    assert [episode_files.step_of(file.name) for file in files] == [*range(8, 81, 8), *range(81, 91)]


def test_someone_elses_folder_is_not_written_over(tmp_path):
    (tmp_path / "export").mkdir()
    with pytest.raises(Refusal, match="not a run's folder"):
        RunFolder(tmp_path, "here").record()


def test_a_fault_is_counted_and_is_no_part_of_the_mean(tmp_path):
    start_attempt(tmp_path, 1).record_step(1, groups(1.0, None, 0.5), {}, TIMINGS)
    [line] = runs.lines(tmp_path / "metrics.jsonl")
    assert (line["reward"], line["scored"], line["faulted"], line["seconds"]) == (0.75, 2, 1, 3.5)


def test_too_many_faults_in_one_environment_fail_the_run(tmp_path):
    recorder = start_attempt(tmp_path, 1)
    recorder.record_episodes(1, groups(*[1.0] * 500) + groups(*[None] * 16, *[1.0] * 16, environment="shaky"))
    with pytest.raises(Failure, match=r"shaky, 17 of the last 33 .* it broke"):
        recorder.record_episodes(2, groups(None, environment="shaky"))


def test_a_short_run_of_nothing_but_faults_does_not_succeed(tmp_path):
    with pytest.raises(Failure, match="2 of the last 2"):
        start_attempt(tmp_path, 1, steps=1).record_episodes(1, groups(None, None))


def test_the_metric_decides_the_best_evaluation(tmp_path):
    recorder = start_attempt(tmp_path, 1, evaluation={"metric": "hard/reward"})
    for step, (easy, hard) in enumerate([(0.9, 0.1), (0.0, 0.5), (1.0, 0.4)]):
        recorder.record_evaluation(step, groups(easy) + groups(hard, environment="hard"))
    assert runs.status(tmp_path)["evaluation"]["best"] == {
        "step": 1,
        "reward": 0.25,
        "metric": 0.5,
        "scored": 2,
        "faulted": 0,
        "lost": 0,
        "passAt": {"1": 0},
    }
    assert [line["environments"]["sums"]["reward"] for line in runs.lines(tmp_path / "evaluations.jsonl")] == [
        0.9,
        0,
        1,
    ]


def of_size(parameters):
    return RESOLVED.updated(parameters=parameters, trained_parameters=parameters)


def test_a_volume_that_cannot_hold_the_checkpoints_is_refused(tmp_path):
    free, notices = shutil.disk_usage(tmp_path).free, []
    capacity.check(RunFolder(tmp_path, "here"), jobs.spec(), of_size(free // 100), notices.append)
    assert notices == []
    capacity.check(RunFolder(tmp_path, "here"), jobs.spec(), of_size(free // 40), notices.append)
    assert "checkpoint.keep" in notices[0]
    with pytest.raises(Refusal, match="larger volume"):
        capacity.check(RunFolder(tmp_path, "here"), jobs.spec(), of_size(free // 20), notices.append)
    adapted = jobs.spec(model={"name": "m", "lora": {}})
    capacity.check(RunFolder(tmp_path, "here"), adapted, of_size(free).updated(trained_parameters=1000), notices.append)
    assert len(notices) == 1


def test_an_alert_is_a_condition_and_counts_the_steps_before_a_restart(tmp_path):
    def conditions_after_mismatch(recorder, count):
        for _ in range(count):
            recorder.record_step(recorder.step + 1, groups(1.0, 0.0), {"mismatch": 0.5}, TIMINGS)
        save(recorder)
        return [(condition["type"], condition["status"]) for condition in runs.status(tmp_path)["conditions"]]

    assert conditions_after_mismatch(start_attempt(tmp_path, 1, steps=99), 9) == []
    assert conditions_after_mismatch(start_attempt(tmp_path, 2, steps=99), 1) == [("HighMismatch", "True")]


def episode(reward, environment="sums", **fields):
    return Episode(environment, "t", [], "stop", 1, reward, error="it broke" if reward is None else None, **fields)


@pytest.mark.parametrize(("rewards", "mean"), [((1, 1), 0.5), ((1, -1), -0.5), ((-3, -5), -4.5)])
def test_a_held_out_fault_counts_as_0_or_as_the_lowest_reward(tmp_path, rewards, mean):
    start_attempt(tmp_path, 1).record_evaluation(0, groups(*rewards, None, None))
    first = runs.status(tmp_path)["evaluation"]["first"]
    assert (first["reward"], first["scored"], first["faulted"], first["lost"]) == (mean, 2, 2, 0)


def test_an_evaluation_that_lost_an_episode_is_never_the_best(tmp_path):
    recorder = start_attempt(tmp_path, 1, steps=9)
    incomplete = [[episode(1.0)], [episode(1.0)], [episode(None, lost=True)]]
    recorder.record_evaluation(0, incomplete)
    assert recorder.progress.evaluation.best is None
    advance(recorder, held_out=0.25)
    recorder.record_evaluation(2, incomplete)
    recorder.record_step(2, groups(1.0), {}, TIMINGS)
    save(recorder)

    scores = recorder.progress.evaluation
    assert (scores.best.step, recorder.progress.checkpoint.best.step) == (1, 1)
    assert scores.last.describe() == "1.000 (0 faulted and 1 lost of 3)"


@pytest.mark.parametrize(("metric", "best"), [("reward", 0), ("bench/reward", 1)])
def test_a_benchmark_decides_the_best_only_if_it_is_named(tmp_path, metric, best):
    environments = [jobs.environment(), jobs.environment("bench", weight=0)]
    recorder = start_attempt(tmp_path, 1, environments=environments, evaluation={"metric": metric})
    for step, (own, bench) in enumerate([(0.5, 0.0), (0.4, 1.0)]):
        recorder.record_evaluation(step, groups(own) + groups(bench, environment="bench"))
    scores = recorder.progress.evaluation
    assert (scores.best.step, scores.last.reward, scores.last.benchmarks["bench"].reward) == (best, 0.4, 1)


def test_refills_go_by_success_where_it_is_stated():
    def group(stated, *outcomes):
        return [episode(reward, success=success, success_is_stated=stated) for reward, success in outcomes]

    assert not has_mixed_outcomes(group(True, (0.1, False), (0.0, False)))
    assert has_mixed_outcomes(group(True, (1.0, False), (1.0, True)))
    assert not has_mixed_outcomes(group(True, (None, False), (1.0, True)))
    assert has_mixed_outcomes(group(False, (0.1, False), (0.0, False)))
