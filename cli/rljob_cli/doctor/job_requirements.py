"""The checks of what a particular job needs. Without a manifest, they apply to a job with the default settings."""

from collections.abc import Iterator
from dataclasses import replace

from rljob_api import API_VERSION, KIND, PLURAL
from rljob_api.base import Json
from rljob_api.errors import Failure, validate
from rljob_api.launch import ROLE_LABEL, Launch
from rljob_api.quantities import GPU, parse_quantity
from rljob_api.spec import RLJobSpec
from rljob_api.worker_groups import DRIVER_SIZE, worker_groups
from rljob_cli.cluster import Forbidden
from rljob_cli.doctor.context import DoctorContext, Finding, Severity
from rljob_operator.names import JobRef
from rljob_operator.resources import launch, model_cache
from rljob_operator.resources.template import BuildContext, build_pod_template

STORAGE_CLASSES_PATH = "/apis/storage.k8s.io/v1/storageclasses"
PLACEHOLDER_UID = "00000000-0000-0000-0000-000000000000"
DEFAULT_POD_COUNT = 5
"""The number of pods that the quota check assumes without a manifest."""
DEFAULT_SPEC = {
    "steps": 1,
    "model": {"name": "org/model"},
    "environments": [{"name": "tasks", "dataset": {"path": "tasks.jsonl", "rewards": [{"name": "math"}]}}],
}
"""The job that the check of the model cache assumes without a manifest."""


def check_manifest(context: DoctorContext) -> Iterator[Finding]:
    """Checks with a dry run that the API server accepts the job."""
    if job := context.job:
        metadata = {"generateName": "doctor-"}
        body = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": job.spec.as_written()}
        context.cluster.create(context.cluster.path(PLURAL), body, dry_run=True)
        yield Severity.OK, "The API server accepts it. To check its model, data and code: rljob check"


def check_storage(context: DoctorContext) -> Iterator[Finding]:
    """Reports where the job's run would be stored, and checks that there is such storage."""
    from_spec = context.job.spec.storage.as_written() if context.job and context.job.spec.storage else {}
    settings = launch.effective_storage(from_spec, context.defaults or launch.ChartDefaults())
    if settings.get("ephemeral"):
        yield Severity.WARNING, "Nothing is stored, not even the trained model, because storage.ephemeral is set."
    elif uri := settings.get("uri"):
        yield Severity.UNKNOWN, f"Runs go to {uri}. A job's preflight tests its credentials."
    elif claim := settings.get("claimName"):
        finding = _check_exists(context, "persistentvolumeclaims", claim)
        yield finding or (Severity.OK, f"Runs go to the claim {claim}.")
    elif name := settings.get("storageClassName") or launch.default_class(context.cluster.items(STORAGE_CLASSES_PATH)):
        lifetime = "is deleted with the job" if settings.get("retain") is False else "outlives the job"
        yield Severity.OK, f"A job gets a claim of the StorageClass {name}, which {lifetime}."
    else:
        yield Severity.PROBLEM, launch.NO_STORAGE_MESSAGE


def check_model_cache(context: DoctorContext) -> Iterator[Finding]:
    """Reports where a model from the hub would be downloaded to, and checks that pods can share that volume."""
    job_launch = _planned_launch(context)
    spec = validate(RLJobSpec, job_launch.spec, "spec")
    settings = model_cache.settings_of(spec, job_launch)
    offer = model_cache.candidate(spec, job_launch)
    if offer is None and not spec.may_use_the_hub:
        return
    live = context.cluster.get(context.cluster.path("persistentvolumeclaims", offer.claim)) if offer else None
    problem = model_cache.claim_problem(offer, live) if offer else None
    if offer and not problem:
        yield Severity.OK, f"Models are downloaded once, into the claim {offer.claim}."
    elif live is None and (name := settings.storage_class_name):
        if any(body["metadata"]["name"] == name for body in context.cluster.items(STORAGE_CLASSES_PATH)):
            yield Severity.UNKNOWN, f"The first job creates a claim of the StorageClass {name}, as ReadWriteMany."
        else:
            yield Severity.PROBLEM, f"The model cache's StorageClass {name} does not exist."
    elif offer and problem and offer.source != "storage":
        yield Severity.PROBLEM, problem.message
    else:
        severity = Severity.WARNING if spec.gpus and not settings.disabled else Severity.OK
        yield severity, "There is none, so each pod downloads a model from the hub in each attempt. See modelCache."


