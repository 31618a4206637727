"""The faults that the fault suite injects into a job.

Each function takes a `Victim`. It returns once the fault has taken effect or, for a temporary fault, once it is over.
"""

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

SHORT_FAULT_SECONDS = 8
# Longer than Ray's default health-check timeouts and than the job's step timeout.
LONG_FAULT_SECONDS = 70
MEMORY_HOG = "held = []\nwhile True: held.append(b'x' * 2**25)"


@dataclass(frozen=True)
class Fault:
    """A named fault, and the restart that it is expected to cause."""

    name: str
    inject: Callable
    restart_reasons: tuple[str, ...] = ()
    """The reasons with which the attempt may end. If this is empty, the fault must cause no restart."""
    is_free: bool = False
    """Whether the restart is exempt from `backoffLimit`."""


def kill(role, job, title=None):
    """Sends SIGKILL to the role's main process, or to its process whose name or command line contains `title`."""
    job.process(role, title).kill()
    if role in ("inference", "rollout"):
        _await_reason(job, "WorkerLost")


def evict(role, job, grace_seconds=2):
    """Evicts one of the role's pods. If `grace_seconds` is None, the pod's own grace period applies."""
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
    """Drains the node, and asserts that only the step in progress is lost."""
    step = job.status()["step"]
    job.cluster.drain(NAME)
    status = job.wait(lambda status: status["phase"] == "Restarting", "a restart")
    assert saved_step(status) == status["step"] >= step


def evict_with_notice(role, job):
    """Evicts a pod with its full grace period, and asserts that only the step in progress is lost."""
    step = job.status()["step"]
    evict(role, job, grace_seconds=None)
    status = job.wait(lambda status: status["phase"] == "Restarting", "a restart")
    assert saved_step(status) == status["step"] >= step


def delete_head(job):
    head = job.pod("head")["name"]
    job.namespace.kubectl("delete", "pod", head, "--grace-period=1", "--wait=false")
    assert head in job.wait(lambda status: status["phase"] == "Restarting", "a restart")["message"]


def delete_cluster(job):
    job.namespace.kubectl("delete", "rayclusters", "--all", "--wait=false")


@contextlib.contextmanager
def _frozen(job, role):
    """Suspends the role's processes with SIGSTOP for the duration of the block."""

    def signal_all(method):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, method)()

    # Freezing a whole pod simulates a node that has stopped, and freezing one process a stuck actor.
    processes = [job.process(role)] if role in ("trainer", "inference", "rollout") else job.processes(job.pod(role))
    signal_all("suspend")
    try:
        yield
    finally:
        signal_all("resume")


def freeze_for_a_moment(role, job):
    with _frozen(job, role):
        time.sleep(SHORT_FAULT_SECONDS)


def freeze_head(job):
    """Freezes the Ray head for a long time, and asserts that steps continue, because actors communicate directly."""
    with _frozen(job, "head"):
        time.sleep(LONG_FAULT_SECONDS / 2)
        step = job.status()["step"]
        time.sleep(LONG_FAULT_SECONDS / 2)
        assert job.status()["step"] > step


def freeze(role, job):
    """Freezes an actor until the job restarts, and asserts that the status names that actor."""
    with _frozen(job, role):
        status = job.wait(lambda status: status["phase"] == "Restarting", "a restart")
    assert f"{'Engine' if role == 'inference' else 'Trainer'} " in status["message"].partition("did not answer")[0]


def thaw_replaced_driver(job):
    """Freezes the driver until it is replaced, resumes it, and asserts that it can no longer write to the run.

    A preStop hook keeps the kubelet from killing the old driver, as if its node had been cut off.
    """
    old = job.pod("driver")
    driver = job.process("driver")
    number = job.status()["attempt"]["number"]
    with _frozen(job, "driver"):
        job.wait(lambda status: status["attempt"]["number"] > number and status["phase"] == "Running", "a new driver")
        assert driver.status() == psutil.STATUS_STOPPED
        # Resume the driver before its raylet, which would kill it. SIGTERM makes it try to write at once.
        driver.terminate()
        driver.resume()
        until(lambda: not driver.is_running(), "the old driver to end")
    assert "A later attempt has taken" in job.namespace.kubectl("logs", old["name"]).stdout
    assert job.stored()["status"]["phase"] == "Running"


@contextlib.contextmanager
def _cut_off(job, role):
    """Silently drops all packets to and from the role's pod for the duration of the block."""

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
        time.sleep(SHORT_FAULT_SECONDS)


