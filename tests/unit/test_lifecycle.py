"""Suspending, editing, deadlines and expiry, as the operator decides them."""

from datetime import timedelta

import pytest

from rljob_api.outcome import AttemptResult
from rljob_api.status import Alert, CheckpointRef, CheckpointStatus, Progress, ResolvedLora, RLJobStatus
from rljob_api.sync import DriverReport
from rljob_operator.reconcile.observed import DriverContact
from tests.support import jobs
from tests.support.decisions import CLUSTER, NOW, RESOLVED, RUNNING, attempt_pods, exited_with, pod, reconcile

SUSPENDED, LONGER = jobs.spec(suspend=True), jobs.spec(steps=20)
ALIVE = DriverContact("driver-1", DriverReport(running=True))
STOPPED = exited_with(
    AttemptResult.STOPPED, progress=Progress(step=4, checkpoint=CheckpointStatus(latest=CheckpointRef(step=4, uri="")))
)


def running():
    return reconcile(RUNNING, attempt_pods(), [CLUSTER], contact=ALIVE).status


def finished(result, spec=None):
    return reconcile(
        running(), attempt_pods(driver=exited_with(result, progress=Progress(step=10))), [CLUSTER], spec=spec
    )


def holds(status):
    return [condition.type for condition in status.conditions if condition.status == "True"]


def test_suspending_saves_first_then_frees_everything_and_resumes_at_no_cost():
    saving = reconcile(running(), attempt_pods(), [CLUSTER], spec=SUSPENDED, contact=ALIVE)
    assert (saving.ask_to_stop, saving.status.reason, saving.delete, saving.stop) == (True, "Stopping", (), ())

    freed = reconcile(saving.status, attempt_pods(driver=STOPPED), [CLUSTER], spec=SUSPENDED)
    assert (freed.status.phase, freed.delete, freed.create) == ("Suspended", (CLUSTER,), None)
    assert (holds(freed.status), freed.status.message[:16]) == (["Suspended"], "Step 4 is saved.")
    later = NOW + timedelta(days=1)
    assert reconcile(freed.status, spec=SUSPENDED, now=later).status == freed.status

    resumed = reconcile(freed.status, now=later)
    assert (resumed.create, resumed.status.phase, holds(resumed.status)) == ("cluster", "Starting", [])
    assert (resumed.status.attempt.number, resumed.status.attempt.failures, resumed.status.start_time) == (2, 0, later)


def test_a_job_that_has_trained_nothing_is_suspended_at_once():
    assert (reconcile(RLJobStatus(), spec=SUSPENDED).create, reconcile(RLJobStatus(), spec=SUSPENDED).status.phase) == (
        None,
        "Suspended",
    )
    starting = reconcile(running().updated(phase="Starting"), attempt_pods(), [CLUSTER], spec=SUSPENDED)
    assert (starting.status.phase, starting.delete, starting.stop[0].role) == ("Suspended", (CLUSTER,), "driver")


def test_a_driver_that_dies_while_it_saves_leaves_the_job_suspended():
    status = reconcile(
        running(), attempt_pods(driver=exited_with(AttemptResult.CRASHED)), [CLUSTER], spec=SUSPENDED
    ).status
    assert (status.phase, status.restarts, status.attempt.number) == ("Suspended", 1, 2)


def test_a_suspension_that_is_taken_back_too_late_costs_no_retry():
    status = reconcile(running(), attempt_pods(driver=STOPPED), [CLUSTER], spec=jobs.spec(backoffLimit=0)).status
    assert (status.phase, status.attempt.failures) == ("Restarting", 0)


def test_an_edit_is_saved_for_checked_and_then_run():
    assert reconcile(running(), attempt_pods(), [CLUSTER], spec=LONGER, contact=ALIVE).ask_to_stop
    halted = reconcile(running(), attempt_pods(driver=STOPPED), [CLUSTER], spec=LONGER)
    assert (halted.status.phase, halted.status.summary.step, halted.delete) == ("Preflight", "4/20", (CLUSTER,))
    first = pod("preflight", **exited_with(AttemptResult.DONE, resolved=RESOLVED))
    checking = reconcile(halted.status, [first], spec=LONGER)
    assert checking.create == "preflight"
    again = reconcile(
        checking.status, [first, pod("preflight", 2, **exited_with(AttemptResult.DONE, resolved=RESOLVED))], spec=LONGER
    )
    assert (again.create, again.status.attempt.number, again.status.restarts) == ("cluster", 2, 1)


