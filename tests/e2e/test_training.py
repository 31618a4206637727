"""From helm install and kubectl apply to a trained model, and back to nothing."""

import contextlib
import functools
import json
import os
import subprocess
import time

import pytest
import yaml

from tests.support import jobs, needs, runs, tiny, wheels
from tests.support.cluster import RELEASE, OneNodeCluster
from tests.support.prometheus import Prometheus, dashboard_queries
from tests.support.runs import WITH_GRPO, until

READ_RUN = """
import glob, json
from transformers import AutoModelForCausalLM, AutoTokenizer
model, tokenizer = AutoModelForCausalLM.from_pretrained("export"), AutoTokenizer.from_pretrained("export")
episodes = [json.loads(line) for line in open(sorted(glob.glob("episodes/eval-*"))[-1])][:32]
same = 0
for episode in episodes:
    inputs = tokenizer.apply_chat_template(episode["messages"][:-1], add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=min(episode["tokens"], 3), do_sample=False, repetition_penalty=1.0)
    reply = tokenizer.decode(output[0, inputs["input_ids"].shape[1]:], skip_special_tokens=True)
    same += bool(reply) and episode["messages"][-1]["content"].startswith(reply)
metrics = [json.loads(line) for line in open("metrics.jsonl")]
print(json.dumps({"same": same / len(episodes), "metrics": metrics}))
"""


@pytest.fixture
def engine(cluster):
    """The workload's image has vLLM's GPU kernels only."""
    if not isinstance(cluster, OneNodeCluster) or os.environ.get("RLJOB_TEST_BUILT_IMAGES"):
        return "transformers"
    needs.vllm()
    return "vllm"


def assert_trained(namespace, job, steps, engine):
    """The status, the run folder and the export all tell the same story."""
    namespace.kubectl("wait", "--for=condition=Complete", f"rljob/{job}", "--timeout=1s")
    status, run = namespace.status(job), namespace.in_storage(job, READ_RUN)
    assert (status["step"], status["checkpoint"]["latest"]["step"], status["resolved"]["engine"]) == (
        steps,
        steps,
        engine,
    )
    assert [line["step"] for line in run["metrics"]] == list(range(1, steps + 1))
    assert status["reward"] == run["metrics"][-1]["reward"]
    assert max(line["mismatch"] for line in run["metrics"]) < 0.01
    assert run["same"] >= 0.85, "in plain transformers, the export must reply as the engine did"
    return status, run["metrics"]


@pytest.fixture
def prometheus(cluster, tmp_path):
    with Prometheus(cluster, tmp_path) if isinstance(cluster, OneNodeCluster) else contextlib.nullcontext() as server:
        yield server


def assert_scraped(prometheus, namespace, job, since):
    found = prometheus.query_range(
        dashboard_queries(namespace=namespace.name, rljob=job, window="5m"), since, time.time()
    )
    assert [title for title, series in found.items() if not any(values for _, values in series)] == []
    assert "Running" in [labels["phase"] for labels, _ in found["Phase"]]
    assert {labels["split"] for labels, _ in found["Reward"]} == {"train", "eval"}
    assert [0 < values[-1] < 1 for _, values in found["Idle"]] == [True, True]
    firing_alerts = f'ALERTS{{namespace="{namespace.name}", alertstate="firing"}}'
    assert prometheus.query_range({"": firing_alerts}, since, time.time()) == {"": []}


def assert_seen_while_running(namespace, job):
    seen = json.loads(namespace.rljob("status", job, "-o", "json").stdout)
    assert seen["secondsLeft"] > 0
    assert [pod["state"] for pod in seen["pods"] if pod["role"] == "trainer"] == ["Running"] * 2
    episodes = namespace.rljob("episodes", job, "--step=1", "--limit=0", "-o", "json").stdout.splitlines()
    assert len(episodes) == tiny.STABLE_ALGORITHM["groupSize"] * tiny.STABLE_ALGORITHM["groupsPerStep"]
    assert not namespace.items("pods", job, "reader"), "the driver serves its own folder"