def cut(role, job):
    """Cuts a pod off from the network until the job restarts or reports the lost worker."""
    with _cut_off(job, role):
        job.wait(lambda status: status["phase"] == "Restarting" or status.get("reason") == "WorkerLost", "the loss")


def restart_api_server(job):
    next(process for process in job.processes() if process.name() == "kube-apiserver").kill()
    until(
        lambda: job.cluster.run("kubectl", "get", "--raw=/readyz", check=False).returncode == 0,
        "the API server",
        pause=1,
    )


def fill_volume(job):
    filler = Path(job.location).parent / "filler"
    # Fill repeatedly, to also take any space that the job frees.
    for _ in range(SHORT_FAULT_SECONDS):
        assert "No space" in job.cluster.run("sh", "-c", 'cat /dev/zero >> "$0"', filler, check=False).stderr
        time.sleep(1)
    _await_reason(job, "StorageFull")
    job.cluster.run("rm", filler)


def stop_s3_during_a_save(job):
    """Kills the S3 server in the middle of a save and restarts it. Tries again if the save finished first."""
    for _ in range(20):
        server = job.s3.process
        command = [sys.executable, "-m", "tests.support.stored", "await_save", job.location]
        variables = [f"{name}={value}" for name, value in job.s3.variables.items()]
        with subprocess.Popen([*job.cluster.prefix, "env", *variables, *command], stdout=subprocess.PIPE) as watcher:
            step = int(watcher.stdout.readline())
            server.kill()
        job.s3.kill()
        _await_reason(job, "StorageUnreachable")
        cut_short = saved_step(job.status()) < step
        job.s3.start()
        if cut_short:
            return
        job.wait_until_healthy()
    raise AssertionError("the server was never stopped in time")


def run_trainer_out_of_memory(job):
    pod = job.pod("trainer")
    rank = next(process for process in job.processes(pod) if "ray::TrainerActor" in " ".join(process.cmdline()))
    Path(f"/proc/{rank.pid}/oom_score_adj").write_text("1000")  # So that the kernel picks it, and not the hog.
    job.namespace.kubectl("exec", pod["name"], "--", "python", "-c", MEMORY_HOG, check=False)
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
    assert [condition["reason"] for condition in conditions if condition["type"] == "FellBack"] == ["CheckpointDamaged"]


def _await_reason(job, reason):
    job.wait(lambda status: status.get("reason") == reason, f"the status to say {reason}", seconds=180)


def _for_roles(name, function, roles, restart_reasons=(), is_free=False):
    """Returns a `Fault` for each of the space-separated roles. `name` has a {} for the role."""
    return [Fault(name.format(role), partial(function, role), restart_reasons, is_free) for role in roles.split()]


ALL = {
    fault.name: fault
    for fault in [
        *_for_roles("kill {}", kill, "inference rollout operator"),
        *_for_roles("kill {}", kill, "driver head trainer", ("PodFailed", "PodDeleted", "WorkerLost")),
        Fault("kill vLLM's core", partial(kill, "inference", title="VLLM::")),
        *_for_roles("evict {}", evict, "inference rollout operator"),
        *_for_roles("evict {}", evict, "driver head trainer", ("Disrupted",), is_free=True),
        *_for_roles("evict {} with notice", evict_with_notice, "head trainer", ("Disrupted",), is_free=True),
        Fault("drain", drain, ("Disrupted",), is_free=True),
        Fault("delete head", delete_head, ("PodDeleted",)),
        Fault("delete RayCluster", delete_cluster, ("ClusterDeleted", "PodDeleted")),
        *_for_roles("freeze {} for a moment", freeze_for_a_moment, "driver head trainer inference rollout operator"),
        *_for_roles("freeze {}", freeze, "trainer inference", ("Stalled",)),
        Fault("freeze head", freeze_head),
        Fault("freeze driver, and thaw it once replaced", thaw_replaced_driver, ("DriverUnreachable",)),
        *_for_roles("cut {} off for a moment", cut_for_a_moment, "driver head trainer inference rollout"),
        *_for_roles("cut {} off", cut, "inference"),
        *_for_roles("cut {} off", cut, "trainer", ("Stalled", "PodFailed", "WorkerLost")),
        Fault("restart API server", restart_api_server),
        Fault("fill volume", fill_volume),
        Fault("stop S3 during a save", stop_s3_during_a_save),
        Fault("run trainer out of memory", run_trainer_out_of_memory, ("OutOfMemory",)),
        Fault("damage checkpoint and kill driver", damage_checkpoint_and_kill_driver, ("PodFailed",)),
    ]
}
