"""No edit, deletion, drain or upgrade loses a run."""

import json
import shutil
import subprocess

import pytest
import yaml

from tests.support import jobs, needs, runs
from tests.support.cluster import RELEASE
from tests.support.runs import until

pytestmark = pytest.mark.long
RELEASED = "db2f236"
# It never ends by itself, and only a stop saves it.
POLE = {
    "steps": 100_000,
    "environments": [{"name": "cartpole", "gymnasium": {"id": "CartPole-v1"}}],
    "evaluation": {"episodes": 2},
}
DENY_ALL = {
    "apiVersion": "networking.k8s.io/v1",
    "kind": "NetworkPolicy",
    "metadata": {"name": "deny"},
    "spec": {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]},
}


def running_past(namespace, job, step):
    namespace.wait(job, lambda row: row["PHASE"] == "Running" and int(row["STEP"].split("/")[0]) > step, 400)
    return namespace.status(job)


def saved_step(status):
    return status["checkpoint"]["latest"]["step"]


def assert_refused(namespace, phrase):
    before = namespace.status("pole")
    row = namespace.wait("pole", lambda row: row["REASON"] == "EditRefused" and phrase in row["MESSAGE"], 180)[-1]
    assert row["PHASE"] == "Running" and phrase in namespace.condition("pole", "EditRefused")["message"]
    return running_past(namespace, "pole", namespace.status("pole")["step"])["attempt"] == before["attempt"]


def test_bad_edits_leave_a_job_running_and_its_run_outlives_its_ttl(namespace, tmp_path):
    typo = yaml.safe_load(needs.shared("inputs/cluster/typo-and-ttl.yaml").read_text())
    typo["spec"]["steps"] = POLE["steps"]
    sound = typo | {"spec": {name: value for name, value in typo["spec"].items() if name != "pod"}}
    namespace.apply(sound)
    running_past(namespace, "pole", 0)
    for child in namespace.items("pods,rayclusters,pvc", "pole"):
        assert child["metadata"]["labels"]["cost-center"] == "42"

    # The API server finds the first mistake, and a preflight beside the job the second.
    namespace.apply(typo)
    assert assert_refused(namespace, "priorityClasName"), "the attempt was disturbed"
    namespace.apply(sound)
    benchmark = {"name": "other", "weight": 0, "gymnasium": {"id": "CartPool-v1"}}
    namespace.patch("pole", environments=[*sound["spec"]["environments"], benchmark])
    assert assert_refused(namespace, "CartPool"), "the attempt was disturbed"
    namespace.patch("pole", environments=sound["spec"]["environments"], algorithm={"learningRate": 0.0002})
    namespace.wait("pole", lambda row: row["PHASE"] == "Preflight", 120)
    stopped = saved_step(namespace.status("pole"))
    (change,) = running_past(namespace, "pole", stopped)["changes"]
    assert (change["step"], change["field"], change["new"]) == (stopped, "spec.algorithm.learningRate", "0.0002")
    assert namespace.condition("pole", "EditRefused")["status"] == "False"
    assert [len(namespace.items(kind, "pole")) for kind in ("secrets", "configmaps")] == [1, 2]

    step = namespace.status("pole")["step"]
    namespace.patch("pole", activeDeadlineSeconds=1)
    until(lambda: not namespace.items("rljobs,pods"), "the job to fail and to expire", 200, pause=1)
    (stored_run,) = namespace.runs()
    assert (stored_run["name"], stored_run["jobExists"]) == ("pole", False) and "Deleted" in namespace.rljob(
        "runs"
    ).stdout
    status = json.loads(namespace.rljob("status", "pole", "-o", "json").stdout)["status"]
    assert saved_step(status) >= step
    assert f"Resuming after step {stopped}," in namespace.rljob("logs", "pole").stdout
    namespace.rljob("download", "pole", "--checkpoint=latest", "--output", tmp_path / "copy")
    assert list(tmp_path.glob("copy/checkpoints/*/weights*"))

    again = jobs.write(tmp_path, POLE | {"suspend": True}, "pole")
    assert stored_run["uri"] in namespace.submit(again).stderr
    until(lambda: stored_run["id"] in namespace.condition("pole", "EarlierRun").get("message", ""), "a word of it", 30)
    namespace.rljob("delete", "pole")
    last = saved_step(status) + 2
    namespace.apply(jobs.manifest({"steps": last, "from": {"job": stored_run["id"], "resume": True}}, "pole"))
    namespace.wait("pole", lambda row: row["PHASE"] == "Succeeded", 300)
    assert f"Step {last - 2}/" not in (log := namespace.rljob("logs", "pole").stdout) and f"Step {last - 1}/" in log

    namespace.kubectl("delete", "rljob", "pole")
    assert "Name one of them" in namespace.rljob("delete", "pole", "--with-data", check=False).stderr
    for run in namespace.runs():
        namespace.rljob("delete", run["id"], "--with-data")
    until(lambda: not namespace.items("pvc", "pole"), "the claims to go", 60, pause=1)


