"""Jobs in the real Kueue."""

import json

import pytest

from tests.support import entrypoints, jobs
from tests.support.bad_devices import break_device
from tests.support.cached_models import WEIGHTS, hub_spec
from tests.support.runs import until

pytestmark = pytest.mark.long
KUEUE = "kueue.x-k8s.io"
STEP_IN_SANDBOX = """
from rljob import client

def step(count):
    with client.sandbox("localhost/busybox:1") as box:
        assert box.run("echo $((6 * 7))").output == "42\\n"
        box.run("sleep 3")
"""


def kueue(kind, name, **fields):
    return {"apiVersion": f"{KUEUE}/v1beta2", "kind": kind, "metadata": {"name": name}, **fields}


@pytest.fixture
def make_queue(onenode_cluster, namespace):
    def make(name, cpu):
        quotas = [{"name": "cpu", "nominalQuota": cpu}, {"name": "memory", "nominalQuota": "100Gi"}]
        group = {"coveredResources": ["cpu", "memory"], "flavors": [{"name": "linux", "resources": quotas}]}
        spec = {
            "namespaceSelector": {},
            "resourceGroups": [group],
            "preemption": {"withinClusterQueue": "LowerPriority"},
        }
        flavor = kueue("ResourceFlavor", "linux", spec={"nodeLabels": {"kubernetes.io/os": "linux"}})
        until(lambda: not namespace.apply(flavor, check=False).returncode, "Kueue's webhook", 120, pause=1)
        onenode_cluster.apply(
            kueue("ClusterQueue", namespace.name, spec=spec), kueue("WorkloadPriorityClass", "urgent", value=9)
        )
        namespace.apply(kueue("LocalQueue", name, spec={"clusterQueue": namespace.name}))

    onenode_cluster.install_kueue()
    return make


def test_jobs_take_turns_and_a_preempted_one_resumes_before_a_later_one(namespace, make_queue, tmp_path):
    def submit(name, labels=None, **changes):
        labels = json.dumps({f"{KUEUE}/queue-name": "team"} | (labels or {}))
        namespace.submit(entrypoints.counter(tmp_path, name, **changes), f"--set=metadata.labels={labels}")

    def alone(name):
        """A condition for that job, which also sees that no two have a driver."""

        def check(row):
            drivers = [pod for pod in namespace.items("pods", role="driver") if pod["status"]["phase"] == "Running"]
            assert row["PHASE"] != "Running" or [pod["metadata"]["labels"]["rljob.dev/job"] for pod in drivers] in (
                [name],
                [],
            )
            return row["PHASE"] == "Succeeded"

        return check

    make_queue("team", "500m")  # A job has three pods of 100m. Without its driver's, two would fit.
    submit("first", steps=60, backoffLimit=0)
    namespace.wait("first", lambda row: row["PHASE"] == "Running")
    submit("second", steps=3, activeDeadlineSeconds=100)
    row = namespace.wait("second", lambda row: "insufficient unused quota for cpu" in row["MESSAGE"])[-1]
    assert (row["PHASE"], row["REASON"]) == ("Queued", "WaitingForQuota")
    assert [pod["metadata"]["labels"]["rljob.dev/role"] for pod in namespace.items("pods", "second")] == ["preflight"]
    print(namespace.kubectl("get", "rljobs").stdout)

    (cluster,) = namespace.items("rayclusters", "first")
    submit("urgent", {f"{KUEUE}/priority-class": "urgent"}, steps=3)
    namespace.wait("first", lambda row: row["PHASE"] == "Queued")
    saved = namespace.status("first")["checkpoint"]["latest"]["step"]
    namespace.wait("urgent", alone("urgent"))
    namespace.wait("first", lambda row: row["PHASE"] == "Running")
    assert namespace.items("rayclusters", "first")[0]["metadata"]["uid"] == cluster["metadata"]["uid"]
    assert namespace.row("second")["PHASE"] == "Queued"
    namespace.wait("first", alone("first"))
    status = namespace.status("first")
    assert (status["step"], status["reward"], [ended["reason"] for ended in status["history"]]) == (
        60,
        6,
        ["Preempted"],
    )
    log = namespace.rljob("logs", "first").stdout
    assert int(log.partition("Counting from ")[2].split()[0]) >= saved > 0
    namespace.wait("second", alone("second"))
    print(namespace.kubectl("get", "rljobs").stdout, namespace.events("first"))


