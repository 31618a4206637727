"""From the end of the preflight to the first line of work on a Ray worker, beside a RayJob with its defaults.

Both run the same program, on a head and one worker, from an image that the node has. A RayJob has no preflight, so its
time is from its creation. Ours is also measured for a job of our own trainer, whose first line is an environment's.
"""

import datetime
import json
import re
import time

from benchmarks import turns
from tests.support import jobs
from tests.support.cluster import OwnCluster
from tests.support.runs import until

PROGRAM = (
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


def first_line(namespace, selector):
    def logged():
        found = re.findall(
            r"began at ([\d.]+)", namespace.kubectl("logs", "-l", selector, "--tail=-1", check=False).stdout
        )
        return min(map(float, found), default=None)

    return until(logged, "the first line of work", pause=3)


def clear(namespace):
    namespace.kubectl("delete", "rljobs,rayjobs", "--all", "--cascade=foreground", "--wait=false")
    namespace.kubectl("delete", "pods", "--all", "--grace-period=0", "--force")
    until(lambda: not namespace.items("pods"), "the pods to go", pause=1)
    time.sleep(3)


def of_ours(namespace, spec):
    created = time.time()
    namespace.apply(jobs.manifest(spec))
    began = first_line(namespace, "rljob.dev/role=driver")
    # The times in a pod's status are whole seconds, and those of its log are not.
    last = namespace.kubectl("logs", "-l", "rljob.dev/role=preflight", "--timestamps", "--tail=1").stdout
    assert "PreflightPassed" in last, last
    checked = datetime.datetime.fromisoformat(last.split()[0]).timestamp()
    clear(namespace)
    return {"preflight": round(checked - created, 1), "start": round(began - checked, 1)}


def ray_job(pod):
    """The pods are as the restricted level demands, and the head calls no cloud's metadata address."""
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "HOME": "/tmp"}
    container = {
        "name": "ray",
        "image": pod["image"],
        "env": pod["env"] + [{"name": name, "value": value} for name, value in quiet.items()],
        "volumeMounts": [*pod["volumeMounts"], {"name": "tmp", "mountPath": "/tmp"}],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "resources": {"requests": {"cpu": "100m", "memory": "4Gi"}},
    }

    def template(**more):
        security = {"runAsNonRoot": True, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}}
        volumes = [*pod["volumes"], {"name": "tmp", "emptyDir": {}}]
        return {"spec": {"containers": [container | more], "volumes": volumes, "securityContext": security}}

    head = template(command=["echo {} > ~/ray_bootstrap_config.yaml"])
    workers = {"groupName": "workers", "replicas": 1, "minReplicas": 1, "maxReplicas": 1, "template": template()}
    cluster = {
        "rayVersion": "2.61.0",
        "headGroupSpec": {"template": head, "rayStartParams": {"num-cpus": "0"}},
        "workerGroupSpecs": [workers | {"rayStartParams": {"num-cpus": "1"}}],
    }
    submitter = {"spec": template()["spec"] | {"restartPolicy": "Never"}}
    spec = {
        "entrypoint": f"python -c {json.dumps(PROGRAM)}",
        "rayClusterSpec": cluster,
        "submitterPodTemplate": submitter,
    }
    return {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": {"name": "peer"}, "spec": spec}


def measure(cluster):
    def program(_):
        return of_ours(cluster.namespace(), {"steps": 1, "entrypoint": {"command": ["python", "-c", PROGRAM]}})

    def trainer(_):
        namespace, environments = cluster.namespace(), [{"name": "pole", "gymnasium": {"class": "pole:make"}}]
        namespace.kubectl("create", "configmap", "code", f"--from-literal=pole.py={ENVIRONMENT}")
        return of_ours(namespace, {"steps": 1000, "environments": environments, "code": {"configMap": "code"}})

    def rayjob(_):
        namespace, created = cluster.namespace(), time.time()
        namespace.apply(ray_job(cluster.values["defaults"]["pod"]))
        began = first_line(namespace, "job-name=peer")
        clear(namespace)
        return round(began - created, 1)

    *ours, theirs = turns.in_turn(program, trainer, rayjob)
    for what, own in zip(("the same program", "our trainer"), ours, strict=True):
        yield turns.ratio(
            f"start: a RayJob's seconds, over ours with {what}", theirs, [each["start"] for each in own], 2
        )


def run():
    cluster = OwnCluster()
    try:
        cluster.start()
        yield from measure(cluster)
    finally:
        cluster.stop()
