"""The operator's decisions, from tables."""

from dataclasses import replace
from datetime import timedelta

import pytest

from rljob_api.launch import Result
from rljob_api.status import Alert, AttemptStatus, Checkpoints, Progress, RLJobStatus, Saved
from rljob_api.sync import DriverReport
from rljob_operator.reconcile.observed import Cause, DriverContact, Exit, ObservedPod
from tests.support import jobs
from tests.support.decisions import CLUSTER, NOW, PASSED, RESOLVED, RUNNING, attempt_pods, look, pod, said


def test_a_new_job_gets_a_preflight_and_nothing_else():
    decision = look(RLJobStatus())
    assert (decision.status.phase, decision.create, decision.status.summary.step) == ("Preflight", "preflight", "0/10")


def test_a_passed_preflight_fixes_its_findings_and_asks_for_the_cluster():
    decision = look(
        RLJobStatus(), [pod("preflight", image_digest="repo@sha256:1", **said(Result.DONE, resolved=RESOLVED))]
    )
    assert (decision.create, decision.status.phase) == ("cluster", "Starting")
    assert decision.status.resolved == RESOLVED.but(image="repo@sha256:1")
    assert (decision.delete, decision.status.restarts) == ((), 0)


@pytest.mark.parametrize(
    ("ending", "phase", "reason"),
    [
        (said(Result.REFUSED, "InvalidReward"), "Failed", "InvalidReward"),
        (said(Result.CRASHED, "HubUnreachable"), "Preflight", "HubUnreachable"),
        ({"exit": Exit(1, "Error", "python: No module named 'rljob')")}, "Failed", "WrongImage"),
        ({"exit": Exit(137, "OOMKilled")}, "Preflight", "OutOfMemory"),
        ({"running_since": NOW - timedelta(hours=2)}, "Preflight", "Stalled"),
    ],
)
def test_a_preflight_that_does_not_pass_never_gets_a_cluster(ending, phase, reason):
    decision = look(RLJobStatus(), [pod("preflight", **ending)])
    assert (decision.status.phase, decision.status.reason, decision.create, decision.status.restarts) == (
        phase,
        reason,
        None,
        0,
    )


def test_the_driver_waits_until_every_pod_has_a_node():
    stuck = {"scheduled": False, "running_since": None, "trouble": Cause("Unschedulable", "no GPU")}
    waiting = look(PASSED, attempt_pods(driver=None, trainer=stuck), [CLUSTER], now=NOW + timedelta(days=3))
    assert (waiting.create, waiting.status.phase, waiting.status.message) == (None, "Starting", "no GPU")
    assert look(PASSED, attempt_pods(driver=None, rollout=None), [CLUSTER]).create is None
    ready = look(waiting.status, attempt_pods(driver=None), [CLUSTER])
    assert (ready.create, ready.status.attempt.head_uid, ready.status.message) == ("driver", "head-1", None)


def test_a_cluster_that_kuberay_ignores_is_named():
    assert look(PASSED, [], [CLUSTER], now=NOW + timedelta(minutes=2)).status.reason == "KubeRayIdle"


def test_running_means_that_a_step_has_finished():
    def seen(report):
        return look(PASSED, attempt_pods(), [CLUSTER], contact=DriverContact("driver-1", report)).status

    loading = seen(DriverReport(activity="LoadingModel"))
    assert (loading.phase, loading.reason) == ("Starting", "LoadingModel")
    running = seen(DriverReport(running=True, progress=Progress(step=4, reward=0.12345)))
    assert (running.phase, running.reason, running.summary.step, running.summary.reward) == (
        "Running",
        None,
        "4/10",
        "0.123",
    )


def test_a_new_operator_changes_nothing_and_syncs():
    settled = look(RUNNING, attempt_pods(), [CLUSTER]).status
    decision = look(settled, attempt_pods(), [CLUSTER], now=NOW + timedelta(days=1))
    assert (decision.status, decision.sync_with.role, decision.create, decision.delete) == (settled, "driver", None, ())
    assert settled.phase == "Running"


