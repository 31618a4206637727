"""Builds the operator's `BuildContext` for a test job, and inspects the pods that are built from it."""

from rljob_operator.names import JobRef
from rljob_operator.resources import cluster, pods
from rljob_operator.resources.launch import ChartDefaults, build_launch
from rljob_operator.resources.template import BuildContext
from tests.support import jobs

UID = "0123abcd-0000-0000-0000-000000000000"
RESOLVED = jobs.RESOLVED


def job(annotations=None, **changes):
    """Returns the metadata and spec of an RLJob, with `changes` applied to the smallest valid spec."""
    return {
        "metadata": {"namespace": "ns", "name": "demo", "uid": UID, "annotations": annotations or {}},
        "spec": jobs.SMALLEST | changes,
    }


def build_context(defaults=None, resolved=RESOLVED, attempt=1, **changes):
    """Returns the `BuildContext` of a job. `defaults` are the chart's defaults, and `changes` go into the spec."""
    launch = build_launch(job(**changes), ChartDefaults.model_validate(defaults or {"pod": {"image": "ours"}}))
    return BuildContext(JobRef.of(job()), jobs.spec(**launch.spec), launch, attempt, resolved)


def all_pods(context):
    """Returns the job's pods and pod templates by role."""
    ray = cluster.ray_cluster(context)["spec"]
    workers = {group["groupName"]: group["template"] for group in ray["workerGroupSpecs"]}
    return {
        "preflight": pods.preflight_pod(context),
        "driver": pods.driver_pod(context, "head"),
        "head": ray["headGroupSpec"]["template"],
        **workers,
    }


def main_container(pod):
    return pod["spec"]["containers"][0]


def env(pod):
    """Returns the main container's environment variables, each with its `value` or its `valueFrom`."""
    return {variable["name"]: variable.get("value") or variable["valueFrom"] for variable in main_container(pod)["env"]}
