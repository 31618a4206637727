"""A job that cannot start says why in `kubectl get rljobs`."""

import pytest

from tests.support import jobs
from tests.support.cluster import RELEASE
from tests.support.runs import until


def test_a_wrong_image(namespace):
    namespace.apply(jobs.manifest(jobs.SMALLEST | {"pod": {"image": "localhost/no-such-image:1"}}))
    row = namespace.wait("test", lambda row: "localhost/no-such-image:1" in row["MESSAGE"], seconds=120)[-1]
    assert row["REASON"] == "ImagePullFailed"


@pytest.mark.long
def test_gpus_that_no_node_has(namespace, tiny_spec):
    namespace.apply(jobs.manifest(tiny_spec | {"trainer": {"gpus": 100}}))
    row = namespace.wait("test", lambda row: "nvidia.com/gpu" in row["MESSAGE"], seconds=300)[-1]
    assert (row["PHASE"], row["REASON"]) == ("Starting", "Unschedulable")
    assert not namespace.items("pods", role="driver")


def test_a_reward_that_cannot_be_imported_never_gets_a_cluster(namespace, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/mine.py").write_text("import json\nimport no_such_library\n")
    spec = {"environments": [jobs.environment(rewards=[{"function": "mine:score"}])], "code": {"path": "code"}}
    file = jobs.write(tmp_path, jobs.SMALLEST | spec)
    namespace.submit(file)

    def failed_without_a_cluster(row):
        assert not namespace.items("rayclusters")
        return row["PHASE"] == "Failed"

    row = namespace.wait("test", failed_without_a_cluster, seconds=300)[-1]
    assert row["REASON"] == "InvalidReward"
    assert "no_such_library" in row["MESSAGE"]
    assert "mine.py:2" in row["MESSAGE"]
    namespace.kubectl("wait", "--for=condition=Failed", "rljob/test", "--timeout=1s")

    assert "configured" in namespace.submit(file, "--set=spec.backoffLimit=9").stdout
    for labels in ("{team: a, example.com/cost: b}", "{example.com/cost: c}"):
        relabel = ("--set=spec.backoffLimit=9", f"--set=metadata.labels={labels}")
        assert "configured" in namespace.submit(file, *relabel).stdout
        assert "unchanged" in namespace.submit(file, *relabel).stdout
    [live] = namespace.items("rljobs")
    assert live["metadata"]["labels"] == {"team": "a", "example.com/cost": "c"}
    refused = namespace.submit(file, "--set=spec.seed=9", check=False)
    assert (refused.returncode, "spec.seed cannot be edited" in refused.stderr) == (2, True)
    (tmp_path / "code/mine.py").write_text("def score():\n    return 1\n")
    again = namespace.submit(file, check=False)
    assert (again.returncode, "rljob delete test" in again.stderr) == (2, True)

    assert len(namespace.items("pvc", "test")) == 1
    assert "is kept" not in namespace.rljob("delete", "test").stdout
    until(lambda: not namespace.items("pvc", "test"), "the claim that holds nothing to go", 60, pause=0.5)


@pytest.mark.parametrize(
    ("changes", "reason", "phrase"),
    [
        ({"pod": {"envFrom": [{"secretRef": {"name": "tokens"}}]}}, "PodCannotStart", '"tokens" not found'),
        pytest.param(
            {
                "pod": {
                    "volumes": [{"name": "a", "secret": {"secretName": "keys"}}],
                    "volumeMounts": [{"name": "a", "mountPath": "/a"}],
                }
            },
            "PodCannotStart",
            'secret "keys" not found',
            marks=pytest.mark.long,
        ),
        ({"storage": {"claimName": "runs"}}, "Unschedulable", '"runs" not found'),
        ({"from": {"job": "absent"}}, "OriginNotFound", "absent is not in this namespace"),
        ({"pod": {"template": {"spec": {"hostNetwork": True}}}}, "Forbidden", "PodSecurity"),
        ({"pod": {"template": {"spec": {"nodeSelecter": {"a": "b"}}}}}, "InvalidSpec", "nodeSelecter"),
        (
            {"pod": {"volumeMounts": [{"name": "rljob-storage", "mountPath": "/rljob/storage", "readOnly": True}]}},
            "StorageNotWritable",
            "Read-only",
        ),
    ],
)
def test_pod_settings_that_cannot_work(namespace, changes, reason, phrase):
    namespace.apply(jobs.manifest(jobs.SMALLEST | changes))
    assert namespace.wait("test", lambda row: phrase in row["MESSAGE"], seconds=120)[-1]["REASON"] == reason


def test_the_operator_may_read_no_secret_but_its_own(cluster):
    def may(*what):
        account = f"--as=system:serviceaccount:{RELEASE}:{RELEASE}-operator"
        return cluster.run("kubectl", "auth", "can-i", account, *what, check=False).stdout.strip() == "yes"

    assert may("get", f"secret/{RELEASE}-operator-key", "-n", RELEASE)
    assert not may("get", "secret/other", "-n", RELEASE)
    assert not may("list", "secrets", "-A")
    assert not may("create", "pods", "--subresource=exec", "-A")
    assert not may("update", "rljobs", "-A")


def test_a_job_past_its_deadline_fails_and_then_expires(namespace):
    limits = {"activeDeadlineSeconds": 3, "ttlSecondsAfterFinished": 8, "storage": {"claimName": "absent"}}
    namespace.apply(jobs.manifest(jobs.SMALLEST | limits))
    assert namespace.wait("test", lambda row: row["PHASE"] == "Failed", seconds=60)[-1]["REASON"] == "DeadlineExceeded"
    until(lambda: not namespace.items("rljobs,pods"), "the job to go", seconds=60, pause=1)


def test_a_full_quota_and_a_spec_that_is_too_large(namespace):
    namespace.kubectl("create", "quota", "none", "--hard=pods=0")
    until(lambda: namespace.items("resourcequotas")[0].get("status"), "the quota to count", 60)
    namespace.apply(jobs.manifest(jobs.SMALLEST))
    assert namespace.wait("test", lambda row: "exceeded quota" in row["MESSAGE"], 60)[-1]["REASON"] == "Forbidden"
    namespace.apply(jobs.manifest(jobs.SMALLEST | {"pod": {"env": [{"value": "x" * 2**20}]}}, "large"), "--server-side")
    assert "the limit is 900 KiB" in namespace.wait("large", lambda row: row["PHASE"] == "Failed", 60)[-1]["MESSAGE"]
