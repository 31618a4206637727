"""The operator's decisions to check, apply, refuse or roll back an edit."""

from dataclasses import replace
from datetime import timedelta

import pytest

from rljob_api.outcome import AttemptResult
from rljob_api.status import CheckpointRef, CheckpointStatus, Progress
from rljob_api.sync import DriverReport
from rljob_operator.reconcile import edits
from rljob_operator.reconcile.cause import Cause
from rljob_operator.reconcile.events import events_for_change
from rljob_operator.reconcile.observed import ContainerExit, DriverContact
from tests.support import jobs
from tests.support.decisions import CLUSTER, NOW, RESOLVED, RUNNING, attempt_pods, exited_with, pod, reconcile

OLD, NEW = jobs.spec(ttlSecondsAfterFinished=0), jobs.spec(steps=20, ttlSecondsAfterFinished=0)
ALIVE = DriverContact("driver-1", DriverReport(running=True))
SAVED = Progress(step=4, checkpoint=CheckpointStatus(latest=CheckpointRef(step=4, uri="")))
TYPO = Cause("InvalidSpec", "unknown field")
PASSED = pod("edit", 2, **exited_with(AttemptResult.DONE))


def running():
    return reconcile(RUNNING, attempt_pods(), [CLUSTER], spec=OLD, contact=ALIVE).status


def edited(status, *pods, spec=NEW, clusters=(), **seen):
    assert edits.protected_edition(status) == OLD.edition
    return reconcile(status, pods, clusters, spec=spec, accepted=OLD, **{"generation": 2, "edited": True} | seen)


def beside(status, *edit_pod, **seen):
    return edited(status, *attempt_pods(), *edit_pod, clusters=[CLUSTER], contact=ALIVE, **seen)


def is_undisturbed(decision):
    children = [child for child in (*decision.stop, *decision.delete_quickly, *decision.delete) if child.name != "edit"]
    return decision.status.phase == "Running" and not (decision.ask_to_stop or children or decision.delete_job)


def refusal(status):
    return next(
        (
            condition.reason
            for condition in status.conditions
            if (condition.type, condition.status) == ("EditRefused", "True")
        ),
        None,
    )


def in_preflight():
    stopping = beside(beside(running()).status, PASSED).status
    return edited(
        stopping, *attempt_pods(driver=exited_with(AttemptResult.STOPPED, progress=SAVED)), clusters=[CLUSTER]
    ).status


def test_the_job_is_stopped_only_once_the_edit_has_passed_its_check():
    asked = beside(running())
    assert is_undisturbed(asked) and asked.check_edit and asked.status.reason == "TryingEdit"
    waiting = beside(asked.status, pod("edit", 2))
    assert is_undisturbed(waiting) and not waiting.check_edit and waiting.status.summary.step == "3/10"
    passed = beside(waiting.status, PASSED)
    assert passed.ask_to_stop and passed.delete == (PASSED,)
    assert (in_preflight().phase, in_preflight().attempt.edition) == ("Preflight", NEW.edition)


@pytest.mark.parametrize(
    ("edit_pod", "seen", "reason"),
    [
        ([], {"edit_rejection": TYPO}, "InvalidSpec"),
        ([pod("edit", 2, **exited_with(AttemptResult.REFUSED, "DataNotFound"))], {}, "DataNotFound"),
        ([pod("edit", 2, exit=ContainerExit(1, "Error", "No module named 'rljob'"))], {}, "WrongImage"),
        ([pod("edit", 2, running_since=NOW - timedelta(hours=1))], {}, "Stalled"),
    ],
)
def test_a_bad_edit_leaves_the_job_running_and_says_why(edit_pod, seen, reason):
    before = beside(running()).status
    decision = beside(before, *edit_pod, **seen)
    status = decision.status
    assert is_undisturbed(decision) and (status.reason, refusal(status)) == ("EditRefused", reason)
    assert [event.reason for event in events_for_change(before, status)] == ["EditRefused"]
    again = beside(status, **seen)
    assert (again.status, again.check_edit) == (status, False)
    undone = reconcile(status, attempt_pods(), [CLUSTER], spec=OLD, contact=ALIVE).status
    assert (undone.reason, undone.edit, refusal(undone)) == (None, None, None)


def test_a_job_with_a_refused_edit_restarts_and_succeeds_as_it_was():
    refused = beside(running(), edit_rejection=TYPO).status
    lost = edited(
        refused, *attempt_pods(driver=exited_with(AttemptResult.CRASHED)), clusters=[CLUSTER], edit_rejection=TYPO
    ).status
    assert (lost.phase, lost.attempt.edition) == ("Restarting", OLD.edition)
    done = attempt_pods(driver=exited_with(AttemptResult.DONE, progress=Progress(step=10)))
    assert edited(refused, *done, clusters=[CLUSTER], edit_rejection=TYPO).status.phase == "Succeeded"