def test_success_takes_the_cluster_away_and_keeps_the_driver():
    decision = look(
        RUNNING, attempt_pods(driver=said(Result.DONE, progress=Progress(step=10)), head={"deleted": True}), [CLUSTER]
    )
    assert (decision.status.phase, decision.status.step, decision.delete, decision.stop) == (
        "Succeeded",
        10,
        (CLUSTER,),
        (),
    )
    assert [each.type for each in decision.status.conditions if each.status == "True"] == ["Complete"]
    again = look(decision.status, now=NOW + timedelta(days=1))
    assert (again.status, again.create, again.wake_in) == (decision.status, None, None)


def test_success_is_not_believed_short_of_the_last_step():
    assert (
        look(RUNNING, attempt_pods(driver=said(Result.DONE, progress=Progress(step=9))), [CLUSTER]).status.phase
        != "Succeeded"
    )


LOST = said(Result.CRASHED, "WorkerLost")
GAVE_UP = said(Result.CRASHED, "NotHealed", message="Rollout 0 was killed.", pod="rollout")
PREEMPTED = {"deleted": True, "disruption": "preempted"}


@pytest.mark.parametrize(
    ("changes", "reason", "failures", "live_read"),
    [
        ({"driver": LOST}, "WorkerLost", 1, False),
        ({"driver": LOST, "trainer": {"exit": Exit(137, "OOMKilled"), "deleted": True}}, "OutOfMemory", 1, False),
        ({"driver": LOST, "trainer": {"deleted": True, "disruption": "preempted"}}, "Disrupted", 0, False),
        ({"driver": LOST, "inference": PREEMPTED | {"ended_at": NOW}}, "Disrupted", 0, False),
        ({"driver": GAVE_UP, "inference": PREEMPTED | {"ended_at": NOW - timedelta(days=1)}}, "NotHealed", 1, False),
        ({"driver": GAVE_UP, "rollout": {"exit": Exit(137, "OOMKilled")}}, "OutOfMemory", 1, False),
        ({"driver": {"exit": Exit(139, "Error", "Segmentation fault")}}, "PodFailed", 1, False),
        ({"head": {"deleted": True}}, "PodDeleted", 1, False),
        ({"head": {"uid": "a new head"}}, "PodDeleted", 1, True),
        ({"driver": None}, "PodDeleted", 1, True),
    ],
)
def test_a_lost_attempt_is_followed_by_another(changes, reason, failures, live_read):
    decision = look(RUNNING, attempt_pods(**changes), [CLUSTER])
    status = decision.status
    assert (status.phase, status.reason, status.attempt.failures, decision.rests_on_absence) == (
        "Restarting",
        reason,
        failures,
        live_read,
    )
    assert (status.attempt.number, status.restarts, status.step, decision.delete) == (2, 1, 3, (CLUSTER,))
    assert [each.role for each in decision.stop] == ([] if "driver" in changes else ["driver"])
    assert look(status).create is None
    later = look(status, now=status.attempt.not_before)
    assert (later.create, later.status.phase, later.status.reason) == ("cluster", "Restarting", reason)


def test_the_users_error_is_final_and_so_is_the_last_try():
    assert look(RUNNING, attempt_pods(driver=said(Result.FAILED)), [CLUSTER]).status.phase == "Failed"
    strict = jobs.spec(backoffLimit=0)
    assert look(RUNNING, attempt_pods(driver=LOST), [CLUSTER], spec=strict).status.phase == "Failed"
    evicted = attempt_pods(head={"deleted": True, "disruption": "drained"})
    assert look(RUNNING, evicted, [CLUSTER], spec=strict).status.phase == "Restarting"


@pytest.mark.parametrize(
    ("silent", "phase", "reason"),
    [(10, "Running", None), (100, "Running", "DriverUnreachable"), (1900, "Restarting", "DriverUnreachable")],
)
def test_a_silent_driver(silent, phase, reason):
    status = look(
        RUNNING, attempt_pods(), [CLUSTER], contact=DriverContact("driver-1", DriverReport(running=True), silent)
    ).status
    assert (status.phase, status.reason) == (phase, reason)


def test_old_drivers_are_bounded_and_a_stale_status_harms_no_newer_attempt():
    drivers = [pod("driver", number, **LOST) for number in range(1, 6)]
    assert {each.attempt for each in look(PASSED.but(attempt=AttemptStatus(number=6)), drivers).delete} == {1, 2}
    stale = look(PASSED, [pod("driver", 2)], [replace(CLUSTER, attempt=2)])
    assert (stale.delete, stale.stop) == ((), ())


