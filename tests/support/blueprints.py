"""A job as the operator's builders take it, and the pods that they make of it."""

from rljob_operator.names import JobRef
from rljob_operator.resources import cluster, pods
from rljob_operator.resources.launch import ChartDefaults, build_launch
from rljob_operator.resources.template import BuildContext
from tests.support import jobs

UID = "0123abcd-0000-0000-0000-000000000000"
RESOLVED = jobs.RESOLVED


def job(annotations=None, **changes):
    return {
        "metadata": {"namespace": "ns", "name": "demo", "uid": UID, "annotations": annotations or {}},
        "spec": jobs.SMALLEST | changes,
    }


def blueprint(defaults=None, resolved=RESOLVED, attempt=1, **changes):
    launch = build_launch(job(**changes), ChartDefaults.model_validate(defaults or {"pod": {"image": "ours"}}))
    return BuildContext(JobRef.of(job()), jobs.spec(**launch.spec), launch, attempt, resolved)


def all_pods(plan):
    ray = cluster.ray_cluster(plan)["spec"]
    workers = {group["groupName"]: group["template"] for group in ray["workerGroupSpecs"]}
    return {
        "preflight": pods.preflight_pod(plan),
        "driver": pods.driver_pod(plan, "head"),
        "head": ray["headGroupSpec"]["template"],
        **workers,
    }


def main(pod):
    return pod["spec"]["containers"][0]


def env(pod):
    return {each["name"]: each.get("value") or each["valueFrom"] for each in main(pod)["env"]}