def assert_read_after_its_end(namespace, job, copy):
    assert [reason for reason in namespace.events(job) if reason != "WaitingForVolume"] == [
        "Preflight",
        "Starting",
        "Running",
        "Succeeded",
    ]
    assert "Succeeded" in namespace.rljob("watch", job).stdout
    assert "as the model sees it" in namespace.rljob("logs", job, "--preflight").stdout
    log = namespace.rljob("logs", job).stdout
    namespace.kubectl("delete", "pods", "-l", "rljob.dev/role=driver")
    last = namespace.rljob("logs", job, "--tail=3").stdout
    assert last.count("\n") == 3 and "Completed" in last and log.endswith(last)

    namespace.rljob("download", job, "--output", copy, "--checkpoint=best")
    assert runs.status(copy)["checkpoint"] == namespace.status(job)["checkpoint"]
    assert runs.export_agreement(copy) > 0.85
    count = sum(len(runs.lines(file)) for file in copy.glob("episodes/*"))
    assert f"Episodes: {count:,}." in namespace.rljob("report", job, "--output", copy / "report.html").stdout
    until(lambda: not namespace.items("pods", job, "reader"), "the readers to go", seconds=60, pause=1)


@pytest.mark.parametrize(("role", "restarts"), [("inference", 0), pytest.param("trainer", 1, marks=pytest.mark.long)])
def test_a_job_that_loses_a_pod_ends_as_one_in_one_process_does(
    role, restarts, namespace, tiny_spec, tiny_model, tasks, tmp_path
):
    changes = {"steps": 24, "checkpoint": {"every": 1}, "inference": {"engine": "transformers"}}
    namespace.apply(jobs.manifest(tiny_spec | changes))
    namespace.wait_for_checkpoint("test")
    namespace.kill("test", role)
    row = namespace.wait("test", lambda row: row["PHASE"] == "Succeeded")[-1]
    assert (row["STEP"], row["RESTARTS"]) == ("24/24", str(restarts))

    namespace.rljob("download", "test", "--output", copy := tmp_path / "copy", "--checkpoint=latest")
    metrics = runs.lines(copy / "metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(1, 25)) and metrics[0]["gradientNorm"] > 0
    assert max(line["mismatch"] for line in metrics) < 0.01
    assert ("Resuming after step" if restarts else "A new engine") in max(copy.glob("logs/attempt-*")).read_text()
    if restarts:
        namespace.rljob("export", "test", "--model", tiny_model, "--output", again := tmp_path / "again")
        assert (again / "model.safetensors").read_bytes() == (copy / "export/model.safetensors").read_bytes()
    if isinstance(namespace.cluster, OneNodeCluster):  # Another machine's CPU may round otherwise.
        runs.in_process(jobs.write(tmp_path, tiny.spec(tiny_model, tasks, **changes)), here := tmp_path / "here")
        assert runs.tensors(copy) == runs.tensors(here)


@pytest.mark.long
def test_a_job_learns_in_pods_and_leaves_nothing_behind(namespace, tiny_spec, engine, prometheus, tmp_path):
    before, started = namespace.names(), time.time()
    namespace.apply(
        jobs.manifest(
            tiny_spec | {"steps": 30, "algorithm": tiny.STABLE_ALGORITHM, "trainer": {"replicas": 2}}, "letters"
        )
    )
    rows = namespace.wait("letters", lambda row: row["PHASE"] == "Running")

    pods = namespace.items("pods", "letters")
    roles = [pod["metadata"]["labels"]["rljob.dev/role"] for pod in pods]
    assert sorted(roles) == ["driver", "head", "inference", "preflight", "rollout", "trainer", "trainer"]
    for role, pod in zip(roles, pods, strict=True):
        claims = [volume.get("persistentVolumeClaim") for volume in pod["spec"]["volumes"]]
        assert any(claim and not claim.get("readOnly") for claim in claims) == (role in ("driver", "preflight"))

    command = [*namespace.cluster.prefix, *runs.RLJOB, "logs", "letters", "-f", "-n", namespace.name]
    following = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    assert_seen_while_running(namespace, "letters")
    rows += namespace.wait("letters", lambda row: row["PHASE"] == "Succeeded")
    assert list(dict.fromkeys(row["PHASE"] for row in rows if row["PHASE"])) == [
        "Preflight",
        "Starting",
        "Running",
        "Succeeded",
    ]
    assert len({row["STEP"] for row in rows if row["PHASE"] == "Running"}) >= 2
    assert (rows[-1]["STEP"], rows[-1]["RESTARTS"]) == ("30/30", "0")
    status, metrics = assert_trained(namespace, "letters", 30, engine)
    assert status["evaluation"]["first"]["reward"] < 0.55 and runs.gain_in_training(metrics) > 0.2

    until(
        lambda: not namespace.items("rayclusters") and len(namespace.items("pods")) == 2, "the cluster to go", pause=1
    )
    log = namespace.kubectl("logs", "-l", "rljob.dev/role=driver", "--tail=-1").stdout
    followed = following.communicate(timeout=60)[0]
    assert "Step 30/30" in log and [line for line in followed.splitlines() if " Step " in line] == [
        line for line in log.splitlines() if " Step " in line
    ]
    if prometheus:
        assert_scraped(prometheus, namespace, "letters", started)
    assert_read_after_its_end(namespace, "letters", tmp_path / "copy")

    # It gets no further than its preflight, which copies the checkpoint from the other job's claim.
    fork = {name: tiny_spec[name] for name in ("steps", "pod", "driver")} | {"from": {"job": "letters"}}
    namespace.apply(jobs.manifest(fork | {"trainer": {"gpus": 100}}, "fork"))
    namespace.wait("fork", lambda row: row["PHASE"] == "Starting")
    assert namespace.status("fork")["resolved"]["origin"] == namespace.status("letters")["checkpoint"]["latest"]
    namespace.kubectl("delete", "rljob", "fork")
    namespace.rljob("delete", "letters", "--with-data")
    until(lambda: namespace.names() == before, "the job's objects to go", seconds=120, pause=1)


@pytest.mark.long
def test_a_submitted_job_outlives_its_operator_and_its_head(namespace, tiny_spec, tmp_path):
    """Its files are too large for a ConfigMap. Its reward needs a wheel, and is slow, which leaves the test time."""
    (code := tmp_path / "jobs" / "code").mkdir(parents=True)
    (code / "ballast.bin").write_bytes(os.urandom(1_500_000))
    (code / "slow.py").write_text("import time, pace\n\ndef score():\n    time.sleep(pace.PAUSE)\n    return 1\n")
    wheel = wheels.write(tmp_path, "pace", "1.0", "PAUSE = 0.4")
    (tmp_path / "tasks.jsonl").write_text(
        namespace.kubectl("get", "configmap", "tasks", "-o", r"jsonpath={.data.tasks\.jsonl}").stdout
    )
    dataset = {"path": "../tasks.jsonl", "rewards": [{"name": "math"}, {"function": "slow:score", "weight": 0}]}
    changes = {
        "steps": 20,
        "environments": [{"name": "letters", "dataset": dataset}],
        "code": {"path": "code", "requirements": [f"../{wheel.name}"]},
        "checkpoint": {"every": 1},
        "inference": {"engine": "transformers"},
    }
    file = jobs.write(tmp_path / "jobs", tiny_spec | changes, "sturdy")
    assert "Uploading" in namespace.submit(file).stdout
    namespace.wait("sturdy", lambda row: row["PHASE"] == "Running")

    head = namespace.items("pods", "sturdy", "head")[0]["metadata"]["name"]
    assert "RAY_AUTH_MODE=token" in namespace.kubectl("exec", head, "--", "cat", "/proc/1/environ").stdout
    namespace.cluster.run("kubectl", "delete", "pod", "-n", RELEASE, "--all")
    step = namespace.status("sturdy")["step"]
    namespace.wait("sturdy", lambda row: row["PHASE"] == "Running" and int(row["STEP"].split("/")[0]) > step + 1)
    namespace.kubectl("delete", "pod", head, "--grace-period=1")

    rows = namespace.wait("sturdy", lambda row: row["PHASE"] == "Succeeded")
    assert any(row["PHASE"] == "Restarting" and head in row["MESSAGE"] for row in rows)
    assert assert_trained(namespace, "sturdy", 20, "transformers")[0]["restarts"] == 1
    logs = [
        namespace.kubectl("logs", pod["metadata"]["name"]).stdout for pod in namespace.items("pods", "sturdy", "driver")
    ]
    assert "Step 1/20" in logs[0]
    assert "Resuming after step" in logs[1]
    assert "unchanged" in namespace.submit(file).stdout


@pytest.mark.long
def test_a_job_is_fixed_suspended_resumed_on_more_ranks_and_extended(namespace, tiny_spec):
    edit = functools.partial(namespace.patch, "edited")
    # Nothing but a stop saves it before its end.
    quiet = {"steps": 60, "evaluation": {"episodes": 32}, "inference": {"engine": "transformers"}}
    namespace.apply(
        jobs.manifest(tiny_spec | quiet | {"trainer": {"resources": {"limits": {"memory": "1M"}}}}, "edited")
    )
    assert namespace.wait("edited", lambda row: row["PHASE"] == "Failed")[-1]["REASON"] == "DoesNotFit"
    edit(trainer=None)
    namespace.wait("edited", lambda row: row["PHASE"] == "Running")

    assert "is saved" in namespace.rljob("suspend", "edited").stdout
    paused = namespace.status("edited")
    assert 0 < paused["step"] == paused["checkpoint"]["latest"]["step"] < 60
    until(
        lambda: all(pod["status"]["phase"] != "Running" for pod in namespace.items("pods")), "the pods to go", pause=1
    )
    assert not namespace.items("rayclusters")

    edit(suspend=False, trainer={"replicas": 2})
    namespace.wait("edited", lambda row: row["PHASE"] == "Succeeded")
    log = namespace.kubectl("logs", "-l", "rljob.dev/role=driver", "--tail=-1").stdout
    assert f"Resuming after step {paused['step']}," in log and "Trainer: 2 ranks" in log
    edit(steps=63)
    namespace.wait("edited", lambda row: row["PHASE"] == "Succeeded")
    assert assert_trained(namespace, "edited", 63, "transformers")[0]["restarts"] == 2


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_the_quickstart_learns(namespace, hub_cache, engine):
    manifest = yaml.safe_load((needs.ROOT / "examples/quickstart.yaml").read_text().replace("2e-5", "2.0e-5"))
    manifest["spec"]["pod"] = hub_cache
    namespace.apply(manifest)
    rows = namespace.wait("quickstart", lambda row: row["PHASE"] == "Succeeded", seconds=3500)
    assert len({row["STEP"] for row in rows}) > 10
    evaluation = assert_trained(namespace, "quickstart", manifest["spec"]["steps"], engine)[0]["evaluation"]
    print(rows[-1], evaluation)
    assert evaluation["first"]["reward"] < 0.65 < 0.85 <= evaluation["last"]["reward"]


@pytest.mark.long
def test_gsm8k_runs_by_way_of_submit(namespace, hub_cache, engine):
    namespace.submit(needs.shared("manifests/gsm8k.yaml"), f"--set=spec.pod={hub_cache}")
    namespace.wait("gsm8k", lambda row: row["PHASE"] == "Succeeded")
    assert assert_trained(namespace, "gsm8k", 2, engine)[0]["evaluation"]["last"]["scored"] == 8


@pytest.mark.long
@pytest.mark.parametrize("changes", [[], WITH_GRPO], ids=["unchanged", "grpo"])
def test_webshop_runs_without_root(namespace, hub_cache, changes):
    namespace.submit(needs.shared("manifests/webshop.yaml"), f"--set=spec.pod={hub_cache}", *changes)
    namespace.wait("webshop", lambda row: row["REASON"] == "LoadingModel")
    rollout = namespace.items("pods", "webshop", "rollout")[0]["metadata"]["name"]
    assert namespace.kubectl("exec", rollout, "--", "id", "-u").stdout == "1000\n"
    namespace.wait("webshop", lambda row: row["PHASE"] == "Succeeded")
    assert namespace.status("webshop")["evaluation"]["last"]["scored"] == 2
