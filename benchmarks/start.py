"""Compares the time until a job's first code runs on a Ray worker with that of a RayJob with default settings.

Both run the same entrypoint on a head and one worker, from an image that the node already has. An RLJob is timed from
the end of its preflight, and a RayJob, which has none, from its creation. An RLJob with the built-in trainer is also
timed, until it creates its first environment.
"""

import datetime
import json
import re
import time

from benchmarks import comparison
from tests.support import jobs
from tests.support.cluster import OneNodeCluster
from tests.support.runs import until

ENTRYPOINT = (
    "import ray, time; ray.init(); "
    "print('began at', ray.get(ray.remote(num_cpus=1)(lambda: time.time()).remote()), flush=True)"
)
ENVIRONMENT = """
import os, time, gymnasium
def make():
    if "RAY_JOB_ID" in os.environ:
        print("began at", time.time(), flush=True)
    return gymnasium.make("CartPole-v1")
"""


def wait_for_work(namespace, selector):
    """Waits until one of the selected pods logs that work began, and returns the earliest such time."""

    def logged():
        times = re.findall(
            r"began at ([\d.]+)", namespace.kubectl("logs", "-l", selector, "--tail=-1", check=False).stdout
        )
        return min(map(float, times), default=None)

    return until(logged, "the first line of work", pause=3)


def clear(namespace):
    """Deletes all jobs and pods in the namespace."""
    namespace.kubectl("delete", "rljobs,rayjobs", "--all", "--cascade=foreground", "--wait=false")
    namespace.kubectl("delete", "pods", "--all", "--grace-period=0", "--force")
    until(lambda: not namespace.items("pods"), "the pods to go", pause=1)
    time.sleep(3)


def time_rljob(namespace, spec):
    """Runs an RLJob, and returns the seconds of its preflight and the seconds from then until work began."""
    created = time.time()
    namespace.apply(jobs.manifest(spec))
    began = wait_for_work(namespace, "rljob.dev/role=driver")
    # Take the time from the pod's log, because its status has only whole seconds.
    last = namespace.kubectl("logs", "-l", "rljob.dev/role=preflight", "--timestamps", "--tail=1").stdout
    assert "PreflightPassed" in last, last
    checked = datetime.datetime.fromisoformat(last.split()[0]).timestamp()
    clear(namespace)
    return {"preflight": round(checked - created, 1), "start": round(began - checked, 1)}


def ray_job(pod):
    """Returns the RayJob.

    Its pods meet the restricted Pod Security level, and its head calls no cloud metadata service.
    """
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "HOME": "/tmp"}
    container = {
        "name": "ray",
        "image": pod["image"],
        "env": pod["env"] + [{"name": name, "value": value} for name, value in variables.items()],
        "volumeMounts": [*pod["volumeMounts"], {"name": "tmp", "mountPath": "/tmp"}],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "resources": {"requests": {"cpu": "100m", "memory": "4Gi"}},
    }

    def template(**overrides):
        security = {"runAsNonRoot": True, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}}
        volumes = [*pod["volumes"], {"name": "tmp", "emptyDir": {}}]
        return {"spec": {"containers": [container | overrides], "volumes": volumes, "securityContext": security}}

    head = template(command=["echo {} > ~/ray_bootstrap_config.yaml"])
    workers = {"groupName": "workers", "replicas": 1, "minReplicas": 1, "maxReplicas": 1, "template": template()}
    cluster = {
        "rayVersion": "2.61.0",
        "headGroupSpec": {"template": head, "rayStartParams": {"num-cpus": "0"}},
        "workerGroupSpecs": [workers | {"rayStartParams": {"num-cpus": "1"}}],
    }
    submitter = {"spec": template()["spec"] | {"restartPolicy": "Never"}}
    spec = {
        "entrypoint": f"python -c {json.dumps(ENTRYPOINT)}",
        "rayClusterSpec": cluster,
        "submitterPodTemplate": submitter,
    }
    return {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": {"name": "peer"}, "spec": spec}


def measure(cluster):
    def entrypoint(_):
        return time_rljob(cluster.namespace(), {"steps": 1, "entrypoint": {"command": ["python", "-c", ENTRYPOINT]}})

    def trainer(_):
        namespace = cluster.namespace()
        environments = [{"name": "pole", "gymnasium": {"class": "pole:make"}}]
        namespace.kubectl("create", "configmap", "code", f"--from-literal=pole.py={ENVIRONMENT}")
        return time_rljob(namespace, {"steps": 1000, "environments": environments, "code": {"configMap": "code"}})

    def rayjob(_):
        namespace = cluster.namespace()
        created = time.time()
        namespace.apply(ray_job(cluster.values["defaults"]["pod"]))
        began = wait_for_work(namespace, "job-name=peer")
        clear(namespace)
        return round(began - created, 1)

    *ours, theirs = comparison.alternate(entrypoint, trainer, rayjob)
    for label, rounds in zip(("the same program", "our trainer"), ours, strict=True):
        yield comparison.median_ratio(
            f"start: a RayJob's seconds, over ours with {label}", theirs, [result["start"] for result in rounds], 2
        )


def run():
    cluster = OneNodeCluster()
    try:
        cluster.start()
        yield from measure(cluster)
    finally:
        cluster.stop()
