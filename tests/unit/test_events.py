"""What the operator tells of a job beside its phase: Events, earlier attempts and GPU-hours."""

from datetime import timedelta

from rljob_api.outcome import AttemptResult
from rljob_api.status import Alert, Progress, RLJobStatus
from rljob_api.sync import DriverReport
from rljob_operator.names import JobRef
from rljob_operator.reconcile.cause import Cause
from rljob_operator.reconcile.events import events_for_change
from rljob_operator.reconcile.observed import ContainerExit, DriverContact, ObservedPod
from rljob_operator.resources.events import build_event
from tests.support import jobs
from tests.support.decisions import CLUSTER, NOW, RESOLVED, RUNNING, attempt_pods, exited_with, pod, reconcile

NO_NODE = Cause("Unschedulable", "No node can take it.")
FLAT = Alert(type="FlatReward", reason="NoSignal", message="It is flat.")


class Story:
    def __init__(self, status):
        self.status, self.names = status, []

    def then(self, *seen, **more):
        """The reasons of the Events that follow, a warning's with a mark."""
        old, self.status = self.status, reconcile(self.status, *seen, **more).status
        found = events_for_change(old, self.status)
        self.names += [
            build_event(JobRef("team", "job", "uid"), self.status, event, NOW)["metadata"]["name"] for event in found
        ]
        assert all(event.message for event in found)
        return [event.reason + "!" * event.warning for event in found]


def reporting(step, **fields):
    return DriverContact("driver-1", DriverReport(running=step > 0, progress=Progress(step=step), **fields))


def test_each_transition_is_told_once_and_nothing_else_is():
    story, pods = Story(RLJobStatus()), attempt_pods()
    assert story.then() == ["Preflight", "Ephemeral!"]
    assert story.then([pod("preflight")]) == []
    assert story.then([pod("preflight", **exited_with(AttemptResult.DONE, resolved=RESOLVED))]) == ["Starting"]
    assert story.then(attempt_pods(driver=None, trainer={"start_problem": NO_NODE}), [CLUSTER]) == ["Unschedulable!"]
    reworded = Cause("Unschedulable", "Nor can the new one.")
    assert story.then(attempt_pods(driver=None, trainer={"start_problem": reworded}), [CLUSTER]) == []
    assert story.then(attempt_pods(driver=None), [CLUSTER]) == []
    assert story.then(pods, [CLUSTER], contact=reporting(0, activity="LoadingModel")) == []
    assert story.then(pods, [CLUSTER], contact=reporting(1)) == ["Running"]
    assert story.then(pods, [CLUSTER], contact=reporting(2)) == []
    assert story.then(pods, [CLUSTER], contact=reporting(3, alerts=[FLAT])) == ["FlatReward!"]
    assert story.then(pods, [CLUSTER], contact=reporting(4, alerts=[FLAT])) == []
    lost = Alert(type="Degraded", reason="WorkerLost", message="Engine 0 is gone.")
    assert story.then(pods, [CLUSTER], contact=reporting(5, trouble=lost)) == ["WorkerLost!", "Recovered"]
    assert story.then(pods, [CLUSTER], contact=reporting(5)) == ["Recovered"]
    assert story.then(attempt_pods(head={"deleted": True, "disruption": "Preempted."}), [CLUSTER]) == ["Disrupted!"]
    assert story.then(now=NOW + timedelta(minutes=1)) == []
    assert story.then(spec=jobs.spec(suspend=True)) == ["Suspended"]
    assert story.then(spec=jobs.spec(suspend=True)) == []
    assert story.then() == ["Starting"]
    assert len(set(story.names)) == len(story.names)


def test_a_cause_that_comes_and_goes_while_the_job_is_stuck_has_one_name():
    story = Story(RUNNING.updated(phase="Starting", attempt=RUNNING.attempt.updated(pod_uid=None, head_uid=None)))
    for problem in (NO_NODE, None, NO_NODE):
        story.then(attempt_pods(driver=None, trainer={"start_problem": problem}), [CLUSTER], claim="runs")
    assert (len(story.names), len(set(story.names))) == (2, 1)


def test_a_failure_and_the_edit_that_fixes_it_are_reported_and_kept():
    story = Story(reconcile(RUNNING, attempt_pods(), [CLUSTER], contact=reporting(3)).status)
    assert story.then(
        attempt_pods(driver=exited_with(AttemptResult.FAILED, "Diverged", message="NaN.")), [CLUSTER]
    ) == ["Diverged!"]
    assert story.then(spec=jobs.spec(steps=20), edited=True) == ["Edited"]
    assert [(ended.attempt, ended.step, ended.reason, ended.message) for ended in story.status.history] == [
        (1, 3, "Diverged", "NaN.")
    ]


def test_only_the_last_endings_are_kept():
    status = RLJobStatus()
    for number in range(1, 9):
        taken = pod("preflight", number, deleted=True, disruption="x" * 5000)
        status = reconcile(status, [taken], now=NOW + timedelta(hours=number)).status
    assert [(ended.attempt, ended.stage, len(ended.message)) for ended in status.history] == [
        (number, "preflight", 300) for number in range(4, 9)
    ]


def test_gpu_hours_count_pods_that_have_a_node_and_time_alone_writes_nothing():
    def at(hours, status, step=3, **changes):
        pods = attempt_pods(**{"trainer": {"gpus": 8}, "inference": {"gpus": 2}} | changes)
        foreign = ObservedPod("other", "other", "trainer", 1, "another cluster", gpus=64)
        return reconcile(
            status, [*pods, foreign], [CLUSTER], NOW + timedelta(hours=hours), contact=reporting(step)
        ).status

    first = at(0, RUNNING, inference={"gpus": 2, "scheduled": False})
    whole = at(1, first)
    assert at(2, whole) == whole
    stepped = at(3, whole, step=4)
    failed = at(
        4, stepped, driver=exited_with(AttemptResult.FAILED), inference={"gpus": 2, "exit": ContainerExit(1, "Error")}
    )
    assert [(snapshot.usage.gpus, snapshot.usage.gpu_hours) for snapshot in (first, whole, stepped, failed)] == [
        (8, 0),
        (10, 8),
        (10, 28),
        (0, 38),
    ]
    assert at(9, failed) == failed
    assert reconcile(RUNNING, attempt_pods(), [CLUSTER]).status.usage is None
