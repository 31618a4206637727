"""The preflight, driver and reader pods. They alone mount the job's storage and files."""

from dataclasses import replace

from rljob_api import GROUP, sandboxes
from rljob_api import launch as names
from rljob_api.base import Json
from rljob_api.groups import DRIVER_SIZE, driver_size
from rljob_operator.resources import keys
from rljob_operator.resources.launch import LAUNCH_KEY, name_of
from rljob_operator.resources.merge import merge
from rljob_operator.resources.template import Blueprint, declared, template, variables

LAUNCH_MOUNT = "/rljob/launch"
# The label is cut to 63 characters.
NAME_ANNOTATION = f"{GROUP}/job-name"
READER_RESOURCES = {"requests": {"cpu": "50m", "memory": "256Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}}


def preflight(plan: Blueprint) -> Json:
    return _pod(plan, "preflight", "preflight", {})


def driver(plan: Blueprint, head_address: str) -> Json:
    assert plan.resolved
    host, ports = f"[{head_address}]" if ":" in head_address else head_address, plan.ports("driver", plan.spec.driver)
    values = {
        names.ATTEMPT: str(plan.attempt),
        names.RESOLVED: plan.resolved.model_dump_json(exclude_none=True),
        names.RAY_HEAD: f"{host}:{plan.ports('head', plan.spec.driver).gcs}",
    }
    listening = declared(sync=ports.sync, metrics=ports.metrics)
    if ports.moved:
        values[names.FIRST_PORT] = str(ports.agent)
        listening += declared(agent=ports.agent)
    listening += declared(sandboxes=sandboxes.PORT) * plan.spec.has_sandboxes
    container = {
        "env": [*variables(values), keys.variable(plan, names.SYNC_KEY, "sync"), *keys.ray_token(plan)],
        "ports": listening,
    }
    pod: Json = merge(
        _pod(plan, "driver", "train", container), {"metadata": {"annotations": {NAME_ANNOTATION: plan.job.name}}}
    )
    if plan.cluster and plan.cluster.queue:
        # Kueue leaves alone what an admitted cluster controls. The job's own claim keeps the pod once that is gone.
        cluster = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "name": plan.cluster.name, "uid": plan.cluster.uid}
        (job,) = pod["metadata"]["ownerReferences"]
        pod["metadata"]["ownerReferences"] = [job | {"controller": False}, cluster | {"controller": True}]
        pod["spec"] = merge(pod["spec"], plan.cluster.placements.get("driver", {}))
    return pod


def reader(plan: Blueprint, suffix: str) -> Json:
    """Through which the command line reads the run's folder while there is no driver. It needs little of a node."""
    pod = _pod(replace(plan, origin_copied=True), "reader", "", {})
    pod["metadata"]["name"] = plan.job.name_of(f"reader-{suffix}")
    # A job that is edited while it is suspended has no ConfigMap of that edition yet.
    settings = next(each for each in pod["spec"]["volumes"] if each["name"] == _volume_at(LAUNCH_MOUNT))
    settings["configMap"]["name"] = name_of(plan.job)
    main = next(each for each in pod["spec"]["containers"] if each["name"] == names.CONTAINER)
    main["command"], main["resources"] = ["python", "-m", "rljob.storage.serve", "wait"], READER_RESOURCES
    pod["spec"] |= {"containers": [main], "terminationGracePeriodSeconds": 1}
    return pod


def _pod(plan: Blueprint, role: str, command: str, extra: Json) -> Json:
    launch, code = plan.launch, plan.spec.code
    storage = {"persistentVolumeClaim": {"claimName": launch.claim}} if launch.claim else {"emptyDir": {}}
    sources: dict[str, Json] = {
        LAUNCH_MOUNT: {"configMap": {"name": name_of(plan.job, plan.edition)}},
        names.STORAGE_MOUNT: storage,
    }
    if launch.files and launch.files.config_map:
        sources[names.FILES_MOUNT] = {"configMap": {"name": launch.files.config_map}}
    if role == "preflight" and launch.source and launch.source.claim and not plan.origin_copied:
        sources[names.ORIGIN_MOUNT] = {"persistentVolumeClaim": {"claimName": launch.source.claim, "readOnly": True}}
    if code and code.config_map:
        # Optional, so that the preflight starts, and can say that it is missing.
        sources[names.CODE_MOUNT] = {"configMap": {"name": code.config_map, "optional": True}}
    volume = {path: _volume_at(path) for path in sources}
    container: Json = {
        "command": ["python", "-m", "rljob.driver", command],
        "env": variables({names.LAUNCH_FILE: f"{LAUNCH_MOUNT}/{LAUNCH_KEY}", "PYTHONUNBUFFERED": "1"}),
        "volumeMounts": [{"name": volume[path], "mountPath": path} for path in sources],
    }
    if plan.spec.has_sandboxes and role != "reader":
        container["env"].append(keys.variable(plan, names.SANDBOX_KEY, "sandboxes"))
    volumes = [{"name": volume[path], **source} for path, source in sources.items()]
    size = driver_size(plan.spec) if role == "driver" else DRIVER_SIZE
    pod = template(plan, role, plan.spec.driver, size, merge(container, extra), volumes)
    whole: Json = merge(pod, {"apiVersion": "v1", "kind": "Pod", "metadata": plan.job.metadata(role, plan.attempt)})
    return whole


def _volume_at(path: str) -> str:
    return path.strip("/").replace("/", "-")
