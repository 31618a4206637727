"""Table-driven tests of `decide`, the operator's pure reconcile function."""

from dataclasses import replace
from datetime import timedelta

import pytest

from rljob_api.outcome import AttemptResult
from rljob_api.reasons import Reason
from rljob_api.status import Alert, AttemptStatus, CheckpointRef, CheckpointStatus, Progress, RLJobStatus
from rljob_api.sync import DriverReport
from rljob_operator.reconcile.cause import Cause
from rljob_operator.reconcile.events import events_for_change
from rljob_operator.reconcile.observed import ContainerExit, DriverContact, ObservedPod
from tests.support import jobs
from tests.support.decisions import CLUSTER, NOW, PASSED, RESOLVED, RUNNING, attempt_pods, exited_with, pod, reconcile


def test_a_new_job_gets_a_preflight_and_nothing_else():
    decision = reconcile(RLJobStatus())
    assert (decision.status.phase, decision.create, decision.status.summary.step) == ("Preflight", "preflight", "0/10")


def test_a_passed_preflight_stores_its_results_and_creates_the_cluster():
    decision = reconcile(
        RLJobStatus(),
        [pod("preflight", image_digest="repo@sha256:1", **exited_with(AttemptResult.DONE, resolved=RESOLVED))],
    )
    assert (decision.create, decision.status.phase) == ("cluster", "Starting")
    assert decision.status.resolved == RESOLVED.updated(image="repo@sha256:1")
    assert (decision.delete, decision.status.restarts) == ((), 0)


@pytest.mark.parametrize(
    ("pod_state", "phase", "reason"),
    [
        (exited_with(AttemptResult.REFUSED, "InvalidReward"), "Failed", "InvalidReward"),
        (exited_with(AttemptResult.CRASHED, "HubUnreachable"), "Preflight", "HubUnreachable"),
        ({"exit": ContainerExit(1, "Error", "python: No module named 'rljob')")}, "Failed", "WrongImage"),
        ({"exit": ContainerExit(137, "OOMKilled")}, "Preflight", "OutOfMemory"),
        ({"running_since": NOW - timedelta(hours=2)}, "Preflight", "Stalled"),
    ],
)
def test_a_preflight_that_does_not_pass_never_gets_a_cluster(pod_state, phase, reason):
    decision = reconcile(RLJobStatus(), [pod("preflight", **pod_state)])
    assert (decision.status.phase, decision.status.reason, decision.create, decision.status.restarts) == (
        phase,
        reason,
        None,
        0,
    )


def test_the_driver_waits_until_every_pod_has_a_node():
    stuck = {"scheduled": False, "running_since": None, "start_problem": Cause(Reason.UNSCHEDULABLE, "no GPU")}
    waiting = reconcile(PASSED, attempt_pods(driver=None, trainer=stuck), [CLUSTER], now=NOW + timedelta(days=3))
    assert (waiting.create, waiting.status.phase, waiting.status.message) == (None, "Starting", "no GPU")
    assert reconcile(PASSED, attempt_pods(driver=None, rollout=None), [CLUSTER]).create is None
    ready = reconcile(waiting.status, attempt_pods(driver=None), [CLUSTER])
    assert (ready.create, ready.status.attempt.head_uid, ready.status.message) == ("driver", "head-1", None)


def test_a_cluster_that_kuberay_ignores_is_reported():
    assert reconcile(PASSED, [], [CLUSTER], now=NOW + timedelta(minutes=2)).status.reason == "KubeRayIdle"


def test_running_means_that_a_step_has_finished():
    def status_after(report):
        return reconcile(PASSED, attempt_pods(), [CLUSTER], contact=DriverContact("driver-1", report)).status

    loading = status_after(DriverReport(activity="LoadingModel"))
    assert (loading.phase, loading.reason) == ("Starting", "LoadingModel")
    running = status_after(DriverReport(running=True, progress=Progress(step=4, reward=0.12345)))
    assert (running.phase, running.reason, running.summary.step, running.summary.reward) == (
        "Running",
        None,
        "4/10",
        "0.123",
    )


def test_a_restarted_operator_changes_nothing_and_polls_the_driver():
    settled = reconcile(RUNNING, attempt_pods(), [CLUSTER]).status
    decision = reconcile(settled, attempt_pods(), [CLUSTER], now=NOW + timedelta(days=1))
    assert (decision.status, decision.sync_with.role, decision.create, decision.delete) == (settled, "driver", None, ())
    assert settled.phase == "Running"