def test_an_edit_that_fails_only_once_it_is_taken_is_taken_back(namespace):
    namespace.apply(jobs.manifest(POLE | {"backoffLimit": 0}, "pole"))
    running_past(namespace, "pole", 0)
    broken = {"template": {"spec": {"containers": [{"name": "main", "command": ["exit 3"]}]}}}
    namespace.patch("pole", rollout={"pod": broken})
    namespace.wait("pole", lambda row: row["REASON"] == "EditRefused", 400)
    status = namespace.status("pole")
    assert [ended["reason"] for ended in status["history"]] == ["Edited", "PodFailed"]
    assert status["step"] > saved_step(status) > 0


def test_a_job_that_is_deleted_as_it_starts_leaves_no_claim(namespace):
    namespace.apply(jobs.manifest(POLE, "pole"))
    namespace.wait("pole", lambda row: row["REASON"] in ("ReadingInputs", "StartingRay"), 200)
    assert len(namespace.runs()) == 1
    namespace.kubectl("delete", "rljob", "pole")
    until(lambda: not namespace.items("pvc", "pole"), "the claim to go", 60, pause=1)


def test_a_drain_loses_no_finished_step_and_a_job_made_again_goes_on_in_its_folder(
    onenode_cluster, namespace, tmp_path
):
    onenode_cluster.enforce_policies()
    namespace.apply(DENY_ALL)
    spec = POLE | {"storage": {"folder": "team/pole"}, "backoffLimit": 0}
    namespace.apply(jobs.manifest(spec, "pole"))
    before = running_past(namespace, "pole", 25)
    assert "checkpoint" not in before
    onenode_cluster.drain("pole")
    namespace.wait("pole", lambda row: row["PHASE"] == "Restarting", 60)
    drained = namespace.status("pole")
    assert drained["history"][-1]["reason"] == "Disrupted" and saved_step(drained) == drained["step"] >= before["step"]

    namespace.apply(jobs.manifest(spec, "twin"))
    namespace.wait("twin", lambda row: row["REASON"] == "WaitingForFolder", 60)
    namespace.kubectl("delete", "rljob", "twin")
    step = running_past(namespace, "pole", drained["step"] + 2)["step"]
    assert f"Resuming after step {drained['step']}," in namespace.rljob("logs", "pole").stdout

    namespace.kubectl("delete", "rljob", "pole")
    namespace.apply(jobs.manifest(spec, "pole"))
    assert saved_step(running_past(namespace, "pole", 0)) >= step
    namespace.rljob("suspend", "pole")
    namespace.rljob("download", "pole", "--output", tmp_path / "copy")
    steps = [line["step"] for line in runs.lines(tmp_path / "copy/metrics.jsonl")]
    assert steps == list(range(1, namespace.status("pole")["step"] + 1))
    assert len(namespace.runs()) == 1 and not namespace.condition("pole", "EarlierRun")


@pytest.fixture
def released(onenode_cluster, restored):
    """Installs the last release's chart and CRDs, and has the operator and the jobs run its source."""
    source = needs.ROOT / "build" / "released"
    archive = subprocess.run(["git", "archive", RELEASED], cwd=needs.ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the last release")
    source.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    path = ":".join(str(source / name) for name in ("crds", "operator", "workload", "sandbox"))
    values = json.loads(json.dumps(onenode_cluster.values))
    for pod in (values["operator"], values["defaults"]["pod"]):
        pod["env"].append({"name": "PYTHONPATH", "value": path})
    onenode_cluster.run("kubectl", "replace", "-f", source / "helm/rljob/crds")
    command = ["helm", "upgrade", RELEASE, source / "helm/rljob", "-n", RELEASE, "--wait", "-f", "-"]
    onenode_cluster.run(*command, text=json.dumps(values))
    until(lambda: onenode_cluster.operator_log().count("leads"), "the last release to lead", 60)
    yield
    shutil.rmtree(source)


def test_after_an_upgrade_a_job_of_the_last_release_keeps_its_run(released, namespace, tmp_path):
    namespace.apply(jobs.manifest(POLE | {"checkpoint": {"every": 5}}, "pole"))
    before = running_past(namespace, "pole", 6)
    (claim,) = namespace.items("pvc", "pole")
    assert claim["metadata"]["ownerReferences"][0]["kind"] == "RLJob"

    namespace.cluster.upgrade()
    assert "ownerReferences" not in namespace.items("pvc", "pole")[0]["metadata"]
    until(lambda: "lease" in namespace.status("pole"), "the new operator to lead", 60)
    assert running_past(namespace, "pole", namespace.status("pole")["step"])["attempt"] == before["attempt"]

    namespace.kubectl("delete", "rljob", "pole", "--cascade=foreground")
    namespace.rljob("download", "pole", "--checkpoint=latest", "--output", tmp_path / "copy")
    assert list(tmp_path.glob("copy/checkpoints/*/weights*"))
