"""Waiting in Kueue, its preemptions, and GPUs that are held in vain."""

from dataclasses import replace
from datetime import timedelta

import pytest

from rljob_api.outcome import AttemptResult
from rljob_api.status import Phase, QueueAdmission
from rljob_operator.reconcile.cause import Cause
from rljob_operator.reconcile.events import events_for_change
from rljob_operator.reconcile.observed import ContainerExit
from tests.support import jobs
from tests.support.decisions import CLUSTER, NOW, PASSED, RUNNING, attempt_pods, exited_with, reconcile

WAITING = replace(CLUSTER, queue="team", suspended=True)
ADMITTED = replace(CLUSTER, queue="team", generation=2)
IN_QUEUE = RUNNING.updated(attempt=RUNNING.attempt.updated(admission=QueueAdmission(time=NOW, generation=2)))
LATER = NOW + timedelta(days=1)
PODS = tuple(replace(pod, created=NOW) for pod in attempt_pods())
DRIVER = PODS[-1]


def test_a_job_waits_with_kueues_reason_and_against_no_deadline():
    spec = jobs.spec(activeDeadlineSeconds=60)
    made = reconcile(PASSED, queue="team", spec=spec)
    assert (made.status.phase, made.create) == (Phase.QUEUED, "cluster")
    assert [(event.reason, event.warning) for event in events_for_change(PASSED, made.status)][:1] == [
        ("WaitingForQuota", False)
    ]
    waits = reconcile(made.status, [], [WAITING], LATER, spec, hints={"cluster": "2 more GPUs needed"}).status
    assert (waits.phase, waits.message) == (Phase.QUEUED, "In the queue team. 2 more GPUs needed")
    assert (
        reconcile(waits, [], [WAITING], LATER + timedelta(days=1), spec, hints={"cluster": "2 more GPUs needed"}).status
        == waits
    )
    starts = reconcile(waits, [], [ADMITTED], LATER, spec).status
    assert (starts.phase, starts.reason, starts.start_time) == (Phase.STARTING, "WaitingForPods", LATER)


@pytest.mark.parametrize(
    ("pods", "cluster"),
    [
        pytest.param(PODS, replace(WAITING, generation=3), id="seen at once"),
        pytest.param([DRIVER], replace(ADMITTED, generation=4), id="seen after it was admitted again"),
        pytest.param(
            [replace(DRIVER, **exited_with(AttemptResult.CRASHED))], replace(WAITING, generation=3), id="after a crash"
        ),
    ],
)
def test_a_preemption_is_free_and_keeps_the_cluster(pods, cluster):
    decision = reconcile(IN_QUEUE, pods, [cluster], spec=jobs.spec(backoffLimit=0))
    status = decision.status
    assert (status.reason, status.attempt.number, status.attempt.failures) == ("Preempted", 2, 0)
    assert cluster not in decision.delete and decision.needs_live_read


def test_the_next_attempt_joins_the_kept_clusters_new_pods_and_any_other_loss_deletes_it():
    status = reconcile(IN_QUEUE, PODS, [replace(WAITING, generation=3)]).status
    old = [replace(pod, deleted=True) for pod in PODS]
    assert reconcile(status, old, [replace(WAITING, generation=3)], LATER).status.phase == Phase.QUEUED
    new = [replace(pod, uid=f"new-{pod.role}", created=LATER) for pod in PODS[:-1]]
    again = replace(ADMITTED, generation=4)
    decision = reconcile(status, old + new, [again], LATER)
    assert (decision.create, decision.head.uid, decision.delete) == ("driver", "new-head", ())
    broken = [replace(new[0], exit=ContainerExit(137, "OOMKilled")), *new[1:]]
    lost = reconcile(decision.status, old + broken, [again], LATER)
    assert (lost.status.reason, lost.delete, lost.status.attempt.kept_cluster) == ("OutOfMemory", (again,), None)