def test_success_deletes_the_cluster_and_keeps_the_driver_pod():
    decision = reconcile(
        RUNNING,
        attempt_pods(driver=exited_with(AttemptResult.DONE, progress=Progress(step=10)), head={"deleted": True}),
        [CLUSTER],
    )
    assert (decision.status.phase, decision.status.step, decision.delete, decision.stop) == (
        "Succeeded",
        10,
        (CLUSTER,),
        (),
    )
    assert [condition.type for condition in decision.status.conditions if condition.status == "True"] == ["Complete"]
    again = reconcile(decision.status, now=NOW + timedelta(days=1))
    assert (again.status, again.create, again.wake_in) == (decision.status, None, None)


def test_a_driver_that_reports_success_before_the_last_step_does_not_succeed():
    assert (
        reconcile(
            RUNNING, attempt_pods(driver=exited_with(AttemptResult.DONE, progress=Progress(step=9))), [CLUSTER]
        ).status.phase
        != "Succeeded"
    )


WORKER_LOST = exited_with(AttemptResult.CRASHED, "WorkerLost")
NOT_HEALED = exited_with(AttemptResult.CRASHED, "NotHealed", message="Rollout 0 was killed.", pod="rollout")
PREEMPTED = {"deleted": True, "disruption": "preempted"}


@pytest.mark.parametrize(
    ("changes", "reason", "failures", "live_read"),
    [
        ({"driver": WORKER_LOST}, "WorkerLost", 1, False),
        (
            {"driver": WORKER_LOST, "trainer": {"exit": ContainerExit(137, "OOMKilled"), "deleted": True}},
            "OutOfMemory",
            1,
            False,
        ),
        ({"driver": WORKER_LOST, "trainer": {"deleted": True, "disruption": "preempted"}}, "Disrupted", 0, False),
        ({"driver": WORKER_LOST, "inference": PREEMPTED | {"ended_at": NOW}}, "Disrupted", 0, False),
        ({"driver": NOT_HEALED, "inference": PREEMPTED | {"ended_at": NOW - timedelta(days=1)}}, "NotHealed", 1, False),
        ({"driver": NOT_HEALED, "rollout": {"exit": ContainerExit(137, "OOMKilled")}}, "OutOfMemory", 1, False),
        ({"driver": {"exit": ContainerExit(139, "Error", "Segmentation fault")}}, "PodFailed", 1, False),
        ({"head": {"deleted": True}}, "PodDeleted", 1, False),
        ({"head": {"uid": "a new head"}}, "PodDeleted", 1, True),
        ({"driver": None}, "PodDeleted", 1, True),
    ],
)
def test_a_failed_attempt_is_followed_by_another(changes, reason, failures, live_read):
    decision = reconcile(RUNNING, attempt_pods(**changes), [CLUSTER])
    status = decision.status
    assert (status.phase, status.reason, status.attempt.failures, decision.needs_live_read) == (
        "Restarting",
        reason,
        failures,
        live_read,
    )
    assert (status.attempt.number, status.restarts, status.step, decision.delete) == (2, 1, 3, (CLUSTER,))
    assert [stopped.role for stopped in decision.stop] == ([] if "driver" in changes else ["driver"])
    assert reconcile(status).create is None
    later = reconcile(status, now=status.attempt.not_before)
    assert (later.create, later.status.phase, later.status.reason) == ("cluster", "Restarting", reason)


# The termination message and the sync report of a release from before Outcome.pod and Alert.pod, as it encodes them.
OLD_OUTCOME = (
    '{"version":1,"result":"Crashed","reason":"WorkerLost",'
    '"message":"Rollout worker 0 was killed, has crashed, or cannot be reached.","progress":{"step":3,"lastStepTime":"2026-01-01T00:00:00Z"}}'
)
OLD_REPORT = (
    '{"revision":7,"activity":"Sampling","running":true,"progress":{"step":3,"lastStepTime":"2026-01-01T00:00:00Z"},"alerts":[],'
    '"trouble":{"type":"Degraded","reason":"WorkerLost","message":"Rollout worker 0 is being replaced."}}'
)
# This pod was lost before the last step finished, so only its name in a `pod` field can tie it to a failure.
OOM_KILLED_EARLIER = {
    "name": "demo-rollout-x7",
    "exit": ContainerExit(137, "OOMKilled"),
    "ended_at": NOW - timedelta(days=1),
}


