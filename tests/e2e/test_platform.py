"""What a platform team relies on: failover, upgrades, tenants kept apart, and others' trainers."""

import json
import sys
import time

import pytest

from rljob_api import crd
from tests.support import entrypoints, jobs
from tests.support.cluster import RELEASE
from tests.support.runs import until

CONNECT_SCRIPT = """
import json, socket, sys
print(json.dumps([socket.socket().connect_ex((host, port)) == 0 for host, port in json.loads(sys.argv[1])]))
"""


def may(cluster, who, *what):
    return cluster.run("kubectl", "auth", "can-i", f"--as={who}", *what, check=False).stdout.strip() == "yes"


def pod_of(namespace, role):
    return next(pod for pod in namespace.items("pods", role=role) if pod["status"]["phase"] == "Running")


def children(namespace):
    pods = namespace.items("pods")
    return {pod["metadata"]["uid"]: pod["status"]["containerStatuses"][0]["restartCount"] for pod in pods}


def next_step(namespace, job, seconds=300):
    step = namespace.status(job)["step"]
    until(lambda: namespace.status(job)["step"] > step, "another step", seconds)


def assert_closed_to(stranger, namespace):
    """Asserts that a pod in the namespace `stranger` reaches only the driver's sync port."""
    head, driver = (pod_of(namespace, role)["status"]["podIP"] for role in ("head", "driver"))
    endpoints = [(head, 6379), (head, 8265), (head, 52365), (driver, 8700), (driver, 8710)]

    def open_to(source, pod):
        return json.loads(
            source.kubectl("exec", pod, "--", "python", "-c", CONNECT_SCRIPT, json.dumps(endpoints)).stdout
        )

    assert open_to(namespace, pod_of(namespace, "rollout")["metadata"]["name"]) == [True] * 5
    assert open_to(stranger, namespace.cluster.leader()) == [False, False, False, True, False]


def assert_replaced_in_time(cluster, namespace):
    """Kills the leader with SIGKILL and keeps its container from restarting, so that the Lease has to expire."""
    old = cluster.leader()
    uid = cluster.run("kubectl", "get", "pod", old, "-n", RELEASE, "-o", "jsonpath={.metadata.uid}").stdout
    processes, killed = cluster.processes_of(uid), time.monotonic()
    for process in processes:
        process.suspend()
    cluster.run("kubectl", "delete", "pod", old, "-n", RELEASE, "--force", "--grace-period=0")
    for process in processes:
        process.kill()
    namespace.apply(jobs.manifest(jobs.SMALLEST | {"suspend": True}, "witness"))
    namespace.kubectl("wait", "--for=condition=Suspended", "rljob/witness", "--timeout=2m")
    print(f"Another replica had taken up a new job {time.monotonic() - killed:.1f}s after the leader was killed.")
    assert cluster.leader() not in (old, "")


def test_a_killed_leader_is_replaced(onenode_cluster, namespace):
    assert_replaced_in_time(onenode_cluster, namespace)


@pytest.mark.long
def test_rllib_trains_through_a_failover_an_upgrade_and_a_restart(onenode_cluster, namespace, restored, tmp_path):
    cluster = onenode_cluster
    cluster.enforce_policies()
    deny = {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}
    namespace.apply(
        {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "deny"}, "spec": deny}
    )
    namespace.submit(entrypoints.rllib(tmp_path, steps=None))
    rows = namespace.wait("rllib", lambda row: row["PHASE"] == "Running")
    first, before = float(rows[-1]["REWARD"]), children(namespace)
    assert_closed_to(type(namespace)(cluster, RELEASE), namespace)

    assert_replaced_in_time(cluster, namespace)
    next_step(namespace, "rllib")

    older = crd.custom_resource_definition()
    del older["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["tracking"]
    cluster.run("kubectl", "replace", "-f", "-", text=json.dumps(older))
    leader = cluster.leader()
    cluster.upgrade(f"--set=namespaces={{{namespace.name}}}")
    until(lambda: cluster.leader() not in (leader, ""), "the new release to lead", 60)
    assert '"tracking"' in cluster.run("kubectl", "get", "crd", "rljobs.rljob.dev", "-o", "json").stdout
    assert "The operator serves" in cluster.run("helm", "test", RELEASE, "-n", RELEASE, "--logs").stdout
    next_step(namespace, "rllib")
    assert (children(namespace), namespace.status("rllib")["restarts"]) == (before, 0)
    account = f"system:serviceaccount:{RELEASE}:{RELEASE}-operator"
    assert [may(cluster, account, "create", "pods", "-n", name) for name in (namespace.name, "default")] == [
        True,
        False,
    ]
    assert "No release serves default" in cluster.run(sys.executable, "-m", "rljob_cli", "doctor", check=False).stdout

    namespace.wait("rllib", lambda row: float(row["REWARD"]) > 4 * first)
    namespace.kubectl("delete", "pod", pod_of(namespace, "head")["metadata"]["name"], "--grace-period=1")
    namespace.wait("rllib", lambda row: row["PHASE"] == "Restarting")
    saved = namespace.status("rllib")["checkpoint"]["latest"]["step"]
    row = namespace.wait("rllib", lambda row: row["PHASE"] == "Running")[-1]
    print(namespace.kubectl("get", "rljobs").stdout)
    assert row["RESTARTS"] == "1" and int(row["STEP"]) > saved
    assert float(row["REWARD"]) > 3 * first, "it has started afresh"
    assert "is saved" in namespace.rljob("suspend", "rllib").stdout
    assert "ERROR" not in cluster.operator_log()


def test_viewers_and_editors_get_their_rights_through_the_built_in_roles(cluster, namespace):
    for role in ("view", "edit"):
        namespace.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}er")
    requests = [
        ("list", "rljobs"),
        ("create", "rljobs"),
        ("delete", "rlsweeps"),
        ("update", "rljobs", "--subresource=status"),
    ]
    rights = {
        who: [may(cluster, who, *request, "-n", namespace.name) for request in requests] for who in ("viewer", "editer")
    }
    assert rights == {"viewer": [True, False, False, False], "editer": [True, True, True, False]}


