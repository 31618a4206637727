"""Jobs in namespaces and clusters that are set up as shared ones are."""

import os

import pytest
import yaml

from tests.support import hollow_model, jobs, needs
from tests.support.runs import until

DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
QUIET = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def shared(name):
    return list(yaml.safe_load_all(needs.shared(f"inputs/cluster/{name}.yaml").read_text()))


def used(namespace):
    return namespace.items("resourcequotas")[0].get("status", {}).get("used")


def test_a_waiting_job_is_charged_for_its_claim_once(namespace):
    namespace.kubectl("create", "quota", "team", "--hard=pods=0,requests.storage=250Gi,count/configmaps=9")
    before = until(lambda: used(namespace), "the quota to count", 60)
    namespace.apply(jobs.manifest(jobs.SMALLEST | {"storage": {"size": "100Gi"}}))
    namespace.wait("test", lambda row: "exceeded quota" in row["MESSAGE"], 60)
    for limit in range(4, 9):  # The operator tries again at each reconcile.
        namespace.patch("test", backoffLimit=limit)
    after = used(namespace)
    assert int(after["requests.storage"].removesuffix("Gi")) - int(before["requests.storage"].removesuffix("Gi")) == 100
    assert int(after["count/configmaps"]) - int(before["count/configmaps"]) == 1


@pytest.fixture
def without_default_class(onenode_cluster):
    onenode_cluster.run("kubectl", "annotate", "storageclass", "folders", f"{DEFAULT_CLASS}-")
    yield
    onenode_cluster.run("kubectl", "annotate", "storageclass", "folders", f"{DEFAULT_CLASS}=true")


@pytest.mark.long
def test_a_job_waits_for_a_default_class_and_then_runs_as_any_user_within_the_namespaces_limits(
    namespace, without_default_class, tmp_path
):
    namespace.apply(*shared("limitrange"))
    namespace.kubectl("create", "quota", "team", "--hard=limits.cpu=16,limits.memory=32Gi")
    namespace.apply(*shared("no-storage-class"))
    row = namespace.wait("nodefault", lambda row: row["REASON"] == "NoStorage", 60)[-1]
    assert (row["PHASE"], namespace.items("pods")) == ("Pending", []) and "default StorageClass" in row["MESSAGE"]

    namespace.apply(jobs.manifest(jobs.SMALLEST | {"suspend": True}, "fixed"))
    namespace.wait("fixed", lambda row: row["REASON"] == "NoStorage", 60)
    namespace.patch("fixed", storage={"claimName": "runs"})
    assert namespace.row("fixed")["PHASE"] == "Suspended"

    beta = "storageclass.beta.kubernetes.io/is-default-class"
    namespace.cluster.run("kubectl", "annotate", "storageclass", "folders", f"{beta}=true")
    namespace.wait("nodefault", lambda row: row["PHASE"] == "Succeeded", 400)
    namespace.cluster.run("kubectl", "annotate", "storageclass", "folders", f"{beta}-")
    assert "The trained model is in" in namespace.rljob("download", "nodefault", "--output", tmp_path / "copy").stdout


@pytest.mark.long
def test_a_job_that_a_limit_range_cannot_admit_waits_until_that_is_gone(namespace):
    (limits,) = shared("limitrange")
    limits["spec"]["limits"][0]["max"] = {"memory": "512Mi"}
    namespace.apply(limits)
    namespace.apply(jobs.manifest(jobs.SMALLEST))
    assert namespace.wait("test", lambda row: "LimitRange usual" in row["MESSAGE"], 60)[-1]["PHASE"] == "Preflight"
    namespace.kubectl("delete", "limitrange", "usual")
    until(lambda: namespace.items("pods", "test"), "the preflight", 60, pause=1)


@pytest.mark.long
def test_sidecars_end_with_their_pods_and_do_not_cut_the_outcome_short(onenode_cluster, namespace):
    volume, claim, job = shared("sidecar")
    (folder := onenode_cluster.folder / f"{namespace.name}-rwop").mkdir()
    folder.chmod(0o777)
    volume["spec"]["hostPath"]["path"] = str(folder)
    # With these, each container's termination message is cut to under 500 bytes.
    inits = [
        {"name": f"init-{number}", "image": "localhost/busybox:1", "command": ["true"], "securityContext": QUIET}
        for number in range(24)
    ]
    job["spec"]["driver"]["pod"]["template"]["spec"]["initContainers"] = inits
    for body in (volume, claim, job):
        namespace.apply(body)
    namespace.wait("rwop", lambda row: row["PHASE"] == "Succeeded", 500)
    assert namespace.status("rwop")["export"] and list(folder.glob("*/export/*"))
    until(lambda: all(pod["status"]["phase"] != "Running" for pod in namespace.items("pods")), "its pods", 40, pause=1)
    assert "Step 10/10" in (log := namespace.rljob("logs", "rwop").stdout) and '"version"' not in log


@pytest.mark.long
def test_a_large_models_claim_follows_the_estimate(onenode_cluster, namespace, tiny_spec, tiny_model, tmp_path):
    """Its code is uploaded, and must reach the larger claim too."""
    tiny_spec["model"]["name"] = hollow_model.PATH
    tiny_spec["pod"] = hollow_model.share(onenode_cluster, namespace, tiny_model)
    onenode_cluster.offer_volume(f"{namespace.name}-small", "20Gi", "20g")
    onenode_cluster.offer_volume(f"{namespace.name}-large", "1Ti", "1t")
    (tmp_path / "code").mkdir()
    (tmp_path / "code/ballast.bin").write_bytes(os.urandom(1_500_000))
    changes = {"code": {"path": "code"}, "trainer": {"gpus": 8}, "inference": {"engine": "transformers"}}
    assert namespace.submit(jobs.write(tmp_path, tiny_spec | changes)).stdout.count("Uploading") == 2
    namespace.wait("test", lambda row: row["REASON"] == "Unschedulable", 120)
    (claim,) = namespace.items("pvc", "test")
    checkpoint_gib = 12 * namespace.status("test")["resolved"]["trainedParameters"] / 2**30
    assert 75 < checkpoint_gib < int(claim["spec"]["resources"]["requests"]["storage"].removesuffix("Gi")) / 4
