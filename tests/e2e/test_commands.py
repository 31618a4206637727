"""The commands that need no job to train. test_training.py has the others."""

import json
import os
import sys

import pytest

from tests.support import jobs
from tests.support.cluster import RELEASE


def verdicts(done):
    found = {}
    for finding in json.loads(done.stdout):
        found.setdefault(finding["check"], []).append(f"{finding['verdict']}: {finding['message']}")
    return {check: " ".join(texts) for check, texts in found.items()}


def test_the_doctor_passes_a_sound_job_and_names_all_that_another_lacks(namespace, tiny_spec, tmp_path):
    before = namespace.names()
    sound = verdicts(namespace.rljob("doctor", jobs.write(tmp_path, tiny_spec), "-o", "json"))
    assert [text for check, text in sound.items() if not text.startswith("ok") and check != "KubeRay"] == []
    assert namespace.names() == before

    namespace.kubectl("create", "quota", "small", "--hard=pods=2")
    policy = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "deny"}}
    namespace.apply(policy | {"spec": {"podSelector": {}}})
    changes = {
        "storage": {"claimName": "runs"},
        "trainer": {"gpus": 100, "pod": {"template": {"spec": {"hostNetwork": True}}}},
        "rollout": {"pod": {"envFrom": [{"secretRef": {"name": "tokens"}}]}},
    }
    done = namespace.rljob("doctor", jobs.write(tmp_path, tiny_spec | changes), "-o", "json", check=False)
    found = verdicts(done)
    assert done.returncode == 1
    for check, phrase in (
        ("Storage", "problem: persistentvolumeclaims/runs does not exist"),
        ("Pods", "problem: secrets/tokens does not exist"),
        ("Pods", "PodSecurity"),
        ("GPUs", "1 trainer pods with 100 GPUs each"),
        ("Quota", "problem: small leaves 2 of pods"),
        ("Network", "warning: The NetworkPolicy deny"),
    ):
        assert phrase in found[check]


@pytest.fixture
def stranger(namespace, tmp_path):
    """A kubeconfig whose context has the namespace, and a user who may only look at jobs."""
    namespace.kubectl("create", "role", "viewer", "--verb=get,list", "--resource=rljobs")
    namespace.kubectl("create", "rolebinding", "viewer", "--role=viewer", f"--serviceaccount={namespace.name}:default")
    config = namespace.cluster.kubeconfig()
    config["users"][0]["user"] = {"token": namespace.kubectl("create", "token", "default").stdout.strip()}
    config["contexts"][0]["context"]["namespace"] = namespace.name
    config["contexts"][0]["name"], config["current-context"] = "viewer", "none"
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    return ["--kubeconfig", tmp_path / "kubeconfig", "--context", "viewer"]


def test_a_waiting_job_is_shown_suspended_and_resumed_through_kubectl(namespace, stranger):
    def kubectl(*arguments, program=("kubectl", "rljob")):
        script = f'PATH="$0{os.pathsep}$PATH" exec "$@"'
        return namespace.cluster.run(
            "sh", "-c", script, os.path.dirname(sys.executable), *program, *arguments, check=False
        )

    namespace.apply(jobs.manifest(jobs.SMALLEST | {"storage": {"claimName": "absent"}}))
    namespace.wait("test", lambda row: row["REASON"] == "Unschedulable", seconds=60)
    shown = kubectl("status", "test", "-n", namespace.name).stdout
    assert '"absent" not found' in shown and "preflight  1 Unschedulable" in shown
    completed = kubectl("rljob", "status", "-n", namespace.name, "t", program=("kubectl", "__complete"))
    assert completed.stdout.split() == ["test", ":4"]
    assert "It has test" in kubectl("status", "tset", "-n", namespace.name).stderr
    assert "has no RLJob test" in kubectl("status", "test", "-n", RELEASE).stderr
    assert '"absent" not found' in namespace.rljob("logs", "test", check=False).stderr

    assert '"absent" not found' in kubectl("status", "test", *stranger).stdout
    denied = kubectl("suspend", "test", *stranger)
    assert (denied.returncode, "cannot patch" in denied.stderr) == (1, True)
    found = verdicts(kubectl("doctor", "-o", "json", *stranger))
    assert found["Operator"].startswith("unknown") and "problem: You may not create rljobs" in found["Your rights"]

    assert "Nothing is saved yet" in namespace.rljob("suspend", "test").stdout
    assert namespace.row("test")["PHASE"] == "Suspended"
    namespace.rljob("resume", "test")
    namespace.wait("test", lambda row: row["REASON"] == "Unschedulable", seconds=60)
    assert "not suspended" in namespace.rljob("resume", "test").stdout
    assert namespace.events("test") == ["Preflight", "Unschedulable", "Suspended", "Preflight", "Unschedulable"]


AS_SEEN = """
import json, sys
from rljob_api.errors import Failure
from rljob_cli.cluster import KubeClient
from rljob_cli.pod_exec import PodExec

cluster = KubeClient(sys.argv[1], None, sys.argv[2])
print(json.dumps(cluster.create("/apis/authentication.k8s.io/v1/selfsubjectreviews", {})["status"]))
try:
    PodExec(cluster, "absent", ["true"])
except Failure as failure:
    print(failure)
"""


def test_a_kubeconfig_that_acts_as_another_user_has_that_users_rights_alone(namespace, tmp_path):
    config = namespace.cluster.kubeconfig()
    other = {"as": "zoë 李", "as-uid": "7", "as-groups": ["a, b", "c"], "as-user-extra": {"a.org/team": ["x", "y"]}}
    config["users"][0]["user"] |= other
    (file := tmp_path / "kubeconfig").write_text(json.dumps(config))

    def seen():
        return namespace.cluster.run(sys.executable, "-c", AS_SEEN, file, namespace.name).stdout.splitlines()

    its = json.loads(namespace.cluster.run("kubectl", "--kubeconfig", file, "auth", "whoami", "-o", "json").stdout)
    who, exec_failure = seen()
    assert json.loads(who) == its["status"] and its["status"]["userInfo"]["username"] == other["as"]
    assert "you need permission to exec" in exec_failure
    assert (
        f'User "{other["as"]}" cannot get' in namespace.rljob("status", "a", "--kubeconfig", file, check=False).stderr
    )

    namespace.kubectl("create", "role", "exec", "--verb=get,create", "--resource=pods/exec")
    namespace.kubectl("create", "rolebinding", "exec", "--role=exec", "--group=c")
    assert "404" in seen()[1]