def test_a_queued_jobs_lost_pod_is_blamed_only_after_a_live_read_and_a_final_verdict_stands():
    decision = reconcile(IN_QUEUE, attempt_pods(head={"deleted": True}), [ADMITTED])
    assert (decision.status.reason, decision.needs_live_read) == ("PodDeleted", True)
    failed = attempt_pods(driver=exited_with(AttemptResult.FAILED, "Diverged"))
    assert reconcile(IN_QUEUE, failed, [replace(WAITING, generation=3)]).status.phase == Phase.FAILED


NO_NODE = {"scheduled": False, "running_since": None, "start_problem": Cause("Unschedulable", "No node.")}
HOLDING = {"gpus": 8, "scheduled_since": NOW}


PULLING = {"creating_since": NOW, "running_since": None}


@pytest.mark.parametrize(
    ("changes", "obstacle", "since", "minutes", "released"),
    [
        ({"trainer": HOLDING, "inference": NO_NODE}, None, 0, 14, False),
        ({"trainer": HOLDING, "inference": NO_NODE}, None, 0, 16, True),
        ({"trainer": HOLDING}, Cause("Forbidden", "exceeded quota"), 0, 16, True),
        ({"trainer": NO_NODE | {"gpus": 8}, "inference": {"scheduled_since": NOW}}, None, 0, 999, False),
        pytest.param({"trainer": HOLDING, "inference": NO_NODE}, None, 16, 17, False, id="after a long pull"),
        pytest.param({"trainer": HOLDING, "inference": NO_NODE}, None, 16, 32, True, id="long after it"),
        pytest.param({"trainer": HOLDING | PULLING}, None, 0, 44, False, id="pulling"),
        pytest.param({"trainer": HOLDING | PULLING}, None, 0, 46, True, id="stuck creating"),
    ],
)
def test_gpus_are_held_only_so_long_while_another_pod_waits(changes, obstacle, since, minutes, released):
    pods, spec = attempt_pods(driver=None, **changes), jobs.spec(backoffLimit=0)
    waiting = reconcile(PASSED, pods, [CLUSTER], NOW + timedelta(minutes=since), spec, obstacle=obstacle).status
    now = NOW + timedelta(minutes=minutes)
    decision = reconcile(waiting, pods, [CLUSTER], now, spec, obstacle=obstacle)
    assert (decision.status.reason == "GpusReleased", CLUSTER in decision.delete) == (released, released)
    assert not decision.status.finished
    assert decision.status.attempt.not_before == (now + timedelta(minutes=1) if released else None)


@pytest.mark.parametrize(
    ("stuck", "hint", "trainer", "keeps_mount"),
    [
        ("trainer", "Unable to attach or mount volumes", {}, False),
        ("trainer", "Unable to attach or mount volumes", {"mountStorage": True}, True),
        ("inference", "Unable to attach or mount volumes", {}, True),
        pytest.param("trainer", None, {}, True, id="a slow pull"),
    ],
)
def test_after_a_trainer_pod_could_not_start_the_next_attempt_does_without_the_claim(stuck, hint, trainer, keeps_mount):
    pods = attempt_pods(driver=None, **{"trainer": HOLDING, stuck: HOLDING | PULLING})
    spec = jobs.spec(trainer=trainer)
    hints = {f"{stuck}-1": hint} if hint else {}
    passed = PASSED.updated(resolved=PASSED.resolved.updated(ranks_use_storage=True))
    waiting = reconcile(passed, pods, [CLUSTER], NOW, spec, hints=hints).status
    assert waiting.resolved.ranks_use_storage
    released = reconcile(waiting, pods, [CLUSTER], NOW + timedelta(minutes=46), spec, hints=hints).status
    assert (released.reason, released.resolved.ranks_use_storage) == ("GpusReleased", keeps_mount)


def test_sandboxes_that_kueue_does_not_count_are_refused_before_the_job_has_waited():
    uncounted = {"cluster": frozenset({"driver", "sandbox"})}
    assert reconcile(PASSED, [], [WAITING], uncounted=uncounted).status.reason == "QuotaNotCounted"
    assert reconcile(PASSED, [], [WAITING], uncounted={"cluster": frozenset({"driver"})}).status.phase == Phase.QUEUED