@pytest.mark.parametrize(
    ("rollout", "reason"),
    [({}, "WorkerLost"), (OOM_KILLED_EARLIER, "WorkerLost"), (OOM_KILLED_EARLIER | {"ended_at": NOW}, "OutOfMemory")],
    ids=["no pod lost", "pod lost before the last step", "pod lost since the last step"],
)
def test_an_older_driver_that_sends_no_pod_field_is_restarted_when_it_fails(rollout, reason):
    contact = DriverContact("driver-1", DriverReport.model_validate_json(OLD_REPORT))
    degraded = reconcile(RUNNING, attempt_pods(rollout=rollout), [CLUSTER], contact=contact).status
    assert (degraded.phase, degraded.reason) == ("Running", "WorkerLost")

    crashed = {"exit": ContainerExit(1, "Error", OLD_OUTCOME), "running_since": None}
    status = reconcile(degraded, attempt_pods(driver=crashed, rollout=rollout), [CLUSTER]).status
    assert (status.phase, status.reason, status.restarts, status.attempt.number) == ("Restarting", reason, 1, 2)
    assert reconcile(status, now=status.attempt.not_before).create == "cluster"


@pytest.mark.parametrize(("named_pod", "reason"), [(None, "WorkerLost"), ("demo-rollout-x7", "OutOfMemory")])
def test_a_pod_is_blamed_by_the_pod_field_and_never_by_its_name_in_the_message(named_pod, reason):
    fields = {"message": "The worker in demo-rollout-x7 was lost.", "pod": named_pod}
    report = DriverReport(running=True, trouble=Alert(type="Degraded", reason="WorkerLost", **fields))
    pods = attempt_pods(rollout=OOM_KILLED_EARLIER)
    degraded = reconcile(RUNNING, pods, [CLUSTER], contact=DriverContact("driver-1", report)).status
    assert (degraded.phase, degraded.reason) == ("Running", reason)

    pods = attempt_pods(driver=exited_with(AttemptResult.CRASHED, "WorkerLost", **fields), rollout=OOM_KILLED_EARLIER)
    restarting = reconcile(RUNNING, pods, [CLUSTER]).status
    assert (restarting.phase, restarting.reason) == ("Restarting", reason)


UNKNOWN_REASON = "FromANewerRelease"


@pytest.mark.parametrize(("result", "phase"), [(AttemptResult.CRASHED, "Restarting"), (AttemptResult.FAILED, "Failed")])
def test_an_unknown_reason_in_an_outcome_reaches_the_status_and_the_event(result, phase):
    pods = attempt_pods(driver=exited_with(result, UNKNOWN_REASON, message="Something new."))
    status = reconcile(RUNNING, pods, [CLUSTER]).status
    stored = RLJobStatus.model_validate_json(status.model_dump_json())
    assert (stored.phase, stored.reason, stored.message) == (phase, UNKNOWN_REASON, "Something new.")
    assert events_for_change(RUNNING, status)[0].reason == UNKNOWN_REASON
    if phase == "Restarting":
        assert reconcile(stored, now=stored.attempt.not_before).status.reason == UNKNOWN_REASON


@pytest.mark.parametrize(
    ("status", "report"),
    [
        (PASSED, DriverReport(activity=UNKNOWN_REASON)),
        (RUNNING, DriverReport(running=True, trouble=Alert(type="Degraded", reason=UNKNOWN_REASON, message="New."))),
    ],
    ids=["activity", "alert"],
)
def test_an_unknown_reason_in_a_report_reaches_the_status(status, report):
    decision = reconcile(status, attempt_pods(), [CLUSTER], contact=DriverContact("driver-1", report))
    assert decision.status.to_json()["reason"] == UNKNOWN_REASON


def test_a_user_error_or_the_backoff_limit_fails_the_job_but_an_eviction_does_not():
    assert (
        reconcile(RUNNING, attempt_pods(driver=exited_with(AttemptResult.FAILED)), [CLUSTER]).status.phase == "Failed"
    )
    no_retries = jobs.spec(backoffLimit=0)
    assert reconcile(RUNNING, attempt_pods(driver=WORKER_LOST), [CLUSTER], spec=no_retries).status.phase == "Failed"
    evicted = attempt_pods(head={"deleted": True, "disruption": "drained"})
    assert reconcile(RUNNING, evicted, [CLUSTER], spec=no_retries).status.phase == "Restarting"


@pytest.mark.parametrize(
    ("silent", "phase", "reason"),
    [(10, "Running", None), (100, "Running", "DriverUnreachable"), (1900, "Restarting", "DriverUnreachable")],
)
def test_a_silent_driver_is_first_reported_and_then_restarted(silent, phase, reason):
    status = reconcile(
        RUNNING, attempt_pods(), [CLUSTER], contact=DriverContact("driver-1", DriverReport(running=True), silent)
    ).status
    assert (status.phase, status.reason) == (phase, reason)