@pytest.mark.parametrize(
    ("cause", "is_taken"),
    [
        (Cause("ImagePullFailed", "The image typo cannot be pulled"), False),
        (Cause("Unschedulable", "1 node(s) didn't match Pod's node affinity/selector"), False),
        (Cause("Unschedulable", "1 node(s) didn't match pod affinity rules"), True),
        (Cause("Unschedulable", "node has pod using PersistentVolumeClaim with ReadWriteOncePod access mode"), True),
    ],
)
def test_a_check_that_cannot_start_is_skipped_only_if_the_job_itself_is_in_its_way(cause, is_taken):
    edit_pod, asked = pod("edit", 2, running_since=None, start_problem=cause, created=NOW), beside(running()).status
    assert is_undisturbed(beside(asked, edit_pod))
    decision = beside(asked, edit_pod, now=NOW + timedelta(seconds=30))
    assert decision.ask_to_stop == is_taken
    assert is_taken or (is_undisturbed(decision) and cause.message in decision.status.message)


def test_an_edit_that_fails_once_it_is_taken_is_taken_back():
    decision = edited(in_preflight(), pod("preflight", 2, **exited_with(AttemptResult.REFUSED, "InvalidReward")))
    status = decision.status
    assert (status.phase, refusal(status), decision.delete_job) == ("Restarting", "InvalidReward", False)
    assert (status.attempt.edition, status.resolved, status.completion_time) == (OLD.edition, RESOLVED, None)
    assert not [condition for condition in status.conditions if condition.type == "Failed"]
    assert edited(status).create == "cluster"


def test_an_edit_whose_image_never_comes_is_taken_back():
    stuck = pod("preflight", 2, running_since=None, start_problem=Cause("ImagePullFailed", "No such image."))
    waiting = edited(in_preflight(), stuck).status
    assert refusal(edited(waiting, stuck, now=NOW + timedelta(minutes=1)).status) is None
    assert refusal(edited(waiting, stuck, now=NOW + timedelta(minutes=3)).status) == "ImagePullFailed"


def test_a_second_edit_keeps_the_way_back_and_a_trained_step_ends_it():
    second = edited(in_preflight(), spec=jobs.spec(steps=30), generation=3).status
    assert (second.attempt.edition, second.edit.fallback.edition) == (jobs.spec(steps=30).edition, OLD.edition)
    started = edited(in_preflight(), pod("preflight", 2, **exited_with(AttemptResult.DONE, resolved=RESOLVED))).status
    started = started.updated(attempt=started.attempt.updated(number=1))
    assert beside(started).status.edit is None


def test_a_succeeded_job_stays_so_after_a_bad_extension():
    done = exited_with(AttemptResult.DONE, progress=Progress(step=10, export="there"))
    succeeded = reconcile(running(), attempt_pods(driver=done), [CLUSTER], spec=OLD).status
    refused = edited(succeeded, edit_rejection=TYPO).status
    assert (refused.phase, refusal(refused)) == ("Succeeded", "InvalidSpec")
    extended = edited(succeeded).status
    assert extended.phase == "Preflight"
    back = edited(extended, pod("preflight", 2, **exited_with(AttemptResult.REFUSED))).status
    assert (back.phase, back.export) == ("Succeeded", "there")
    assert edited(back, edited=False).status.phase == "Succeeded"


@pytest.mark.parametrize(
    ("why", "reason"),
    [("didn't match Pod's node affinity/selector", "Unschedulable"), ("Insufficient nvidia.com/gpu", None)],
)
def test_an_edit_whose_workers_find_no_node_is_taken_back_unless_they_wait_for_gpus(why, reason):
    status = edited(in_preflight(), pod("preflight", 2, **exited_with(AttemptResult.DONE, resolved=RESOLVED))).status
    stuck = pod("trainer", 2, scheduled=False, running_since=None, start_problem=Cause("Unschedulable", why))
    for minutes in (0, 16):
        now = NOW + timedelta(minutes=minutes)
        status = edited(status, stuck, clusters=[replace(CLUSTER, attempt=2)], now=now).status
    assert refusal(status) == reason


@pytest.mark.parametrize("result", [AttemptResult.DONE, AttemptResult.FAILED])
def test_an_edit_counts_even_if_the_job_ends_during_its_check(result):
    ending = attempt_pods(driver=exited_with(result, progress=Progress(step=10)))
    ended = edited(beside(running()).status, *ending, clusters=[CLUSTER], edited=False)
    assert (ended.status.finished, ended.delete_job, ended.wake_in) == (True, False, 0)
    accepted = OLD if edits.protected_edition(ended.status) else None
    assert reconcile(ended.status, spec=NEW, accepted=accepted, generation=2).status.phase == "Preflight"
