"""The preflight, driver and reader pods. They alone mount the job's storage and files."""

from collections.abc import Iterator
from dataclasses import replace

from rljob_api import GROUP, sandboxes
from rljob_api import launch as names
from rljob_api.base import Json
from rljob_api.groups import DRIVER_SIZE, ROLES, driver_size
from rljob_api.launch import Launch
from rljob_api.status import Need
from rljob_operator.reconcile.observed import ObservedPod
from rljob_operator.resources import cluster, keys
from rljob_operator.resources.launch import LAUNCH_KEY, name_of
from rljob_operator.resources.merge import merge
from rljob_operator.resources.names import ATTEMPT_LABEL, QUEUE_LABEL, TRACKING_LABEL
from rljob_operator.resources.template import BuildContext, declared, template, variables

LAUNCH_MOUNT = "/rljob/launch"
# The label is cut to 63 characters.
NAME_ANNOTATION = f"{GROUP}/job-name"
LAUNCH_ANNOTATION = f"{GROUP}/launch"
READER_RESOURCES = {"requests": {"cpu": "50m", "memory": "256Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}}


def preflight(plan: BuildContext) -> Json:
    return _pod(plan, "preflight", "preflight", {"env": variables({names.CLAIM_MAY_GROW: "1"}) * plan.claim_may_grow})


def trial(plan: BuildContext, generation: int, beside: ObservedPod | None) -> Json:
    """A preflight of an edited spec, which changes nothing. It gets no sandbox, so any key will do for those."""
    own_key = {"name": names.SANDBOX_KEY, "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}
    edited = replace(plan, attempt=generation, resolved=None)
    pod = _pod(edited, "preflight", "preflight", {"env": [*variables({names.TRYING_EDIT: "1"}), own_key]})
    own: Json = {"metadata": {"name": plan.job.name_of("edit", generation), "labels": {names.EDIT_LABEL: "true"}}}
    if beside:
        driver_labels = {"matchLabels": plan.job.labels("driver", beside.attempt)}
        term = {"labelSelector": driver_labels, "topologyKey": "kubernetes.io/hostname"}
        own["spec"] = {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}
    whole: Json = merge(pod, own)
    return whole


def driver(plan: BuildContext, head_address: str) -> Json:
    assert plan.resolved
    host, ports = f"[{head_address}]" if ":" in head_address else head_address, plan.ports("driver", plan.spec.driver)
    values = {
        names.ATTEMPT: str(plan.attempt),
        names.RESOLVED: plan.resolved.model_dump_json(exclude_none=True),
        names.RAY_HEAD: f"{host}:{plan.ports('head', plan.spec.driver).gcs}",
    }
    if plan.saves_early:
        values[names.SAVE_EARLY] = "1"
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
    if plan.cluster and plan.cluster.queue and plan.queues_driver:
        pod["metadata"]["labels"] |= {**plan.queue_labels, QUEUE_LABEL: plan.cluster.queue}
    elif plan.cluster and plan.cluster.queue:
        # Kueue leaves alone what an admitted cluster controls. The job's own claim keeps the pod once that is gone.
        ray = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "name": plan.cluster.name, "uid": plan.cluster.uid}
        (job,) = pod["metadata"]["ownerReferences"]
        pod["metadata"]["ownerReferences"] = [job | {"controller": False}, ray | {"controller": True}]
        pod["spec"] = merge(pod["spec"], plan.cluster.placements.get("driver", {}))
    return pod


def each_kind(plan: BuildContext) -> Iterator[Json]:
    """One pod of each role, under a name that none has, for a dry run."""
    assert plan.resolved
    needs = dict.fromkeys(ROLES, Need(memory_mib=DRIVER_SIZE.memory_mib)) | plan.resolved.needs  # It may add a role.
    ray = cluster.ray_cluster(replace(plan, queue_labels={}, resolved=plan.resolved.but(needs=needs)))["spec"]
    groups = (ray["headGroupSpec"], *ray["workerGroupSpecs"])
    for pod in (preflight(plan), *(group["template"] for group in groups)):
        named = {"name": plan.job.name_of("dry-run"), "namespace": plan.job.namespace}
        yield merge(pod, {"apiVersion": "v1", "kind": "Pod", "metadata": named})


def reader(plan: BuildContext, place: Launch) -> Json:
    """Through which the command line reads a run's folder while there is no driver.

    It needs little of a node and nothing of the job's, so it can be kept as it is, and be started once the job is gone.
    """
    bare = replace(plan, launch=plan.launch.but(files=None), spec=plan.spec.but(code=None), origin_copied=True)
    pod = _pod(bare, "reader", "", {})
    metadata = pod["metadata"]
    del metadata["name"], metadata["ownerReferences"], metadata["labels"][ATTEMPT_LABEL]
    metadata["labels"].pop(TRACKING_LABEL, None)
    metadata["generateName"] = plan.job.name_of("reader-")
    metadata.setdefault("annotations", {})[LAUNCH_ANNOTATION] = place.model_dump_json(exclude_none=True)
    item = {"path": LAUNCH_KEY, "fieldRef": {"fieldPath": f"metadata.annotations['{LAUNCH_ANNOTATION}']"}}
    settings = {"name": _volume_at(LAUNCH_MOUNT), "downwardAPI": {"items": [item]}}
    main = next(each for each in pod["spec"]["containers"] if each["name"] == names.CONTAINER)
    main["command"], main["resources"] = ["python", "-m", "rljob.storage.serve", "wait"], READER_RESOURCES
    volumes = merge(pod["spec"]["volumes"], [settings], "volumes")
    # The user's Secrets and ConfigMaps may be deleted with the job. A bucket's keys may be among them.
    dropped = {volume["name"] for volume in volumes if plan.launch.claim and volume.keys() & {"secret", "configMap"}}
    main["volumeMounts"] = [mount for mount in main["volumeMounts"] if mount["name"] not in dropped]
    kept = [volume for volume in volumes if volume["name"] not in dropped]
    pod["spec"] |= {"containers": [main], "volumes": kept, "terminationGracePeriodSeconds": 1}
    if plan.launch.claim:
        pod["spec"].pop("initContainers", None)
    return pod


def _pod(plan: BuildContext, role: str, command: str, extra: Json) -> Json:
    launch, code = plan.launch, plan.spec.code
    storage = {"persistentVolumeClaim": {"claimName": launch.claim}} if launch.claim else {"emptyDir": {}}
    sources: dict[str, Json] = {
        LAUNCH_MOUNT: {"configMap": {"name": name_of(plan.job, plan.edition)}},
        names.STORAGE_MOUNT: storage,
    }
    if launch.files and launch.files.config_map:
        sources[names.FILES_MOUNT] = {"configMap": {"name": launch.files.config_map}}
    if launch.files and launch.files.secret:
        sources[names.CREDENTIALS_MOUNT] = {"secret": {"secretName": launch.files.secret}}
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