def test_anothers_pod_of_the_same_name_is_neither_adopted_nor_deleted(namespace):
    namespace.apply(jobs.manifest(jobs.SMALLEST | {"suspend": True, "storage": {"claimName": "absent"}}))
    namespace.wait("test", lambda row: row["PHASE"] == "Suspended", seconds=60)
    uid = namespace.items("rljobs")[0]["metadata"]["uid"]
    name = f"test-{uid[:8]}-preflight-{namespace.status('test')['attempt']['number']}"
    labels = {"rljob.dev/job-uid": uid, "rljob.dev/role": "preflight", "rljob.dev/attempt": "1"}
    safe = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}, "allowPrivilegeEscalation": False}
    container = {"name": "main", "image": "none", "securityContext": safe | {"capabilities": {"drop": ["ALL"]}}}
    spec = {"containers": [container], "nodeSelector": {"no": "node"}}
    namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": labels}, "spec": spec})
    namespace.rljob("resume", "test")
    assert name in namespace.wait("test", lambda row: row["REASON"] == "NameTaken", seconds=60)[-1]["MESSAGE"]
    namespace.kubectl("delete", "rljob", "test", "--cascade=foreground")
    assert [pod["metadata"]["name"] for pod in namespace.items("pods")] == [name]


@pytest.mark.long
def test_without_the_operator_a_job_is_deleted_and_uninstalling_deletes_none(cluster, namespace, restored):
    for name in ("goes", "stays"):
        namespace.apply(jobs.manifest(jobs.SMALLEST | {"storage": {"claimName": "absent"}}, name))
        namespace.wait(name, lambda row: row["REASON"] == "Unschedulable", seconds=60)
    assert "stale" not in namespace.rljob("status", "stays").stdout
    cluster.run("helm", "uninstall", RELEASE, "-n", RELEASE, "--wait")
    namespace.kubectl("delete", "rljob", "goes", "--timeout=20s")
    until(lambda: not namespace.items("pods,configmaps", "goes"), "its children to go", 60, pause=1)
    assert namespace.row("stays")["PHASE"] == "Preflight" and namespace.items("pods", "stays")
    until(lambda: "This status is stale" in namespace.rljob("status", "stays").stdout, "the status to be doubted", 60)


@pytest.mark.long
def test_two_jobs_share_the_hosts_network(onenode_cluster, namespace, tmp_path):
    onenode_cluster.run("kubectl", "label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce-")
    for name in ("one", "two"):
        namespace.submit(entrypoints.counter(tmp_path, name, pod={"template": {"spec": {"hostNetwork": True}}}))
    for name in ("one", "two"):
        namespace.wait(name, lambda row: row["PHASE"] == "Running")
    next_step(namespace, "one")
    running = [pod for pod in namespace.items("pods") if pod["status"]["phase"] == "Running"]
    assert len(running) == 6 and len({pod["status"]["podIP"] for pod in running}) == 1
    assert [namespace.status(name)["restarts"] for name in ("one", "two")] == [0, 0]


@pytest.fixture
def one_gpu(onenode_cluster):
    def offer(count):
        patch = {"status": {part: {"nvidia.com/gpu": count} for part in ("capacity", "allocatable")}}
        onenode_cluster.run("kubectl", "patch", "node", "onenode", "--subresource=status", "-p", json.dumps(patch))

    offer("1")
    yield
    offer("0")


@pytest.mark.long
def test_a_job_that_gets_half_of_its_gpus_gives_them_back(namespace, one_gpu, tmp_path):
    trainer = entrypoints.SMALL | {"replicas": 2, "gpus": 1}
    namespace.submit(entrypoints.counter(tmp_path, trainer=trainer, timeouts={"scheduling": "10s"}, backoffLimit=0))
    row = namespace.wait("test", lambda row: row["REASON"] == "GpusReleased", seconds=180)[-1]
    assert row["PHASE"] == "Restarting" and "Insufficient nvidia.com/gpu" in row["MESSAGE"]
    until(lambda: not namespace.items("pods", role="trainer"), "the GPU to be free", 55, pause=1)
