"""The summary metrics of a whole run in its status."""

import pytest

from rljob.inference.idleness import IdleTracker
from rljob.runs.trend import TrendTracker
from rljob_api.status import Phase
from tests.support import recorders, runs


def test_the_curve_spans_the_run_and_idle_time_is_weighted_by_each_steps_length():
    tracker = TrendTracker()
    assert tracker.trend() is None
    tracker.add({"reward": None, "seconds": 1, "wallSeconds": 4000, "trainerIdleShare": 1.0})
    assert (tracker.trend().rewards, tracker.trend().engines_idle) == ([], None)
    for step in range(4000):
        tracker.add({"reward": step // 100, "seconds": 1, "wallSeconds": 3, "trainerIdleShare": 0.2})
    trend = tracker.trend()
    assert (trend.rewards, trend.seconds_per_step, trend.trainer_idle) == (list(range(40)), 3, 0.4)


def test_an_engine_is_idle_only_while_it_has_no_request_at_all():
    time = [100.0]
    idleness = IdleTracker(lambda: time[0])
    with idleness.busy():
        time[0] += 1
        with idleness.busy():
            time[0] += 1
        time[0] += 1
    time[0] += 6
    with idleness.busy():
        time[0] += 1
        assert idleness.pop_idle_fraction() == 0.6
        time[0] += 1
    time[0] += 3
    assert idleness.pop_idle_fraction() == 0.75


def test_a_new_attempt_carries_the_folders_metrics_on(tmp_path):
    first = recorders.start_attempt(tmp_path, 1, trainer={"gpus": 2})
    for _ in range(3):
        recorders.advance(first, saving=first.step == 1)
    status = first.folder.status()
    first.folder.write_status(
        status.updated(usage=status.usage.updated(gpu_hours=5.0, counted_until=status.start_time.replace(year=2020)))
    )

    recorders.advance(second := recorders.start_attempt(tmp_path, 2, trainer={"gpus": 2}))
    second.write_final_status(Phase.SUSPENDED, "Stopped", "Saved.")
    status = runs.status(tmp_path)
    assert status["trend"] == {"rewards": [0.5] * 3, "secondsPerStep": 3.5, "trainerIdle": 0.286}
    assert (status["usage"]["gpuHours"], status["usage"]["gpus"]) == (pytest.approx(5, abs=0.1), 0)
    history = recorders.start_attempt(tmp_path, 3).folder.status().history
    assert [(ended.attempt, ended.step, ended.reason) for ended in history] == [(1, 3, "DriverLost"), (2, 3, "Stopped")]