def check_pods(context: DoctorContext) -> Iterator[Finding]:
    """Checks that the job's pods would be admitted, and that the objects they refer to exist."""
    if not context.job:
        return
    planned_pods = _planned_pods(context)
    references = {reference for pod, _ in planned_pods for reference in _required_objects(pod["spec"])}
    code = context.job.spec.code
    if code and code.config_map:
        references.add(("configmaps", code.config_map))
    results = [_check_exists(context, plural, name) for plural, name in sorted(references)]
    results += [_check_admission(context, pod) for pod, _ in planned_pods]
    distinct_findings = dict.fromkeys(finding for finding in results if finding)
    if distinct_findings:
        yield from distinct_findings
    else:
        yield Severity.OK, "They would be admitted, and everything that they refer to exists."


def check_gpus(context: DoctorContext) -> Iterator[Finding]:
    """Checks that the schedulable nodes have enough GPUs for the job. GPUs that other pods use count as free."""
    nodes = [node for node in context.cluster.items("/api/v1/nodes") if not node["spec"].get("unschedulable")]
    total = sum(map(_allocatable_gpus, nodes))
    requested = context.job.spec.gpus if context.job else 0
    unschedulable = list(_unschedulable_pods(context, nodes)) if context.job else []
    if unschedulable or requested > total:
        demand = "; ".join(unschedulable) or f"{requested} GPUs"
        yield Severity.WARNING, f"The nodes have {total} GPUs, and no room for {demand}. The job waits until there is."
    elif context.job:
        yield Severity.OK, f"The nodes have {total}, and the job asks for {requested}."
    elif total:
        yield Severity.OK, f"The nodes have {total}."
    else:
        yield Severity.WARNING, f"No node offers {GPU}. If some have GPUs, install NVIDIA's device plugin."


def check_quotas(context: DoctorContext) -> Iterator[Finding]:
    """Checks that the namespace's ResourceQuotas leave room for the job's pods and GPUs."""
    demand = {
        "pods": sum(count for _, count in _planned_pods(context)) if context.job else DEFAULT_POD_COUNT,
        f"requests.{GPU}": context.job.spec.gpus if context.job else 0,
    }
    findings = []
    for quota in context.cluster.items(context.cluster.path("resourcequotas")):
        for resource, hard_limit in quota["spec"].get("hard", {}).items():
            needed = demand.get(resource.removeprefix("count/"), 0)
            if not needed:
                continue
            remaining = parse_quantity(hard_limit) - parse_quantity(quota["status"].get("used", {}).get(resource, 0))
            if needed > remaining:
                severity = Severity.PROBLEM if needed > parse_quantity(hard_limit) else Severity.WARNING
                message = f"{quota['metadata']['name']} leaves {remaining:g} of {resource}, and a job needs {needed}."
                findings.append((severity, message))
    yield from findings or [(Severity.OK, "No quota is short of pods or GPUs.")]


def _planned_job(context: DoctorContext) -> Json:
    """Returns the job as the operator would see it."""
    metadata = {"namespace": context.cluster.namespace, "name": "job", "uid": PLACEHOLDER_UID}
    if context.job is None:
        return {"metadata": metadata, "spec": DEFAULT_SPEC}
    return {"metadata": metadata | {"name": context.job.metadata.name}, "spec": context.job.spec.as_written()}


def _planned_launch(context: DoctorContext) -> Launch:
    return launch.build_launch(_planned_job(context), context.defaults or launch.ChartDefaults())


