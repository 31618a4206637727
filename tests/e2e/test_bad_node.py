"""A node whose device computes wrongly, on the real scheduler."""

import pytest

from tests.support import jobs
from tests.support.bad_devices import break_device
from tests.support.cluster import RELEASE
from tests.support.runs import until

ON_LINUX = {"matchExpressions": [{"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]}]}
ON_THIS_NODE = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["onenode"]}]}


@pytest.mark.long
def test_a_job_keeps_off_a_bad_node_says_why_it_waits_and_goes_on_after_the_repair(onenode_cluster, namespace):
    pod, repair = break_device(onenode_cluster, namespace)
    terms = {"nodeSelectorTerms": [ON_LINUX, ON_THIS_NODE]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
    pod["template"] = {"spec": {"affinity": affinity}}
    spec = {
        "steps": 1,
        "environments": jobs.CARTPOLE["environments"],
        "evaluation": {"episodes": 0},
        "trainer": {"pod": pod},
        "backoffLimit": 0,
    }
    namespace.apply(jobs.manifest(spec, "pole"))

    namespace.wait("pole", lambda row: row["REASON"] == "BadNode")
    onenode_cluster.run("kubectl", "delete", "pod", "-n", RELEASE, "--all", "--wait=false")
    namespace.wait("pole", lambda row: row["REASON"] == "Unschedulable")
    status = namespace.status("pole")
    [node] = status["badNodes"]
    assert node["name"] == "onenode" and "computed a matrix product" in node["message"]
    assert "keeps off onenode" in status["message"] and "node affinity" in status["message"]
    assert "The node onenode is at fault" in status["history"][0]["message"]
    assert "BadNode" in namespace.events("pole")

    repair()
    namespace.kubectl("annotate", "rljob", "pole", "rljob.dev/forget-bad-nodes=1")
    until(lambda: "badNodes" not in namespace.status("pole"), "the list to be cleared")
    namespace.wait("pole", lambda row: row["PHASE"] == "Succeeded")
    assert [ended["reason"] for ended in namespace.status("pole")["history"]] == ["BadNode", "NodesForgotten"]
