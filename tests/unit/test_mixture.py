from collections import Counter

import pytest

from rljob.envs.mixture import Mixture
from rljob.envs.tasks import SeedTasks, Task
from rljob.episodes import Episode
from rljob.jobs.language import evaluation_checks
from rljob.runs import metrics
from rljob_api.errors import Refusal
from tests.support import jobs

TASKS = {name: [Task(name, f"{name}{number}") for number in range(10)] for name in "abc"}


def draws(mixture, count):
    return [mixture.task(mixture.draw()) for _ in range(count)]


def test_environments_come_by_weight_in_every_step():
    mixture = Mixture(TASKS, {"a": 3, "b": 1, "c": 0}, seed=0)
    for _ in range(5):
        assert Counter(task.environment for task in draws(mixture, 8)) == {"a": 6, "b": 2}


def test_each_task_comes_once_an_epoch_in_an_order_that_the_seed_decides():
    first, other = (draws(Mixture(TASKS, {"a": 1}, seed), 20) for seed in (0, 1))
    assert (
        sorted(task.id for task in first[:10])
        == sorted(task.id for task in first[10:])
        == [task.id for task in TASKS["a"]]
    )
    assert first[:10] != first[10:] and first != other


def test_the_counts_are_all_the_state():
    whole, resumed = (Mixture(TASKS | {"s": SeedTasks("s", "train", 2**30)}, {"a": 2, "s": 1}, 7) for _ in range(2))
    draws(whole, 23)
    resumed.drawn.update(whole.drawn)
    assert draws(resumed, 30) == draws(whole, 30)


def test_training_seeds_never_repeat_nor_meet_the_held_out_ones():
    seeds = [task.row["seed"] for task in draws(Mixture({"s": SeedTasks("s", "train", 2**30)}, {"s": 1}, 0), 1000)]
    assert len(set(seeds)) == 1000
    assert SeedTasks("s", "eval", 10**6)[10**6 - 1].row["seed"] < min(seeds) <= max(seeds) < 2**31


def group(environment, *successes):
    return [
        Episode(environment, "t", [], "stop", 1, None if success is None else float(success), success=bool(success))
        for success in successes
    ]


def test_pass_at_k_for_each_environment():
    summary = metrics.summarise([group("a", 1, 0, 0, 0), group("a", 0, 0, 0, 0), group("b", 1, 0, None, None)])
    a, b = summary["environments"].values()
    assert (a["pass@1"], a["pass@2"], a["pass@4"]) == pytest.approx((0.125, 0.25, 0.5))
    assert (b["pass@1"], b["pass@2"], b["pass@4"], b["faulted"]) == (0.5, 1, None, 2)
    assert metrics.get_metric(summary, "b/pass@2") == 1
    assert metrics.get_metric(summary, "pass@1") == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("metric", "phrase"), [("pass@8", "reward, pass@1, pass@2, pass@4, math"), ("other/reward", "no environment other")]
)
def test_a_metric_that_nothing_gives_is_refused(metric, phrase):
    with pytest.raises(Refusal, match=phrase):
        evaluation_checks.check_metric(jobs.spec(evaluation={"samples": 4, "metric": metric}))