def test_in_a_default_queue_the_driver_and_sandboxes_are_admitted_with_the_cluster(namespace, make_queue, tmp_path):
    namespace.cluster.enforce_policies()
    make_queue("default", "550m")  # With three sandboxes it would not fit.
    namespace.submit(
        entrypoints.counter(tmp_path, pace=STEP_IN_SANDBOX, steps=3, entrypoint={"sandbox": {}}, sandboxes={"max": 3})
    )
    assert (
        "cpu"
        in namespace.wait("test", lambda row: row["PHASE"] == "Queued" and "quota" in row["MESSAGE"])[-1]["MESSAGE"]
    )
    assert not namespace.items("pods", role="trainer")
    namespace.kubectl("patch", "rljob", "test", "--type=merge", "-p", '{"spec": {"sandboxes": {"max": 2}}}')
    namespace.wait("test", lambda row: row["PHASE"] == "Running")
    (sandbox, *_) = until(lambda: namespace.items("pods", role="sandbox"), "a sandbox", 60)
    for pod in (sandbox, *namespace.items("pods", role="driver")):
        assert pod["spec"]["nodeSelector"] == {"kubernetes.io/os": "linux"}
        assert "finalizers" not in pod["metadata"] and f"{KUEUE}/managed" not in pod["metadata"]["labels"]
    namespace.wait("test", lambda row: row["PHASE"] == "Succeeded")
    until(
        lambda: not namespace.items("rayclusters") and not namespace.items("pods", role="head"), "the cluster to go", 90
    )
    assert "Step 3" in namespace.kubectl("logs", "-l", "rljob.dev/role=driver", "--tail=-1").stdout
    namespace.kubectl("delete", "rljob", "test")
    until(lambda: not namespace.items("pods,workloads"), "all to go", 90, pause=1)


def test_where_kueue_counts_no_placeholder_the_driver_queues_itself_and_sandboxes_are_refused(
    namespace, make_queue, tmp_path
):
    """A Kueue that clamps a group to its maxReplicas sees no replicas, so the test sets those."""

    def submit(name, **changes):
        labels = json.dumps({f"{KUEUE}/queue-name": "team"})
        namespace.submit(entrypoints.counter(tmp_path, name, steps=3, **changes), f"--set=metadata.labels={labels}")
        (cluster,) = until(lambda: namespace.items("rayclusters", name), "its cluster", 180, pause=1)
        groups = enumerate(cluster["spec"]["workerGroupSpecs"])
        patch = [
            {"op": "replace", "path": f"/spec/workerGroupSpecs/{index}/replicas", "value": 0}
            for index, group in groups
            if not group["maxReplicas"]
        ]
        namespace.kubectl("patch", "raycluster", cluster["metadata"]["name"], "--type=json", "-p", json.dumps(patch))

    make_queue("team", "250m")  # The head and the trainer fit, and the driver does not.
    submit("plain")
    assert "driver" in namespace.wait("plain", lambda row: row["REASON"] == "Gated", 180)[-1]["MESSAGE"]
    make_queue("team", "300m")
    namespace.wait("plain", lambda row: row["PHASE"] == "Succeeded")

    namespace.cluster.enforce_policies()
    submit("boxed", pace=STEP_IN_SANDBOX, entrypoint={"sandbox": {}}, sandboxes={"max": 3})
    assert namespace.wait("boxed", lambda row: row["PHASE"] == "Failed", 120)[-1]["REASON"] == "QuotaNotCounted"


def test_a_model_is_downloaded_before_the_wait_for_quota_and_a_bad_node_is_avoided_after_it(
    onenode_cluster, namespace, make_queue, tiny_spec, hub
):
    make_queue("default", "150m")  # One pod fits at a time, and the cluster does not.
    onenode_cluster.claim_of_size(namespace.name, "1T", "runs", "ReadWriteMany")
    pod, repair = break_device(onenode_cluster, namespace)
    spec = hub_spec(tiny_spec, hub, storage={"claimName": "runs"}, trainer={"pod": pod}, backoffLimit=0)
    namespace.apply(jobs.manifest(spec, "tiny"))
    until(lambda: namespace.items("rayclusters"), "its cluster", 600, pause=1)
    namespace.wait("tiny", lambda row: row["REASON"] == "WaitingForQuota")
    assert hub.downloads()[WEIGHTS] == 1 and not namespace.items("pods", role="trainer")

    make_queue("default", "2")
    namespace.wait("tiny", lambda row: row["REASON"] == "Unschedulable" and "keeps off onenode" in row["MESSAGE"])
    repair()
    namespace.kubectl("annotate", "rljob", "tiny", "rljob.dev/forget-bad-nodes=1")
    namespace.wait("tiny", lambda row: row["PHASE"] == "Succeeded")
    assert [ended["reason"] for ended in namespace.status("tiny")["history"]] == ["BadNode", "NodesForgotten"]
    assert hub.downloads()[WEIGHTS] == 1
