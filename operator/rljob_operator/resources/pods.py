"""Builds the preflight, download, driver and reader pods. KubeRay creates the Ray pods."""

from collections.abc import Iterator
from dataclasses import replace

from rljob_api import GROUP, sandboxes
from rljob_api import launch as names
from rljob_api.base import Json
from rljob_api.launch import Launch
from rljob_api.status import ResourceEstimate
from rljob_api.worker_groups import DRIVER_SIZE, PodSize, driver_size, worker_groups
from rljob_operator.names import ATTEMPT_LABEL, QUEUE_LABEL, TRACKING_LABEL
from rljob_operator.reconcile.observed import ObservedPod
from rljob_operator.resources import cluster, keys, model_cache, stored_episodes
from rljob_operator.resources.launch import LAUNCH_KEY, config_map_name
from rljob_operator.resources.merge import merge
from rljob_operator.resources.template import BuildContext, build_pod_template, container_ports, env_vars

LAUNCH_MOUNT = "/rljob/launch"
# The job's full name. The label with its name is cut to 63 characters.
NAME_ANNOTATION = f"{GROUP}/job-name"
LAUNCH_ANNOTATION = f"{GROUP}/launch"
READER_RESOURCES = {"requests": {"cpu": "50m", "memory": "256Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}}


def preflight_pod(context: BuildContext) -> Json:
    """Builds the pod that validates the job before it takes any GPU."""
    env = env_vars({names.CLAIM_MAY_GROW: "1"}) if context.claim_may_grow else []
    return _base_pod(context, "preflight", "preflight", {"env": env})


def download_pod(context: BuildContext) -> Json:
    """Builds the pod that fills the model cache. It does not mount the job's storage or files."""
    assert context.resolved and context.resolved.model_cache
    cache = context.resolved.model_cache
    ports = context.ports("driver", context.spec.driver)
    env = {names.RESOLVED: context.resolved.model_dump_json(exclude_none=True), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if ports.is_relocated:
        env[names.FIRST_PORT] = str(ports.agent)
    container = {
        "env": [*env_vars(env), keys.secret_env_var(context, names.SYNC_KEY, "sync")],
        "ports": container_ports(sync=ports.sync),
    }
    bare_context = replace(context, launch=context.launch.updated(claim=None, files=None))
    size = replace(DRIVER_SIZE, memory_mib=DRIVER_SIZE.memory_mib + cache.memory_mib)
    return model_cache.for_writing(_base_pod(bare_context, "download", "download", container, size), cache.claim)


def edit_check_pod(context: BuildContext, generation: int, colocate_with: ObservedPod | None) -> Json:
    """Builds a preflight pod that checks an edited spec and changes nothing.

    If `colocate_with` is a driver pod, the check pod must run on the same node.
    """
    # This pod gets no sandboxes, so any value will do as their key.
    dummy_key = {"name": names.SANDBOX_KEY, "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}
    edit_context = replace(context, attempt=generation, resolved=None)
    pod = _base_pod(edit_context, "preflight", "preflight", {"env": [*env_vars({names.TRYING_EDIT: "1"}), dummy_key]})
    patch: Json = {"metadata": {"name": context.job.name_of("edit", generation), "labels": {names.EDIT_LABEL: "true"}}}
    if colocate_with:
        driver_labels = {"matchLabels": context.job.labels("driver", colocate_with.attempt)}
        term = {"labelSelector": driver_labels, "topologyKey": "kubernetes.io/hostname"}
        patch["spec"] = {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}
    merged: Json = merge(pod, patch)
    return merged


def driver_pod(context: BuildContext, head_address: str) -> Json:
    """Builds the driver pod, which connects to the Ray head at `head_address`."""
    assert context.resolved
    head_host = f"[{head_address}]" if ":" in head_address else head_address
    ports = context.ports("driver", context.spec.driver)
    env = {
        names.ATTEMPT: str(context.attempt),
        names.RESOLVED: context.resolved.model_dump_json(exclude_none=True),
        names.RAY_HEAD: f"{head_host}:{context.ports('head', context.spec.driver).gcs}",
    }
    if context.saves_early:
        env[names.SAVE_EARLY] = "1"
    declared_ports = container_ports(sync=ports.sync, metrics=ports.metrics)
    if ports.is_relocated:
        env[names.FIRST_PORT] = str(ports.agent)
        declared_ports += container_ports(agent=ports.agent)
    if context.spec.has_sandboxes:
        declared_ports += container_ports(sandboxes=sandboxes.PORT)
    container = {
        "env": [*env_vars(env), keys.secret_env_var(context, names.SYNC_KEY, "sync"), *keys.ray_auth_env(context)],
        "ports": declared_ports,
    }
    patch = {"metadata": {"annotations": {NAME_ANNOTATION: context.job.name}}}
    pod: Json = merge(_base_pod(context, "driver", "train", container, driver_size(context.spec)), patch)
    if context.model_cache_claim:
        pod = model_cache.for_reading(pod, context.model_cache_claim)
    ray = context.cluster
    if ray and ray.queue and context.queues_driver:
        pod["metadata"]["labels"] |= {**context.queue_labels, QUEUE_LABEL: ray.queue}
    elif ray and ray.queue:
        # Kueue ignores a pod whose controller is an admitted RayCluster. The job stays an owner too, so that the pod
        # is not garbage-collected with the cluster.
        cluster_owner = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "name": ray.name, "uid": ray.uid}
        (job_owner,) = pod["metadata"]["ownerReferences"]
        pod["metadata"]["ownerReferences"] = [job_owner | {"controller": False}, cluster_owner | {"controller": True}]
        pod["spec"] = merge(pod["spec"], ray.placements.get("driver", {}))
    return pod


def dry_run_pods(context: BuildContext) -> Iterator[Json]:
    """Yields a preflight pod and a pod of each Ray group for the API server to validate, under an unused name."""
    assert context.resolved
    # An edit may add a role for which the preflight has not estimated any needs yet.
    group_names = [group.name for group in worker_groups(context.spec, context.resolved)]
    needs = dict.fromkeys(group_names, ResourceEstimate(memory_mib=DRIVER_SIZE.memory_mib)) | context.resolved.needs
    ray = cluster.ray_cluster(replace(context, queue_labels={}, resolved=context.resolved.updated(needs=needs)))["spec"]
    groups = (ray["headGroupSpec"], *ray["workerGroupSpecs"])
    for pod in (preflight_pod(context), *(group["template"] for group in groups)):
        metadata = {"name": context.job.name_of("dry-run"), "namespace": context.job.namespace}
        yield merge(pod, {"apiVersion": "v1", "kind": "Pod", "metadata": metadata})


def reader_pod(context: BuildContext, location: Launch) -> Json:
    """Builds the pod through which the CLI reads a run folder while there is no driver.

    The pod is small, and needs none of the objects that are deleted with the job. So it can be stored in the run's
    record, and be started after the job is deleted. `location` is a launch that says only where the run is.
    """
    bare_context = replace(
        context, launch=context.launch.updated(files=None), spec=context.spec.updated(code=None), origin_copied=True
    )
    pod = _base_pod(bare_context, "reader", "", {})
    metadata = pod["metadata"]
    del metadata["name"], metadata["ownerReferences"], metadata["labels"][ATTEMPT_LABEL]
    metadata["labels"].pop(TRACKING_LABEL, None)
    metadata["generateName"] = context.job.name_of("reader-")
    # The launch comes from an annotation through the downward API, instead of from the job's ConfigMap.
    metadata.setdefault("annotations", {})[LAUNCH_ANNOTATION] = location.model_dump_json(exclude_none=True)
    launch_file = {"path": LAUNCH_KEY, "fieldRef": {"fieldPath": f"metadata.annotations['{LAUNCH_ANNOTATION}']"}}
    launch_volume = {"name": _volume_name(LAUNCH_MOUNT), "downwardAPI": {"items": [launch_file]}}
    main = next(container for container in pod["spec"]["containers"] if container["name"] == names.CONTAINER)
    main["command"] = ["python", "-m", "rljob.storage.serve", "wait"]
    main["resources"] = READER_RESOURCES
    volumes = merge(pod["spec"]["volumes"], [launch_volume], "volumes")
    # The user's Secrets and ConfigMaps may be deleted with the job. They stay only for a bucket, whose keys they hold.
    dropped = {volume["name"] for volume in volumes if context.launch.claim and volume.keys() & {"secret", "configMap"}}
    main["volumeMounts"] = [mount for mount in main["volumeMounts"] if mount["name"] not in dropped]
    kept_volumes = [volume for volume in volumes if volume["name"] not in dropped]
    pod["spec"] |= {"containers": [main], "volumes": kept_volumes, "terminationGracePeriodSeconds": 1}
    if context.launch.claim:
        pod["spec"].pop("initContainers", None)
    return pod


def _base_pod(
    context: BuildContext, role: str, command: str, container_patch: Json, size: PodSize = DRIVER_SIZE
) -> Json:
    """Builds a pod that runs `python -m rljob.driver COMMAND`, with the job's launch, storage and files mounted."""
    launch = context.launch
    code = context.spec.code
    storage = {"persistentVolumeClaim": {"claimName": launch.claim}} if launch.claim else {"emptyDir": {}}
    sources_by_path: dict[str, Json] = {
        LAUNCH_MOUNT: {"configMap": {"name": config_map_name(context.job, context.edition)}},
        names.STORAGE_MOUNT: storage,
    }
    if launch.files and launch.files.config_map:
        sources_by_path[names.FILES_MOUNT] = {"configMap": {"name": launch.files.config_map}}
    if launch.files and launch.files.secret:
        sources_by_path[names.CREDENTIALS_MOUNT] = {"secret": {"secretName": launch.files.secret}}
    if role == "preflight" and not context.origin_copied:
        for path, claim in stored_episodes.claims_to_mount(launch).items():
            sources_by_path[path] = {"persistentVolumeClaim": {"claimName": claim, "readOnly": True}}
    if code and code.config_map:
        # The volume is optional so that the preflight can start, and report that the ConfigMap is missing.
        sources_by_path[names.CODE_MOUNT] = {"configMap": {"name": code.config_map, "optional": True}}
    container: Json = {
        "command": ["python", "-m", "rljob.driver", command],
        "env": env_vars({names.LAUNCH_FILE: f"{LAUNCH_MOUNT}/{LAUNCH_KEY}", "PYTHONUNBUFFERED": "1"}),
        "volumeMounts": [{"name": _volume_name(path), "mountPath": path} for path in sources_by_path],
    }
    if context.spec.has_sandboxes and role in ("preflight", "driver"):
        container["env"].append(keys.secret_env_var(context, names.SANDBOX_KEY, "sandboxes"))
    offer = context.model_cache_offer if role == "preflight" else None
    if offer:
        container["env"] += env_vars({names.MODEL_CACHE_OFFER: offer.model_dump_json()})
    volumes = [{"name": _volume_name(path), **source} for path, source in sources_by_path.items()]
    pod = build_pod_template(context, role, context.spec.driver, size, merge(container, container_patch), volumes)
    metadata = context.job.metadata(role, context.attempt)
    merged: Json = merge(pod, {"apiVersion": "v1", "kind": "Pod", "metadata": metadata})
    return model_cache.for_preflight(merged, offer.claim) if offer else merged


def _volume_name(mount_path: str) -> str:
    return mount_path.strip("/").replace("/", "-")