def test_a_job_without_storage_says_that_nothing_is_saved():
    [condition] = look(RLJobStatus()).status.conditions
    assert (condition.type, condition.status) == ("Durable", "False")
    assert look(RLJobStatus(), claim="runs").status.conditions[0].status == "True"


@pytest.mark.parametrize(
    ("image", "image_id", "pinned"),
    [
        ("example.com/a:1", "example.com/a@sha256:ab", True),
        ("localhost/a:1", "docker.io/library/import-1@sha256:ab", False),
        ("localhost/a:1", "sha256:ab", False),
    ],
)
def test_only_a_digest_that_can_be_pulled_is_kept(image, image_id, pinned):
    body = {
        "metadata": {"name": "p", "uid": "u", "labels": {}},
        "spec": {"containers": []},
        "status": {"containerStatuses": [{"name": "main", "image": image, "imageID": image_id}]},
    }
    assert ObservedPod.of(body).image_digest == (image_id if pinned else None)


def test_a_pod_that_has_a_node_but_does_not_start():
    creating = {"creating_since": NOW, "running_since": None}
    assert (
        look(RLJobStatus(), [pod("preflight", **creating)], now=NOW + timedelta(minutes=2)).status.reason
        == "PodNotStarted"
    )
    pulling = look(PASSED, attempt_pods(driver=None, trainer=creating), [CLUSTER], now=NOW + timedelta(days=1))
    assert (pulling.create, pulling.status.phase, pulling.status.reason) == (None, "Starting", "PodNotStarted")
    stuck = look(PASSED, attempt_pods(driver=creating), [CLUSTER], now=NOW + timedelta(hours=1))
    assert (stuck.status.phase, CLUSTER in stuck.delete) == ("Restarting", True)


def test_an_eviction_that_the_pod_brought_on_itself_counts():
    message = "The node was low on resource: memory. Container main was using 9Gi, request is 1Gi, has larger consumption of memory."
    status = look(
        RUNNING, attempt_pods(trainer={"disruption": "low", "exit": Exit(137, "Evicted", message)}), [CLUSTER]
    ).status
    assert (status.reason, status.attempt.failures) == ("OutgrewNode", 1)


@pytest.mark.parametrize(("saved", "phase"), [(2, "Failed"), (3, "Restarting")])
def test_saved_progress_earns_the_budget_back(saved, phase):
    status = RUNNING.but(
        attempt=RUNNING.attempt.but(failures=3, from_step=2), checkpoint=Checkpoints(latest=Saved(step=saved, uri=""))
    )
    assert look(status, attempt_pods(driver=LOST), [CLUSTER]).status.phase == phase


@pytest.mark.parametrize("role", ["inference", "rollout"])
def test_a_lost_engine_or_worker_ends_only_an_attempt_that_is_starting(role):
    def seen(status, trouble=None, *more):
        report = DriverReport(running=status.phase == "Running", trouble=trouble)
        pods = (*attempt_pods(**{role: {"deleted": True, "disruption": "drained"}}), *more)
        return look(status, pods, [CLUSTER], contact=DriverContact("driver-1", report)).status

    def told(status):
        return status.phase, status.reason, [each.status for each in status.conditions if each.type == "Degraded"]

    mending = Alert(type="Degraded", reason="WorkerLost", message="It is being replaced.")
    assert told(degraded := seen(RUNNING, mending)) == ("Running", "WorkerLost", ["True"])
    stuck = pod(role, uid="new", trouble=Cause("Unschedulable", "no GPU"))
    assert told(seen(degraded, mending, stuck)) == ("Running", "Unschedulable", ["True"])
    killed = pod(role, name="hungry", uid="old", exit=Exit(137, "OOMKilled"))
    assert told(seen(degraded, mending, killed))[1] == "WorkerLost"
    assert f"spec.{role}.resources, or lower" in seen(degraded, mending.but(pod="hungry"), killed).message
    assert told(look(degraded, attempt_pods(driver=LOST), [CLUSTER]).status) == ("Restarting", "WorkerLost", ["False"])
    assert told(seen(degraded)) == ("Running", None, ["False"])
    assert told(seen(RUNNING.but(phase="Starting"))) == ("Restarting", "Disrupted", [])
