"""A node whose device computes wrongly, on the real scheduler."""

import pytest

from tests.support import jobs
from tests.support.cluster import RELEASE, claim_mounts
from tests.support.runs import until

# Python runs this module as it starts. In Ray's workers, it makes every matrix product wrong.
MISCOUNT = """
import sys

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    import torch

    multiply = torch.mm
    torch.mm = lambda left, right: multiply(left, right) + 1
"""
ON_LINUX = {"matchExpressions": [{"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]}]}
ON_THIS_NODE = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["onenode"]}]}


@pytest.mark.long
def test_a_job_keeps_off_a_bad_node_says_why_it_waits_and_goes_on_after_the_repair(onenode_cluster, namespace):
    faults = onenode_cluster.folder / f"{namespace.name}-faults"
    faults.mkdir()
    (faults / "sitecustomize.py").write_text(MISCOUNT)
    onenode_cluster.share(namespace.name, "faults", faults)
    terms = {"nodeSelectorTerms": [ON_LINUX, ON_THIS_NODE]}
    pod = claim_mounts({"faults": "/faults"}) | {
        "env": [{"name": "PYTHONPATH", "value": "/faults"}],
        "template": {"spec": {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}}},
    }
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

    (faults / "sitecustomize.py").unlink()
    namespace.kubectl("annotate", "rljob", "pole", "rljob.dev/forget-bad-nodes=1")
    until(lambda: "badNodes" not in namespace.status("pole"), "the list to be cleared")
    namespace.wait("pole", lambda row: row["PHASE"] == "Succeeded")
    assert [ended["reason"] for ended in namespace.status("pole")["history"]] == ["BadNode", "NodesForgotten"]
