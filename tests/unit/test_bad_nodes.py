"""The operator's part when a node's hardware fails a job: it names the node, and keeps later attempts off it."""

from dataclasses import replace
from datetime import timedelta

import pytest

from rljob_api.outcome import AttemptResult
from rljob_api.status import MAX_BAD_NODES, AttemptStatus, BadNode, Phase, RLJobStatus
from rljob_operator.reconcile.cause import Cause
from rljob_operator.reconcile.events import events_for_change
from rljob_operator.reconcile.observed import ObservedPod
from rljob_operator.resources.affinity import REQUIRED
from tests.support import jobs
from tests.support.build_contexts import all_pods, build_context
from tests.support.decisions import CLUSTER, NOW, PASSED, RUNNING, attempt_pods, exited_with, pod, reconcile

TOMORROW = NOW + timedelta(days=1)
NO_NODE = Cause("Unschedulable", "No node can take the trainer pod: 0/1 nodes are available.")


def listed(*names):
    return [BadNode(name=name, message="ECC", attempt=1, until=TOMORROW) for name in names]


def after_blame(status, node="gpu-1", role="trainer", reason="BadNode", **spec):
    """Returns the status after the driver of `status` has blamed the pod of `role`, with the GPU pods on `node`."""
    driver = exited_with(AttemptResult.CRASHED, reason, message="Wrong product.", pod=role)
    pods = attempt_pods(driver=driver, trainer={"node": node}, inference={"node": node})
    status = status.updated(phase=Phase.RUNNING, attempt=RUNNING.attempt.updated(failures=status.attempt.failures))
    return reconcile(status, pods, [CLUSTER], spec=jobs.spec(**spec), claim="runs").status


def waiting(status, avoided, **observed):
    trainer = pod("trainer", scheduled=False, running_since=None, start_problem=NO_NODE, avoided_nodes=avoided)
    return reconcile(status, [pod("head"), trainer], [CLUSTER], **observed).status


@pytest.mark.parametrize("role", ["trainer", "inference"])
def test_the_node_is_named_in_the_status_and_an_event_and_the_retry_is_free(role):
    status = after_blame(RUNNING, role=role, backoffLimit=0)
    assert (status.phase, status.reason, status.attempt.failures) == (Phase.RESTARTING, "BadNode", 0)
    assert status.bad_nodes == [BadNode(name="gpu-1", message="Wrong product.", attempt=1, until=TOMORROW)]
    [event] = events_for_change(RUNNING, status)
    assert event.warning and event.reason == "BadNode" and "gpu-1" in event.message and "gpu-1" in status.message
    assert RLJobStatus.model_validate(status.to_json()).bad_nodes == status.bad_nodes


@pytest.mark.parametrize("changes", [{"role": "another-jobs-pod"}, {"role": None}, {"reason": "CollectivesFailed"}])
def test_no_node_is_blamed_without_a_verdict_on_a_pod_of_the_attempt(changes):
    status = after_blame(RUNNING, **changes)
    assert (status.bad_nodes, status.attempt.failures) == ([], 1)


def test_a_fault_that_follows_the_job_from_node_to_node_ends_it():
    status = RUNNING
    failures = []
    for number in range(5):
        status = after_blame(status, f"gpu-{number}", backoffLimit=1)
        failures.append(status.attempt.failures)
    assert failures[:4] == [0, 0, 0, 1]
    assert status.phase == Phase.FAILED and "in the job or in all nodes" in status.message


def test_the_list_is_bounded_and_blame_that_does_not_lengthen_it_counts():
    status = RUNNING
    for number in range(MAX_BAD_NODES + 1):
        assert status.attempt.failures == 0
        status = after_blame(status.updated(step=number), f"gpu-{number}")
    assert [node.name for node in status.bad_nodes] == [f"gpu-{number + 1}" for number in range(MAX_BAD_NODES)]
    assert status.attempt.failures == 1
    again = after_blame(RUNNING.updated(bad_nodes=listed("gpu-1")))
    assert (len(again.bad_nodes), again.attempt.failures) == (1, 1)