def test_only_the_newest_driver_pods_are_kept_and_a_stale_status_ends_no_newer_attempt():
    drivers = [pod("driver", number, **WORKER_LOST) for number in range(1, 6)]
    deleted = reconcile(PASSED.updated(attempt=AttemptStatus(number=6)), drivers).delete
    assert {driver.attempt for driver in deleted} == {1, 2}
    stale = reconcile(PASSED, [pod("driver", 2)], [replace(CLUSTER, attempt=2)])
    assert (stale.delete, stale.stop) == ((), ())


def test_a_job_without_storage_says_that_nothing_is_saved():
    [condition] = reconcile(RLJobStatus()).status.conditions
    assert (condition.type, condition.status) == ("Durable", "False")
    assert reconcile(RLJobStatus(), claim="runs").status.conditions[0].status == "True"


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
        reconcile(RLJobStatus(), [pod("preflight", **creating)], now=NOW + timedelta(minutes=2)).status.reason
        == "PodNotStarted"
    )
    pulling = reconcile(PASSED, attempt_pods(driver=None, trainer=creating), [CLUSTER], now=NOW + timedelta(days=1))
    assert (pulling.create, pulling.status.phase, pulling.status.reason) == (None, "Starting", "PodNotStarted")
    stuck = reconcile(PASSED, attempt_pods(driver=creating), [CLUSTER], now=NOW + timedelta(hours=1))
    assert (stuck.status.phase, CLUSTER in stuck.delete) == ("Restarting", True)


def test_an_eviction_for_using_more_than_requested_counts_as_a_failure():
    message = "The node was low on resource: memory. Container main was using 9Gi, request is 1Gi, has larger consumption of memory."
    status = reconcile(
        RUNNING, attempt_pods(trainer={"disruption": "low", "exit": ContainerExit(137, "Evicted", message)}), [CLUSTER]
    ).status
    assert (status.reason, status.attempt.failures) == ("OutgrewNode", 1)


@pytest.mark.parametrize(("saved", "phase"), [(2, "Failed"), (3, "Restarting")])
def test_a_new_checkpoint_resets_the_failure_count(saved, phase):
    status = RUNNING.updated(
        attempt=RUNNING.attempt.updated(failures=3, from_step=2),
        checkpoint=CheckpointStatus(latest=CheckpointRef(step=saved, uri="")),
    )
    assert reconcile(status, attempt_pods(driver=WORKER_LOST), [CLUSTER]).status.phase == phase


@pytest.mark.parametrize(
    ("role", "advice"),
    [
        ("inference", "spec.inference.resources, or lower"),
        ("rollout", "spec.rollout.resources, or lower"),
        ("reward", "its entry of spec.rewardModels"),
        ("teacher", "spec.teacher"),
    ],
)
def test_a_lost_engine_or_worker_ends_only_an_attempt_that_is_starting(role, advice):
    def next_status(status, alert=None, *extra_pods):
        report = DriverReport(running=status.phase == "Running", trouble=alert)
        pods = (*attempt_pods(**{role: None}), pod(role, deleted=True, disruption="drained"), *extra_pods)
        return reconcile(status, pods, [CLUSTER], contact=DriverContact("driver-1", report)).status

    def summarize(status):
        degraded_states = [condition.status for condition in status.conditions if condition.type == "Degraded"]
        return status.phase, status.reason, degraded_states

    worker_lost = Alert(type="Degraded", reason="WorkerLost", message="It is being replaced.")
    degraded = next_status(RUNNING, worker_lost)
    assert summarize(degraded) == ("Running", "WorkerLost", ["True"])
    stuck = pod(role, uid="new", start_problem=Cause(Reason.UNSCHEDULABLE, "no GPU"))
    assert summarize(next_status(degraded, worker_lost, stuck)) == ("Running", "Unschedulable", ["True"])
    killed = pod(role, name="hungry", uid="old", exit=ContainerExit(137, "OOMKilled"))
    assert summarize(next_status(degraded, worker_lost, killed))[1] == "WorkerLost"
    assert advice in next_status(degraded, worker_lost.updated(pod="hungry"), killed).message
    assert summarize(reconcile(degraded, attempt_pods(driver=WORKER_LOST), [CLUSTER]).status) == (
        "Restarting",
        "WorkerLost",
        ["False"],
    )
    assert summarize(next_status(degraded)) == ("Running", None, ["False"])
    assert summarize(next_status(RUNNING.updated(phase="Starting"))) == ("Restarting", "Disrupted", [])