def _planned_pods(context: DoctorContext) -> list[tuple[Json, int]]:
    """Returns the template and the count of each kind of pod that the job would have.

    Resources that the preflight would estimate are left at their minimum.
    """
    settings = _planned_launch(context)
    spec = validate(RLJobSpec, settings.spec, "spec")
    build_context = BuildContext(JobRef.of(_planned_job(context)), spec, settings, 1)
    roles = [("driver", spec.driver, DRIVER_SIZE, 2)]  # The driver and the Ray head.
    roles += [
        (group.role, group.settings, replace(DRIVER_SIZE, gpus=group.gpus), group.settings.replicas)
        for group in worker_groups(spec)
    ]
    return [
        (build_pod_template(build_context, role, role_settings, size, {"image": "unknown"}, []), count)
        for role, role_settings, size, count in roles
    ]


def _unschedulable_pods(context: DoctorContext, nodes: list[Json]) -> Iterator[str]:
    """Describes each kind of pod for which too few nodes match its nodeSelector and have enough GPUs."""
    for pod, count in _planned_pods(context):
        gpus_per_pod = pod["spec"]["containers"][0]["resources"]["limits"].get(GPU, 0)
        selector = pod["spec"].get("nodeSelector", {})
        matching = [node for node in nodes if selector.items() <= node["metadata"].get("labels", {}).items()]
        if not matching or (gpus_per_pod and sum(_allocatable_gpus(node) // gpus_per_pod for node in matching) < count):
            description = f"{count} {pod['metadata']['labels'][ROLE_LABEL]} pods with {gpus_per_pod} GPUs each"
            yield description if matching == nodes else f"{description} and that nodeSelector"


def _required_objects(pod_spec: Json) -> Iterator[tuple[str, str]]:
    """Yields the plural and the name of each Secret, ConfigMap and claim that a pod cannot start without."""
    references = [("secrets", secret) for secret in pod_spec.get("imagePullSecrets", [])]
    for container in pod_spec["containers"] + pod_spec.get("initContainers", []):
        value_sources = [variable.get("valueFrom", {}) for variable in container.get("env", [])]
        for source in container.get("envFrom", []) + value_sources:
            references += [("secrets", source.get(key)) for key in ("secretRef", "secretKeyRef")]
            references += [("configmaps", source.get(key)) for key in ("configMapRef", "configMapKeyRef")]
    for volume in pod_spec["volumes"]:
        references += [("secrets", volume.get("secret")), ("configmaps", volume.get("configMap"))]
        references += [("persistentvolumeclaims", volume.get("persistentVolumeClaim"))]
    for plural, reference in references:
        if not reference or reference.get("optional"):
            continue
        if name := reference.get("name") or reference.get("secretName") or reference.get("claimName"):
            yield plural, name


def _check_exists(context: DoctorContext, plural: str, name: str) -> Finding | None:
    """Returns a finding unless the object is known to exist."""
    try:
        body = context.cluster.get(context.cluster.path(plural, name))
    except Forbidden:
        return Severity.UNKNOWN, f"You lack permission to read {plural}/{name}."
    return None if body else (Severity.PROBLEM, f"{plural}/{name} does not exist in {context.cluster.namespace}.")


def _check_admission(context: DoctorContext, pod: Json) -> Finding | None:
    """Creates the pod as a dry run, and returns a finding unless that succeeds."""
    body = pod | {"apiVersion": "v1", "kind": "Pod", "metadata": pod["metadata"] | {"name": "rljob-doctor"}}
    try:
        context.cluster.create(context.cluster.path("pods"), body, dry_run=True)
    except Failure as failure:
        if "cannot create resource" in failure.message:
            return Severity.UNKNOWN, "You may not create pods, so their admission cannot be checked."
        severity = Severity.WARNING if "exceeded quota" in failure.message else Severity.PROBLEM
        return severity, failure.message
    return None


def _allocatable_gpus(node: Json) -> int:
    return int(parse_quantity(node["status"].get("allocatable", {}).get(GPU, 0)))
