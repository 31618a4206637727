"""An attempt's RayCluster."""

import json
import shlex
from dataclasses import replace

from rljob_api.base import Json
from rljob_api.groups import DRIVER_SIZE, Size, WorkerGroup, driver_size, size_of, worker_groups
from rljob_api.launch import POD_IP, STORAGE_MOUNT
from rljob_api.ports import Ports
from rljob_api.spec import Sandboxes
from rljob_operator.resources import grace, keys, sandboxes
from rljob_operator.resources.merge import merge
from rljob_operator.resources.template import MIB, BuildContext, declared, template

# KubeRay runs this in the same shell as the head. Without that file, a head calls the clouds' metadata addresses.
HEAD_PRELUDE = (
    'export PYTHONUSERBASE="${PYTHONUSERBASE:-$HOME/.local}" HOME=/tmp/rljob-head'
    " && mkdir -p $HOME && echo {} > $HOME/ray_bootstrap_config.yaml"
)
# A user whom OpenShift picks has no home in the image.
WORKER_PRELUDE = '{ [ -w "$HOME" ] || export PYTHONUSERBASE="${PYTHONUSERBASE:-$HOME/.local}" HOME=/tmp; }'


def ray_cluster(plan: BuildContext, most_sandboxes: int = 2**31) -> Json:
    groups = [_workers(plan, group) for group in worker_groups(plan.spec, plan.resolved)]
    metadata = merge(plan.job.inherited(), plan.job.metadata("ray", plan.attempt))
    metadata["labels"] |= plan.queue_labels
    if plan.queue_labels:
        groups += _placeholders(plan, most_sandboxes)
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayCluster",
        "metadata": metadata,
        "spec": {"headGroupSpec": _head(plan), "workerGroupSpecs": groups},
    }


def _head(plan: BuildContext) -> Json:
    ports, size = plan.ports("head", plan.spec.driver), replace(driver_size(plan.spec), store_mib=DRIVER_SIZE.store_mib)
    container = _container(plan, ports) | {"command": [f"{HEAD_PRELUDE} && {ports.prelude}"]}
    # Others' programs use Ray's state API, which the dashboard serves.
    parameters = _start_parameters(ports, size) | {"include-dashboard": str(bool(plan.spec.entrypoint)).lower()}
    if ports.moved:
        container["ports"] += declared(gcs_server=ports.gcs)
        own = {"port": ports.gcs, "ray-client-server-port": ports.client, "dashboard-port": ports.dashboard}
        parameters |= {name: str(port) for name, port in own.items()}
    pod = template(plan, "head", plan.spec.driver, size, container, [])
    grace.hold_head(pod, ports.gcs)
    return {"rayStartParams": parameters, "template": pod}


def _workers(plan: BuildContext, group: WorkerGroup) -> Json:
    assert plan.resolved
    ports, size = plan.ports(group.role, group.settings), size_of(group, plan.resolved)
    if plan.queue_labels:  # Kueue never admits what requests a resource that its queue does not list.
        size = replace(size, disk_mib=0)
    container, volumes = _container(plan, ports), []
    if plan.spec.entrypoint and plan.spec.entrypoint.mount_storage and plan.launch.claim:
        volumes = [{"name": "rljob-storage", "persistentVolumeClaim": {"claimName": plan.launch.claim}}]
        container["volumeMounts"] = [{"name": "rljob-storage", "mountPath": STORAGE_MOUNT}]
    own = {"num-cpus": str(group.cpus), "resources": shlex.quote(json.dumps(group.resources))}
    pod = template(plan, group.role, group.settings, size, container, volumes)
    if grace.is_needed_to_save(group.role, plan.spec):
        grace.hold_worker(pod)
    return {
        "groupName": group.role,
        **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), group.settings.replicas),
        "rayStartParams": _start_parameters(ports, size) | own,
        "template": pod,
    }


def _placeholders(plan: BuildContext, most_sandboxes: int) -> list[Json]:
    """Kueue counts a group's replicas, and KubeRay makes no more than its maxReplicas.

    So the driver and the sandboxes are admitted together with the GPUs, and never wait for quota while those are held.
    """
    wanted = {"driver": (1, template(plan, "driver", plan.spec.driver, driver_size(plan.spec), {}, []))}
    if plan.spec.has_sandboxes:
        count = min((plan.spec.sandboxes or Sandboxes()).max, most_sandboxes)
        wanted[sandboxes.ROLE] = (count, sandboxes.largest(plan.spec))
    return [
        {
            "groupName": role,
            "replicas": count,
            "minReplicas": 0,
            "maxReplicas": 0,
            "rayStartParams": {},
            "template": pod,
        }
        for role, (count, pod) in wanted.items()
    ]


def _container(plan: BuildContext, ports: Ports) -> Json:
    health = {"httpGet": {"port": ports.agent, "path": "/api/local_raylet_healthz"}, "timeoutSeconds": 10}
    return {
        # KubeRay appends a template's own args. A redirection may begin their command, or stand alone.
        "command": [f"{WORKER_PRELUDE} && {ports.prelude} && </dev/null"],
        "env": keys.ray_token(plan),
        "readinessProbe": health | {"periodSeconds": 5, "failureThreshold": 24},
        "livenessProbe": health | {"periodSeconds": 10, "failureThreshold": 60},
        # Without one of this name, KubeRay declares 8080.
        **({"ports": declared(metrics=ports.ray_metrics, agent=ports.agent)} if ports.moved else {}),
    }


def _start_parameters(ports: Ports, size: Size) -> dict[str, str]:
    """These reach a shell unquoted, so no text of a user's may ever be among them."""
    return {
        "num-cpus": "0",
        "num-gpus": str(size.gpus),
        "node-ip-address": f"${POD_IP}",
        "object-store-memory": str(size.store_mib * MIB),
        **ports.of_ray,
    }
