"""Evictions and sidecars, as the operator decides on them."""

from dataclasses import replace
from datetime import timedelta

import pytest

from rljob_api.outcome import AttemptResult
from rljob_api.status import AttemptStatus, CheckpointRef, CheckpointStatus, Progress, RLJobStatus
from rljob_api.sync import DriverReport
from rljob_operator.reconcile.observed import ContainerExit, DriverContact
from tests.support.decisions import CLUSTER, NOW, RESOLVED, RUNNING, attempt_pods, exited_with, pod, reconcile

EVICTED = {"deleted": True, "disruption": "drained", "ends_by": NOW + timedelta(seconds=120)}


def saved(step):
    return Progress(step=step, checkpoint=CheckpointStatus(latest=CheckpointRef(step=step, uri="")))


@pytest.mark.parametrize("role", ["driver", "head", "trainer"])
def test_an_attempt_gets_the_grace_period_in_which_to_save(role):
    pods = attempt_pods(**{role: EVICTED})
    waiting = reconcile(RUNNING, pods, [CLUSTER])
    assert (waiting.evict, waiting.sync_with.role, waiting.status.reason) == (True, "driver", "Evicting")
    assert (waiting.delete, waiting.stop, waiting.wake_in) == ((), (), 120)

    ended = exited_with(AttemptResult.CRASHED, "Terminated", progress=saved(3))
    pods_after = [
        replace(observed, **ended, ends_by=None) if observed.role == "driver" else observed for observed in pods
    ]
    status = reconcile(waiting.status, pods_after, [CLUSTER]).status
    assert (status.reason, status.attempt.from_step, status.attempt.saves_early) == ("Disrupted", 3, False)

    silent = reconcile(waiting.status, pods, [CLUSTER], NOW + timedelta(seconds=121)).status
    assert (silent.reason, silent.attempt.failures, silent.attempt.saves_early) == ("Disrupted", 0, True)


def test_nothing_is_waited_for_once_a_trainer_has_ended():
    pods = attempt_pods(driver=EVICTED, trainer={"exit": ContainerExit(137, "Error"), "disruption": "drained"})
    assert reconcile(RUNNING, pods, [CLUSTER]).status.phase == "Restarting"


def test_an_evicted_engine_brings_a_save_and_no_restart():
    decision = reconcile(RUNNING, attempt_pods(inference=EVICTED), [CLUSTER])
    assert (decision.status.phase, decision.evict, decision.save_for) == ("Running", False, ("inference-1",))


def test_evictions_without_progress_show_until_a_step_is_saved():
    def often(status):
        return [condition.status for condition in status.conditions if condition.type == "EvictedOften"]

    def running_after(status):
        attempt = RUNNING.attempt.updated(evictions=status.attempt.evictions)
        return status.updated(phase="Running", attempt=attempt)

    status, gone = RUNNING, attempt_pods(head={"deleted": True, "disruption": "preempted"})
    for expected in ([], ["True"]):
        status = reconcile(running_after(status), gone, [CLUSTER]).status
        assert often(status) == expected
    contact = DriverContact("driver-1", DriverReport(running=True, progress=saved(4)))
    assert often(reconcile(running_after(status), attempt_pods(), [CLUSTER], contact=contact).status) == ["False"]


def test_a_pod_that_only_its_sidecar_keeps_running_is_ended():
    preflight = pod("preflight", lingers=True, **exited_with(AttemptResult.DONE, resolved=RESOLVED))
    assert reconcile(RLJobStatus(), [preflight]).stop == (preflight,)
    pods = attempt_pods(driver=exited_with(AttemptResult.DONE, progress=Progress(step=10)) | {"lingers": True})
    assert set(reconcile(RUNNING, pods, [CLUSTER]).delete_quickly) == set(pods)


def test_rays_pods_keep_their_grace_while_the_driver_may_still_save():
    assert reconcile(RUNNING, attempt_pods(head={"deleted": True}), [CLUSTER]).delete_quickly == ()


def test_a_job_in_a_used_folder_takes_the_next_attempts_number():
    preflight = pod("preflight", **exited_with(AttemptResult.DONE, resolved=RESOLVED, last_attempt=6))
    assert reconcile(RLJobStatus(attempt=AttemptStatus()), [preflight]).status.attempt.number == 7
