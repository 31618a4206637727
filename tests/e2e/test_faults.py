"""Jobs that meet one fault after another, in an order that follows from RLJOB_FAULT_SEED."""

import contextlib
import os
import random
import statistics
import time

import psutil
import pytest

from tests.faults.faults import ALL
from tests.faults.victim import GROUPS, HELD_OUT, NAME, STEPS_PER_FAULT, Victim, is_healthy
from tests.support import needs, tiny
from tests.support.cluster import NODE_ADDRESS, OneNodeCluster
from tests.support.runs import until
from tests.support.s3 import BUCKET, S3

# It keeps a driver from being killed. The heads get it too, and the test must end it there.
HOOK = ["sleep", "900"]
LINGERING = {
    "terminationGracePeriodSeconds": 900,
    "containers": [{"name": "main", "lifecycle": {"preStop": {"exec": {"command": HOOK}}}}],
}
IN_BUCKET = {"storage": {"uri": f"s3://{BUCKET}/team"}}


def case(name, changes, faults, *marks):
    marks = marks or (pytest.mark.faults, pytest.mark.timeout(4 * 3600))
    return pytest.param(changes, [ALL[fault_name.strip()] for fault_name in faults.split(";")], id=name, marks=marks)


CASES = [
    case(
        "gymnasium",
        {"model": None},
        "drain; evict head with notice; kill trainer; kill rollout; evict rollout; fill volume; kill operator",
    ),
    case(
        "short",
        IN_BUCKET | {"staleness": 1},
        "kill inference; evict rollout; kill operator; stop S3 during a save; delete head",
        pytest.mark.long,
        pytest.mark.timeout(1800),
    ),
    case(
        "volume",
        {
            "trainer": {"replicas": 2, "deepspeed": {"zero": 3}, "resources": {"limits": {"memory": "3Gi"}}},
            "timeouts": {"step": "45s"},
        },
        """kill head; kill trainer; freeze trainer; evict trainer; run trainer out of memory;
        damage checkpoint and kill driver; kill inference; kill rollout; evict inference; kill operator;
        restart API server; fill volume; fill volume; freeze driver for a moment; freeze trainer for a moment;
        freeze operator for a moment; cut trainer off for a moment; cut driver off for a moment; drain""",
    ),
    case(
        "bucket",
        IN_BUCKET
        | {"staleness": 2, "rollout": {"replicas": 2}, "inference": {"replicas": 2}, "timeouts": {"step": "60s"}},
        """kill driver; freeze head; freeze inference; evict driver; kill inference; kill inference; kill rollout;
        kill rollout; evict rollout; evict operator; restart API server; stop S3 during a save; stop S3 during a save;
        freeze head for a moment; freeze rollout for a moment; cut head off for a moment; cut rollout off for a moment;
        evict trainer with notice""",
    ),
    case(
        "vllm",
        {"inference": {"engine": "vllm"}, "timeouts": {"step": "3m"}},
        """kill inference; kill vLLM's core; cut inference off; kill rollout; fill volume; freeze inference for a moment;
        cut inference off for a moment; freeze operator for a moment""",
    ),
    case(
        "silent",
        {"driver": {"pod": {"template": {"spec": LINGERING}}}, "timeouts": {"step": "45s"}},
        "freeze driver, and thaw it once replaced; cut trainer off; kill operator; kill rollout",
    ),
]


@pytest.mark.parametrize(("changes", "faults"), CASES)
def test_a_job_survives(namespace, tiny_spec, tmp_path, record_property, changes, faults):
    if not isinstance(namespace.cluster, OneNodeCluster):
        pytest.skip("faults are done only to the project's own cluster")
    rng = random.Random(f"{os.environ.get('RLJOB_FAULT_SEED', 0)} {len(faults)}")
    spec = spec_of(tiny_spec, changes, len(faults))
    if spec.get("inference", {}).get("engine") == "vllm":
        needs.vllm()
    with contextlib.ExitStack() as stack:
        s3 = stack.enter_context(S3(tmp_path, NODE_ADDRESS, namespace.cluster.prefix)) if "storage" in spec else None
        spec.setdefault("storage", s3 or {"claimName": namespace.cluster.claim_of_size(namespace.name, "128m")})
        before = namespace.names()
        job = Victim(namespace, spec, tmp_path, rng, s3)
        job.wait_until_healthy()
        recoveries = [(fault.name, survive(job, fault)) for fault in rng.sample(faults, len(faults))]

        status = job.finish()
        assert status["restarts"] == sum(bool(fault.restart_reasons) for fault in faults)
        assert_run_is_complete(job.stored(), status, spec)
        assert_history_is_reported(job, status)
        assert "unchanged" in namespace.submit(job.file).stdout
        assert_stays_finished_and_leaves_nothing(job, status, before)
    record_property("recoveries", recoveries)


def spec_of(tiny_spec, changes, faults):
    changes = dict(changes)
    if "model" in changes:
        sizes = {"algorithm": {"transitionsPerStep": 1024}, "evaluation": {"episodes": 4}}
        return {"steps": 10 + STEPS_PER_FAULT * faults, "checkpoint": {"every": 4}, **sizes}
    # With an entropy bonus the weights keep moving, so an engine that lacks the newest shows in the mismatch.
    algorithm = {"groupsPerStep": GROUPS, "maxStaleness": changes.pop("staleness", 0), "loss": {"entropy": 0.01}}
    # At the tiny job's usual rate, batches this small collapse the policy in about one run of eight, even with no fault.
    algorithm["learningRate"] = 3e-4
    return (
        tiny_spec
        | {"steps": 10 + STEPS_PER_FAULT * faults, "checkpoint": {"every": 2}, "evaluation": {"episodes": HELD_OUT}}
        | changes
        | {
            "algorithm": tiny_spec["algorithm"] | algorithm,
            "inference": {"engine": "transformers"} | changes.get("inference", {}),
        }
    )


