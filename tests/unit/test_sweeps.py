"""A sweep's decisions, against trials that are made up."""

import math
import statistics

import pytest

from rljob_api.errors import Refusal, validate
from rljob_api.status import CheckpointRef, CheckpointStatus, EvaluationResult, EvaluationStatus, Phase, RLJobStatus
from rljob_api.sweep import RLSweepSpec, RLSweepStatus
from rljob_operator.sweeps.decide import decide
from tests.support import jobs
from tests.support.decisions import NOW

RATE = {"path": "algorithm.learningRate", "min": 1e-6, "max": 1, "scale": "log"}


def sweep(parameters=(RATE,), **changes):
    template = {"spec": jobs.SMALLEST | jobs.CARTPOLE | {"steps": 8}}
    return validate(RLSweepSpec, {"trials": 4, "parameters": list(parameters), "template": template} | changes, "spec")


def job(reward, step=8, phase=Phase.SUCCEEDED):
    score, saved = (
        EvaluationResult(step=step, reward=reward, scored=1, faulted=0),
        CheckpointRef(step=step, uri=f"at {reward}"),
    )
    return RLJobStatus(
        phase=phase,
        evaluation=EvaluationStatus(first=score, last=score, best=score),
        checkpoint=CheckpointStatus(latest=saved, best=saved),
    )


def reconcile(spec, status, **found):
    """Returns the sweep's next status. The old one goes through JSON first, as a restarted operator would read it."""
    stored = RLSweepStatus.model_validate(status.to_json())
    return decide(
        spec, stored, {name.replace("_", "-"): trial_status for name, trial_status in found.items()}, "t", NOW
    )


def search(spec, outcome):
    status, made = RLSweepStatus(), {}
    while not status.completion_time:
        status = reconcile(spec, status, **made)
        assert sum(trial.active for trial in status.trials) <= spec.parallel
        made |= {trial.job: outcome(trial.parameters) for trial in status.trials if trial.active}
    assert reconcile(spec, status, **made) == status
    return status


def test_the_search_closes_in_on_the_best_and_names_it():
    def distance(values):
        return abs(math.log10(values["algorithm.learningRate"]) + 2)

    others = [
        {"path": "network.hidden", "values": [[8], [8, 8]]},
        {"path": "seed", "min": 0, "max": 9, "integer": True},
    ]
    status = search(sweep([RATE, *others], trials=40, parallel=2), lambda values: job(-distance(values)))
    distances = [distance(trial.parameters) for trial in status.trials]
    assert statistics.median(distances[20:]) < statistics.median(distances[:10]) / 2
    assert (status.phase, status.summary.trials, status.best.reward) == ("Succeeded", "40/40", -min(distances))
    assert (status.best.checkpoint.uri, distance(status.best.parameters)) == (f"at {-min(distances)}", min(distances))
    assert {type(trial.parameters["seed"]) for trial in status.trials} == {int}


def test_a_trial_that_only_got_worse_counts_with_what_it_saved():
    worse, untrained = job(1), EvaluationResult(step=0, reward=9, scored=1, faulted=0)
    worse = worse.updated(evaluation=worse.evaluation.updated(first=untrained, best=untrained))
    assert search(sweep(trials=1), lambda _: worse).best.reward == 1


def test_no_values_are_tried_twice_while_others_are_left():
    status = search(
        sweep([{"path": "seed", "values": [1, 2, 3, 4, 5, 6]}], trials=7, parallel=2),
        lambda values: job(values["seed"]),
    )
    assert (sorted(trial.parameters["seed"] for trial in status.trials[:6]), len(status.trials)) == (
        [1, 2, 3, 4, 5, 6],
        7,
    )


def test_a_trial_whose_job_was_not_yet_made_keeps_its_values_and_a_deleted_one_is_not_repeated():
    spec = sweep(parallel=2)
    first = reconcile(spec, RLSweepStatus())
    assert reconcile(spec, first) == first and first.trials[0].parameters != first.trials[1].parameters
    seen = reconcile(spec, first, t_1=job(1, 2, Phase.RUNNING))
    assert [(trial.job, trial.state) for trial in reconcile(spec, seen).trials] == [
        ("t-1", "Failed"),
        ("t-2", "Running"),
        ("t-3", "Running"),
    ]
    assert (seen.best.job, reconcile(spec, seen).best) == ("t-1", None)


@pytest.mark.parametrize(("stop_early", "state"), [(True, "Stopping"), (False, "Running")])
def test_a_trial_that_trails_the_median_is_stopped_and_keeps_its_place_until_it_has_saved(stop_early, state):
    spec = sweep(trials=6, parallel=5, stopEarly=stop_early)
    ahead = {f"t_{number}": job(number + 1, 2, Phase.RUNNING) for number in (1, 2, 3)}
    status = reconcile(spec, reconcile(spec, RLSweepStatus()), **ahead)
    status = reconcile(
        spec, status, **(running := ahead | {"t_4": job(0, 2, Phase.RUNNING), "t_5": job(3, 2, Phase.RUNNING)})
    )
    assert [trial.state for trial in status.trials] == ["Running"] * 3 + [state, "Running"]
    status = reconcile(spec, status, **running | {"t_4": job(0, 3, Phase.SUSPENDED)})
    assert (status.trials[3].state, len(status.trials)) == (("Stopped", 6) if stop_early else ("Running", 5))


def test_a_template_that_never_works_ends_the_sweep_early_and_more_trials_extend_one():
    broken = RLJobStatus(phase=Phase.FAILED, reason="InvalidEnvironment", message="No such module.")
    status = search(sweep(trials=100), lambda _: broken)
    assert (status.phase, len(status.trials), "No such module" in status.message) == ("Failed", 3, True)
    extended = reconcile(sweep(trials=5), search(sweep(), lambda _: job(1)))
    assert (extended.phase, extended.conditions, extended.trials[-1].job) == ("Running", [], "t-5")


@pytest.mark.parametrize(
    ("parameter", "phrase"),
    [
        (RATE | {"path": "algorithm.learningrate"}, "did you mean learningRate"),
        (RATE | {"path": "environments[3].weight"}, "has only 1 items"),
        (RATE | {"min": 0}, "min above 0"),
        (RATE | {"values": [1]}, "or else only values"),
        ({"path": "seed", "min": 1}, "takes min and max"),
        ({"path": "algorithm.epochs", "min": 1, "max": 5}, "valid integer"),
    ],
)
def test_a_parameter_that_cannot_work_is_refused(parameter, phrase):
    with pytest.raises(Refusal, match=phrase):
        sweep([parameter]).check()