def test_an_edit_for_the_operator_alone_disturbs_nothing():
    spec = jobs.spec(backoffLimit=9, activeDeadlineSeconds=999, ttlSecondsAfterFinished=5)
    decision = reconcile(running(), attempt_pods(), [CLUSTER], spec=spec, contact=ALIVE, edited=True)
    assert (decision.status, decision.ask_to_stop) == (running(), False)


@pytest.mark.parametrize(
    ("result", "spec", "edited", "phase"),
    [
        (AttemptResult.DONE, LONGER, True, "Preflight"),
        (AttemptResult.DONE, jobs.spec(trainer={"replicas": 2}), True, "Succeeded"),
        (AttemptResult.DONE, SUSPENDED, True, "Succeeded"),
        (AttemptResult.FAILED, jobs.spec(trainer={"replicas": 2}), True, "Preflight"),
        (AttemptResult.FAILED, jobs.spec(ttlSecondsAfterFinished=99), True, "Failed"),
        # The chart's defaults have changed, and the ConfigMap with the old ones was deleted.
        (AttemptResult.FAILED, jobs.spec(pod={"image": "newer"}), False, "Failed"),
    ],
)
def test_a_finished_job_goes_on_only_for_an_edit_that_can_help(result, spec, edited, phase):
    status = reconcile(finished(result).status, spec=spec, edited=edited).status
    assert status.phase == phase
    assert bool(holds(status)) == bool(status.completion_time) == status.finished


def test_the_deadline():
    spec = jobs.spec(activeDeadlineSeconds=100)
    early, late = (
        reconcile(running(), attempt_pods(), [CLUSTER], NOW + timedelta(seconds=seconds), spec, contact=ALIVE)
        for seconds in (95, 100)
    )
    assert (early.status.phase, early.wake_in) == ("Running", 5)
    assert (late.status.phase, late.status.reason, late.delete) == ("Failed", "DeadlineExceeded", (CLUSTER,))
    for deadline, phase in ((100, "Failed"), (500, "Preflight"), (None, "Preflight")):
        assert reconcile(late.status, spec=jobs.spec(activeDeadlineSeconds=deadline), edited=True).status.phase == phase
    paused = jobs.spec(activeDeadlineSeconds=100, suspend=True)
    assert (
        reconcile(reconcile(RLJobStatus(), spec=paused).status, spec=paused, now=NOW + timedelta(days=1)).status.phase
        == "Suspended"
    )


@pytest.mark.parametrize("result", [AttemptResult.DONE, AttemptResult.FAILED])
def test_expiry(result):
    spec = jobs.spec(ttlSecondsAfterFinished=60)
    ended = finished(result, spec)
    assert (ended.delete_job, ended.wake_in) == (False, 60)
    assert reconcile(ended.status, spec=spec, now=NOW + timedelta(seconds=60)).delete_job
    assert not reconcile(running(), attempt_pods(), [CLUSTER], NOW + timedelta(days=1), spec).delete_job


def test_the_drivers_alerts_become_conditions_and_it_can_set_no_other():
    alerts = [Alert(type=kind, reason="Because", message="m") for kind in ("HighMismatch", "Complete")]
    raised = reconcile(
        running(),
        attempt_pods(),
        [CLUSTER],
        contact=DriverContact("driver-1", DriverReport(running=True, alerts=alerts)),
    )
    assert holds(raised.status) == ["HighMismatch"]
    assert holds(reconcile(raised.status, attempt_pods(), [CLUSTER], contact=ALIVE).status) == []


@pytest.mark.parametrize(
    ("was_merged", "merge", "phase"),
    [
        (False, False, "Succeeded"),
        (False, True, "Preflight"),
        (True, True, "Succeeded"),
        (True, False, "Preflight"),
        (None, False, "Succeeded"),
        (None, True, "Preflight"),
    ],
)
def test_a_succeeded_job_runs_again_only_if_an_edit_changes_its_export(was_merged, merge, phase):
    lora = None if was_merged is None else ResolvedLora(target_modules=["q_proj"], merge=was_merged)
    status = finished(AttemptResult.DONE).status.updated(resolved=RESOLVED.updated(lora=lora), export="pvc://a/export")
    spec = jobs.spec(model={"name": "m", "lora": {"merge": merge}}, backoffLimit=9)
    assert reconcile(status, spec=spec).status.phase == "Succeeded"

    edited = reconcile(status, spec=spec, edited=True).status
    assert edited.phase == phase
    assert [attempt.reason for attempt in edited.history] == (["Edited"] if phase == "Preflight" else [])
