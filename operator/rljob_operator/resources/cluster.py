"""Builds the RayCluster of an attempt."""

import json
import shlex
from dataclasses import replace

from rljob_api.base import Json
from rljob_api.launch import POD_IP, STORAGE_MOUNT
from rljob_api.ports import Ports
from rljob_api.spec import SandboxesSpec
from rljob_api.worker_groups import DRIVER_SIZE, PodSize, WorkerGroup, driver_size, worker_groups, worker_size
from rljob_operator.resources import affinity, grace, keys, model_cache, sandboxes, volumes
from rljob_operator.resources.merge import merge
from rljob_operator.resources.template import MIB, BuildContext, build_pod_template, container_ports

# KubeRay runs this in the same shell as `ray start`. Without the bootstrap file, a head queries cloud metadata servers.
HEAD_PRELUDE = (
    'export PYTHONUSERBASE="${PYTHONUSERBASE:-$HOME/.local}" HOME=/tmp/rljob-head'
    " && mkdir -p $HOME && echo {} > $HOME/ray_bootstrap_config.yaml"
)
# A user ID that OpenShift assigns has no home directory in the image.
WORKER_PRELUDE = '{ [ -w "$HOME" ] || export PYTHONUSERBASE="${PYTHONUSERBASE:-$HOME/.local}" HOME=/tmp; }'


def ray_cluster(context: BuildContext, max_sandboxes: int = 2**31) -> Json:
    """Builds the RayCluster. `max_sandboxes` caps the number of sandboxes for which a queued job reserves quota."""
    groups = [_worker_group_spec(context, group) for group in worker_groups(context.spec, context.resolved)]
    metadata = merge(context.job.inherited_metadata(), context.job.metadata("ray", context.attempt))
    metadata["labels"] |= context.queue_labels
    if context.queue_labels:
        groups += _placeholder_groups(context, max_sandboxes)
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayCluster",
        "metadata": metadata,
        "spec": {"headGroupSpec": _head_group_spec(context), "workerGroupSpecs": groups},
    }


def _head_group_spec(context: BuildContext) -> Json:
    ports = context.ports("head", context.spec.driver)
    size = replace(driver_size(context.spec), store_mib=DRIVER_SIZE.store_mib)
    container = _ray_container(context, ports) | {"command": [f"{HEAD_PRELUDE} && {ports.prelude}"]}
    # Third-party entrypoints use Ray's state API, which the dashboard serves.
    parameters = _start_parameters(ports, size) | {"include-dashboard": str(context.spec.traits.full_ray).lower()}
    if ports.is_relocated:
        container["ports"] += container_ports(gcs_server=ports.gcs)
        head_ports = {"port": ports.gcs, "ray-client-server-port": ports.client, "dashboard-port": ports.dashboard}
        parameters |= {name: str(port) for name, port in head_ports.items()}
    pod = build_pod_template(context, "head", context.spec.driver, size, container, [])
    grace.add_head_prestop_hook(pod, ports.gcs)
    return {"rayStartParams": parameters, "template": pod}


def _worker_group_spec(context: BuildContext, group: WorkerGroup) -> Json:
    assert context.resolved
    ports = context.ports(group.role, group.settings)
    size = worker_size(group, context.resolved)
    if context.queue_labels:  # Kueue never admits a workload that requests a resource its queue does not list.
        size = replace(size, disk_mib=0)
    container = _ray_container(context, ports)
    ray_resources = {"num-cpus": str(group.cpus), "resources": shlex.quote(json.dumps(group.resources))}
    pod = build_pod_template(context, group.role, group.settings, size, container, [])
    if context.launch.claim and _mounts_storage(context, group.role):
        pod = volumes.with_claim(pod, context.launch.claim, "rljob-storage", {"mountPath": STORAGE_MOUNT})
    if grace.is_needed_to_save(group.role, context.spec):
        grace.add_worker_prestop_hook(pod)
    if context.model_cache_claim:
        pod = model_cache.for_reading(pod, context.model_cache_claim)
    if group.role != "rollout":  # The other pods use no GPU, and a claim may tie the driver to a node.
        pod = affinity.avoiding_nodes(pod, context.bad_nodes)
    return {
        "groupName": group.name,
        **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), group.settings.replicas),
        "rayStartParams": _start_parameters(ports, size) | ray_resources,
        "template": pod,
    }


def _mounts_storage(context: BuildContext, role: str) -> bool:
    """Returns whether the worker pods of a role mount the job's claim.

    An entrypoint's do on request. A language model's trainer does if it can, to write and read its own checkpoints.
    """
    assert context.resolved
    if context.spec.traits.workers_mount_storage:
        return True
    is_wanted = context.resolved.ranks_use_storage and context.spec.trainer.mount_storage is not False
    return role == "trainer" and context.claim_is_shared and is_wanted


def _placeholder_groups(context: BuildContext, max_sandboxes: int) -> list[Json]:
    """Returns worker groups that reserve Kueue quota for the driver and the sandboxes, but never get pods.

    Kueue counts a group's replicas, while KubeRay creates at most its maxReplicas, here 0. So the driver and the
    sandboxes are admitted together with the GPUs, and never wait for quota while the GPUs are held.
    """
    spec = context.spec
    groups = [
        _placeholder_group("driver", 1, build_pod_template(context, "driver", spec.driver, driver_size(spec), {}, []))
    ]
    if spec.has_sandboxes:
        count = min((spec.sandboxes or SandboxesSpec()).max, max_sandboxes)
        groups.append(_placeholder_group(sandboxes.SANDBOX_ROLE, count, sandboxes.placeholder_template(spec)))
    return groups


def _placeholder_group(role: str, replicas: int, pod: Json) -> Json:
    return {
        "groupName": role,
        "replicas": replicas,
        "minReplicas": 0,
        "maxReplicas": 0,
        "rayStartParams": {},
        "template": pod,
    }


def _ray_container(context: BuildContext, ports: Ports) -> Json:
    """Returns the container fields that the head and the workers have in common."""
    health_check = {"httpGet": {"port": ports.agent, "path": "/api/local_raylet_healthz"}, "timeoutSeconds": 10}
    container: Json = {
        # KubeRay appends any `args` from the user's template. A redirection is valid both before those and alone.
        "command": [f"{WORKER_PRELUDE} && {ports.prelude} && </dev/null"],
        "env": keys.ray_auth_env(context),
        "readinessProbe": health_check | {"periodSeconds": 5, "failureThreshold": 24},
        "livenessProbe": health_check | {"periodSeconds": 10, "failureThreshold": 60},
    }
    if ports.is_relocated:
        # Without a port named "metrics", KubeRay declares 8080.
        container["ports"] = container_ports(metrics=ports.ray_metrics, agent=ports.agent)
    return container


def _start_parameters(ports: Ports, size: PodSize) -> dict[str, str]:
    """Returns the common rayStartParams. They reach a shell unquoted, so they must never contain a user's text."""
    return {
        "num-cpus": "0",
        "num-gpus": str(size.gpus),
        "node-ip-address": f"${POD_IP}",
        "object-store-memory": str(size.store_mib * MIB),
        **ports.ray_start_options,
    }
