"""What can be done to a job. Each function returns once its fault is in, or is over if it is a passing one."""

import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from tests.faults.victim import NAME, saved_step
from tests.support.runs import until

A_MOMENT, A_WHILE = 8, 70
HOG = "held = []\nwhile True: held.append(b'x' * 2**25)"


@dataclass(frozen=True)
class Fault:
    name: str
    do: Callable
    restarts: tuple[str, ...] = ()
    """The reasons that the new attempt may have. Without any there must be none."""
    free: bool = False


def kill(role, job, program=None):
    job.process(role, program).kill()
    if role in ("inference", "rollout"):
        _await_reason(job, "WorkerLost")


def evict(role, job, grace_seconds=2):
    """With None, the pod has its own grace period."""
    pod = job.pod(role)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod["name"]}}
    path = f"/api/v1/namespaces/{pod['namespace']}/pods/{pod['name']}/eviction"
    job.cluster.run(
        "kubectl",
        "create",
        "--raw",
        path,
        "-f",
        "-",
        text=json.dumps(eviction | {"deleteOptions": {"gracePeriodSeconds": grace_seconds}}),
    )
    if role in ("inference", "rollout"):
        _await_reason(job, "WorkerLost")


def drain(job):
    """With notice, only the step under way is lost."""
    step = job.status()["step"]
    job.cluster.drain(NAME)
    status = job.wait(lambda status: status["phase"] == "Restarting", "a restart")
    assert saved_step(status) == status["step"] >= step


def evict_with_notice(role, job):
    step = job.status()["step"]
    evict(role, job, grace_seconds=None)
    status = job.wait(lambda status: status["phase"] == "Restarting", "a restart")
    assert saved_step(status) == status["step"] >= step


def delete_head(job):
    job.namespace.kubectl("delete", "pod", head := job.pod("head")["name"], "--grace-period=1", "--wait=false")
    assert head in job.wait(lambda status: status["phase"] == "Restarting", "a restart")["message"]


def delete_cluster(job):
    job.namespace.kubectl("delete", "rayclusters", "--all", "--wait=false")


@contextlib.contextmanager
def _frozen(job, role):
    def signal_all(method):
        for each in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(each, method)()

    # A whole pod stands for a node that has stopped. A single actor is one that is stuck.
    processes = [job.process(role)] if role in ("trainer", "inference", "rollout") else job.processes(job.pod(role))
    signal_all("suspend")
    try:
        yield
    finally:
        signal_all("resume")


def freeze_for_a_moment(role, job):
    with _frozen(job, role):
        time.sleep(A_MOMENT)


def freeze_head(job):
    """Actors talk to each other directly, so steps go on. It lasts longer than Ray's own patience, and the step's."""
    with _frozen(job, "head"):
        time.sleep(A_WHILE / 2)
        step = job.status()["step"]
        time.sleep(A_WHILE / 2)
        assert job.status()["step"] > step


def freeze(role, job):
    with _frozen(job, role):
        status = job.wait(lambda status: status["phase"] == "Restarting", "a restart")
    assert f"{'Engine' if role == 'inference' else 'Trainer'} " in status["message"].partition("did not answer")[0]


def thaw_replaced_driver(job):
    """A hook keeps the kubelet from killing it, as if its node had been cut off."""
    old, driver, number = job.pod("driver"), job.process("driver"), job.status()["attempt"]["number"]
    with _frozen(job, "driver"):
        job.wait(lambda status: status["attempt"]["number"] > number and status["phase"] == "Running", "a new driver")
        assert driver.status() == psutil.STATUS_STOPPED
        # It wakes before its raylet, which would kill it, and is told to end, which makes it write at once.
        driver.terminate()
        driver.resume()
        until(lambda: not driver.is_running(), "the old driver to end")
    assert "A later attempt has taken" in job.namespace.kubectl("logs", old["name"]).stdout
    assert job.stored()["status"]["phase"] == "Running"


@contextlib.contextmanager
def _cut_off(job, role):
    """Packets vanish, so nobody is told."""

    def iptables(action):
        for chain in ("INPUT", "OUTPUT"):
            rule = [action, chain, "!", "-i" if chain == "INPUT" else "-o", "lo", "-j", "DROP"]
            subprocess.run(
                ["nsenter", f"--net=/proc/self/fd/{network.fileno()}", "iptables", *rule],
                check=True,
                pass_fds=[network.fileno()],
            )

    with open(f"/proc/{job.process(role).pid}/ns/net") as network:
        iptables("-I")
        try:
            yield
        finally:
            iptables("-D")


def cut_for_a_moment(role, job):
    with _cut_off(job, role):
        time.sleep(A_MOMENT)