def survive(job, fault):
    """Injects a fault, and returns the seconds until the status shows a new step with all actors running."""
    job.pause()
    before, started = job.status(), time.monotonic()
    number = before["attempt"]["number"] + bool(fault.restart_reasons)
    print(f"{time.strftime('%X')} step {before['step']}: {fault.name}", flush=True)
    fault.inject(job)
    # The status may be behind, or come from an operator that is gone. Only a later change shows that all works.
    step = max(before["step"], job.wait(bool, "a status")["step"])
    after = job.wait(
        lambda status: status["attempt"]["number"] >= number and is_healthy(status) and status["step"] > step,
        "recovery",
    )
    seconds = round(time.monotonic() - started)
    attempt = after["attempt"]
    print(f"  {seconds}s", attempt["previous"] if attempt["number"] > before["attempt"]["number"] else "", flush=True)
    assert attempt["number"] == number, attempt
    if fault.restart_reasons:
        assert attempt["previous"]["reason"] in fault.restart_reasons
        assert attempt["failures"] == (not fault.is_free), "progress earns the budget back, and an eviction takes none"
    job.wait_until_healthy()
    return seconds


def assert_run_is_complete(stored, status, spec):
    steps, metrics = list(range(1, spec["steps"] + 1)), stored["metrics"]
    assert (status["step"], status["checkpoint"]["latest"]["step"]) == (steps[-1], steps[-1])
    assert (stored["status"]["phase"], stored["status"]["step"]) == ("Succeeded", steps[-1])
    assert [line["step"] for line in metrics] == steps
    folders = {name.rpartition("/")[0] for name in stored["files"] if name.startswith("checkpoints/")}
    assert stored["checkpoints"] == dict.fromkeys(folders) and len(folders) <= 3
    assert [name for name in stored["files"] if ".partial" in name] == []
    if "model" not in spec:
        assert status["evaluation"]["last"]["reward"] > 3 * status["evaluation"]["first"]["reward"]
        assert any(name.startswith("export/") for name in stored["files"])
        return

    assert {(line["scored"], line["faulted"], line["groupsDropped"]) for line in metrics} == {(8 * GROUPS, 0, 0)}
    assert max(line["maxStaleness"] for line in metrics) <= spec["algorithm"]["maxStaleness"]
    # Sampled with older weights, one rare token can make a step's mismatch any size, with or without a fault.
    print("Most mismatch:", sorted((line["mismatch"], line["step"], line["maxStaleness"]) for line in metrics)[-5:])
    assert max(line["mismatch"] for line in metrics if line["maxStaleness"] == 0) < 0.01
    assert statistics.median(line["mismatch"] for line in metrics) < 0.01
    assert status["evaluation"]["last"]["reward"] > status["evaluation"]["first"]["reward"] + 0.2

    # Of each epoch that was begun, no task is trained twice and none is left out.
    tasks = [task for _, step_tasks in sorted(stored["tasks"].items()) for task in step_tasks]
    epochs, rest = divmod(len(tasks), count := len(tiny.tasks()) - HELD_OUT)
    assert len(tasks) == GROUPS * len(steps)
    assert sorted(map(tasks.count, set(tasks))) == [epochs] * (count - rest) * bool(epochs) + [epochs + 1] * rest
    assert "export/model.safetensors" in stored["files"]


def assert_history_is_reported(job, status):
    assert [ended["attempt"] for ended in status["history"]] == list(range(1, status["attempt"]["number"]))[-5:]
    assert {ended["reason"] for ended in status["history"]} | {"Succeeded"} <= set(job.namespace.events(NAME))
    job.namespace.kubectl("delete", "pods", "-l", "rljob.dev/role=driver", "--grace-period=1")
    assert "WaitingForWorkers" in job.namespace.rljob("logs", NAME, "--attempt=1").stdout


def assert_stays_finished_and_leaves_nothing(job, status, before):
    namespace, location = job.namespace, job.location

    def heads_are_gone():
        for process in job.processes():
            with contextlib.suppress(psutil.Error):
                if process.cmdline() == HOOK:
                    process.kill()
        return not namespace.items("pods", NAME, "head")

    until(lambda: heads_are_gone() and not namespace.items("rayclusters"), "the cluster to go", pause=1)
    assert len(namespace.items("secrets", NAME)) == 1, "only the last attempt's is left"
    children = f"rljob.dev/job={NAME},!rljob.dev/run"
    namespace.kubectl("delete", "pods,configmaps,secrets", "-l", children, "--grace-period=1")
    time.sleep(3)
    assert (job.status(), namespace.items("pods,rayclusters")) == (status, [])
    namespace.kubectl("delete", "rljob", NAME)
    assert [(run["jobExists"], run["savedStep"]) for run in namespace.runs()] == [(False, status["step"])]
    namespace.rljob("delete", NAME, "--with-data")
    assert job.stored("files", location) == {}
    until(lambda: namespace.names() - before <= {("PersistentVolumeClaim", "gate")}, "its objects to go", 120, pause=1)
    until(
        lambda: not [process for process in job.processes() if process.name().startswith("ray::")],
        "its processes to go",
        60,
    )
