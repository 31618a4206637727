"""The steps of a language job's loop, on fake actors."""

import pytest

from tests.support.orchestration import GROUPS, trained


def test_each_step_trains_on_new_groups_that_were_sampled_with_the_newest_weights(fake_run):
    metrics = (job := fake_run()).train()
    assert len({task for tasks in trained(metrics) for task in tasks}) == 4 * GROUPS
    assert [line["maxStaleness"] for line in metrics] == [0] * 4
    # The first is the trial update, and the second undoes it.
    assert job.called("receive_weights") == [("receive_weights", version) for version in (0, 0, 1, 2, 3, 4)]


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_the_real_weights_replace_the_trial_update_before_the_first_group(fake_run, lora):
    (job := fake_run(lora=lora)).train()
    calls = [
        name for name, *_ in job.called("start_trial_update", "finish_trial_update", "receive_weights", "run_group")
    ]
    assert calls[:5] == ["start_trial_update", "receive_weights", "finish_trial_update", "receive_weights", "run_group"]


@pytest.mark.parametrize("bound", [1, 2])
def test_sampling_runs_ahead_as_far_as_the_staleness_bound(fake_run, bound):
    metrics = fake_run(algorithm={"maxStaleness": bound}).train()
    assert [line["maxStaleness"] for line in metrics] == [min(step, bound) for step in range(4)]


@pytest.mark.parametrize(("share", "sampled"), [(1, GROUPS), (0, GROUPS + 3)])
def test_groups_without_a_signal_are_refilled_up_to_the_cap_and_not_trained_on(fake_run, share, sampled):
    metrics = (job := fake_run(has_signal=lambda group: bool(share), algorithm={"maxRefills": 3})).train()
    assert [(line["scored"], len(line["tasks"])) for line in metrics] == [(2 * sampled, share * GROUPS)] * 4
    assert len(job.called("receive_weights")) == 2 + 4 * share, "a step that changed no weight sends none"


def test_refills_stop_once_the_step_is_full(fake_run):
    flat = iter([False, False, True, False, True, False, True])  # The first two are the evaluation's.
    [line] = fake_run(has_signal=lambda group: not next(flat, False), algorithm={"maxRefills": 20}, steps=1).train()
    assert (line["scored"], len(line["tasks"])) == (2 * (GROUPS + 3), GROUPS)