def cut(role, job):
    with _cut_off(job, role):
        job.wait(lambda status: status["phase"] == "Restarting" or status.get("reason") == "WorkerLost", "the loss")


def restart_api_server(job):
    next(each for each in job.processes() if each.name() == "kube-apiserver").kill()
    until(
        lambda: job.cluster.run("kubectl", "get", "--raw=/readyz", check=False).returncode == 0,
        "the API server",
        pause=1,
    )


def fill_volume(job):
    filler = Path(job.location).parent / "filler"
    # Whatever the job frees is taken as well.
    for _ in range(A_MOMENT):
        assert "No space" in job.cluster.run("sh", "-c", 'cat /dev/zero >> "$0"', filler, check=False).stderr
        time.sleep(1)
    _await_reason(job, "StorageFull")
    job.cluster.run("rm", filler)


def stop_s3_during_a_save(job):
    for _ in range(20):
        server, command = job.s3.process, [sys.executable, "-m", "tests.support.stored", "await_save", job.location]
        variables = [f"{name}={value}" for name, value in job.s3.variables.items()]
        with subprocess.Popen([*job.cluster.prefix, "env", *variables, *command], stdout=subprocess.PIPE) as watching:
            step = int(watching.stdout.readline())
            server.kill()
        job.s3.kill()
        _await_reason(job, "StorageUnreachable")
        cut_short = saved_step(job.status()) < step
        job.s3.start()
        if cut_short:
            return
        job.wait_until_sound()
    raise AssertionError("the server was never stopped in time")


def run_trainer_out_of_memory(job):
    pod = job.pod("trainer")
    rank = next(each for each in job.processes(pod) if "ray::TrainerActor" in " ".join(each.cmdline()))
    Path(f"/proc/{rank.pid}/oom_score_adj").write_text("1000")  # So that the kernel picks it, and not the hog.
    job.namespace.kubectl("exec", pod["name"], "--", "python", "-c", HOG, check=False)
    message = job.wait(lambda status: status["phase"] == "Restarting", "a restart")["message"]
    assert pod["name"] in message and "spec.trainer.microBatchTokens" in message, message


def damage_checkpoint_and_kill_driver(job):
    location = job.location
    job.process("driver").kill()
    job.cluster.run(
        "sh", "-c", 'echo rot >> "$(ls -d "$0"/checkpoints/* | tail -1)/weights-00001.safetensors"', location
    )
    job.wait(lambda status: status["phase"] == "Restarting", "a restart")
    conditions = job.wait(lambda status: status["phase"] == "Running", "the job to run")["conditions"]
    assert [each["reason"] for each in conditions if each["type"] == "FellBack"] == ["CheckpointDamaged"]


def _await_reason(job, reason):
    job.wait(lambda status: status.get("reason") == reason, f"the status to say {reason}", seconds=180)


def _each(verb, function, roles, *rest):
    return [Fault(verb.format(role), partial(function, role), *rest) for role in roles.split()]


ALL = {
    fault.name: fault
    for fault in [
        *_each("kill {}", kill, "inference rollout operator"),
        *_each("kill {}", kill, "driver head trainer", ("PodFailed", "PodDeleted", "WorkerLost")),
        Fault("kill vLLM's core", partial(kill, "inference", program="VLLM::")),
        *_each("evict {}", evict, "inference rollout operator"),
        *_each("evict {}", evict, "driver head trainer", ("Disrupted",), True),
        *_each("evict {} with notice", evict_with_notice, "head trainer", ("Disrupted",), True),
        Fault("drain", drain, ("Disrupted",), True),
        Fault("delete head", delete_head, ("PodDeleted",)),
        Fault("delete RayCluster", delete_cluster, ("ClusterDeleted", "PodDeleted")),
        *_each("freeze {} for a moment", freeze_for_a_moment, "driver head trainer inference rollout operator"),
        *_each("freeze {}", freeze, "trainer inference", ("Stalled",)),
        Fault("freeze head", freeze_head),
        Fault("freeze driver, and thaw it once replaced", thaw_replaced_driver, ("DriverUnreachable",)),
        *_each("cut {} off for a moment", cut_for_a_moment, "driver head trainer inference rollout"),
        *_each("cut {} off", cut, "inference"),
        *_each("cut {} off", cut, "trainer", ("Stalled", "PodFailed", "WorkerLost")),
        Fault("restart API server", restart_api_server),
        Fault("fill volume", fill_volume),
        Fault("stop S3 during a save", stop_s3_during_a_save),
        Fault("run trainer out of memory", run_trainer_out_of_memory, ("OutOfMemory",)),
        Fault("damage checkpoint and kill driver", damage_checkpoint_and_kill_driver, ("PodFailed",)),
    ]
}