def test_a_job_that_no_other_node_can_take_says_why():
    status = waiting(PASSED.updated(bad_nodes=listed("gpu-1")), ("gpu-1",))
    assert status.reason == "Unschedulable"
    assert all(part in status.message for part in ("keeps off gpu-1", "forget-bad-nodes=", "0/1 nodes"))
    assert waiting(PASSED, ()).message == NO_NODE.message


@pytest.mark.parametrize("observed", [{"forget_nodes": "1"}, {"now": TOMORROW}], ids=["annotated", "expired"])
def test_a_waiting_job_starts_again_once_its_node_is_forgotten(observed):
    status = waiting(PASSED.updated(bad_nodes=listed("gpu-1")), ("gpu-1",), **observed)
    assert (status.bad_nodes, status.reason) == ([], "NodesForgotten")
    assert (status.attempt.number, status.attempt.failures) == (2, 0)


def test_the_annotation_clears_the_list_once_and_leaves_a_running_attempt_alone():
    pods = attempt_pods(trainer={"avoided_nodes": ("gpu-1",)})
    cleared = reconcile(RUNNING.updated(bad_nodes=listed("gpu-1")), pods, [CLUSTER], forget_nodes="1").status
    assert (cleared.bad_nodes, cleared.attempt.number) == ([], 1)
    blamed_again = cleared.updated(bad_nodes=listed("gpu-2"))
    assert reconcile(blamed_again, pods, [CLUSTER], forget_nodes="1").status.bad_nodes == listed("gpu-2")
    assert reconcile(blamed_again, pods, [CLUSTER], forget_nodes="2").status.bad_nodes == []


def test_the_list_outlasts_a_suspension():
    status = PASSED.updated(bad_nodes=listed("gpu-1"), attempt=AttemptStatus(number=2))
    suspended = reconcile(status, spec=jobs.spec(suspend=True)).status
    assert (suspended.phase, reconcile(suspended).status.bad_nodes) == (Phase.SUSPENDED, listed("gpu-1"))


def templates(affinity, bad_nodes=("a", "b")):
    """Returns each role's pod template, for a job whose pods have this affinity."""
    return all_pods(replace(build_context(pod={"template": {"spec": {"affinity": affinity}}}), bad_nodes=bad_nodes))


NOT_A, NOT_B, NOT_C = ({"key": "metadata.name", "operator": "NotIn", "values": [name]} for name in "abc")
POOL = {"matchExpressions": [{"key": "pool", "operator": "In", "values": ["h100"]}]}


@pytest.mark.parametrize(
    ("own_terms", "terms"),
    [
        (None, [{"matchFields": [NOT_A, NOT_B]}]),
        ([POOL], [POOL | {"matchFields": [NOT_A, NOT_B]}]),
        (
            [POOL, {"matchFields": [NOT_C]}],
            [POOL | {"matchFields": [NOT_A, NOT_B]}, {"matchFields": [NOT_C, NOT_A, NOT_B]}],
        ),
        ([{}, POOL], [{}, POOL | {"matchFields": [NOT_A, NOT_B]}]),
    ],
)
def test_the_nodes_are_excluded_within_the_users_own_affinity(own_terms, terms):
    preferred = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": POOL}]}
    required = {REQUIRED: {"nodeSelectorTerms": own_terms}} if own_terms else {}
    own = {"nodeAffinity": preferred | required, "podAntiAffinity": {}}
    avoiding = own | {"nodeAffinity": preferred | {REQUIRED: {"nodeSelectorTerms": terms}}}
    affinities = {role: template["spec"]["affinity"] for role, template in templates(own).items()}
    assert affinities == dict.fromkeys(affinities, own) | {"trainer": avoiding, "inference": avoiding}


@pytest.mark.parametrize("bad_nodes", [(), ("a", "b")])
def test_a_pod_shows_its_node_and_those_that_it_avoids(bad_nodes):
    body = templates(None, bad_nodes)["trainer"]
    assert ("affinity" in body["spec"]) == bool(bad_nodes)
    body["metadata"] |= {"name": "trainer", "uid": "1"}
    body["spec"]["nodeName"] = "c"
    assert (ObservedPod.of(body).node, ObservedPod.of(body).avoided_nodes) == ("c", bad_nodes)
