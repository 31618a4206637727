"""Builds a job's launch: its spec with the chart's defaults, frozen so that later chart changes do not affect it."""

import hashlib
import json
import re

from pydantic import Field

from rljob_api.base import Json, StrictModel, ValidationRule
from rljob_api.errors import Refusal, validate
from rljob_api.launch import FILES_ANNOTATION, STORAGE_MOUNT, Launch, ShippedFiles, check_spec_size
from rljob_api.reasons import Reason
from rljob_api.spec import ModelCacheSpec, PodSettings, ResourcesSpec, StorageSpec
from rljob_api.spec.editable import EDITABLE_CLAIM_FIELDS
from rljob_operator.names import JobRef
from rljob_operator.resources.merge import merge

LAUNCH_KEY = "launch.json"
DEFAULT_CLASS_ANNOTATIONS = (
    "storageclass.kubernetes.io/is-default-class",
    "storageclass.beta.kubernetes.io/is-default-class",
)
CLAIM_FIELDS = ("size", "storageClassName", "retain")
MIN_CLAIM_SIZE = "20Gi"
NO_STORAGE_MESSAGE = (
    "The run has nowhere to be stored, as the cluster has no default StorageClass. Mark one as the default, or set "
    "spec.storage: storageClassName, claimName or uri. To keep nothing, not even the model, set ephemeral: true there."
)


class RoleResources(StrictModel):
    """The default resource requests and limits for each role."""

    driver: ResourcesSpec | None = None
    trainer: ResourcesSpec | None = None
    inference: ResourcesSpec | None = None
    rollout: ResourcesSpec | None = None
    reward: ResourcesSpec | None = None
    teacher: ResourcesSpec | None = None


class ChartDefaults(StrictModel):
    """The defaults for all jobs, from the chart's `defaults` value."""

    pod: PodSettings = Field(default_factory=PodSettings)
    resources: RoleResources = Field(default_factory=RoleResources)
    storage: StorageSpec | None = None
    claim_size: str = MIN_CLAIM_SIZE
    model_cache: ModelCacheSpec = Field(default_factory=ModelCacheSpec)

    rules = (
        ValidationRule(
            "storage.folder would put every job into one folder",
            "!has(self.storage) || !has(self.storage.folder)",
            lambda self: not (self.storage and self.storage.folder),
        ),
    )


def default_class(classes: list[Json]) -> str | None:
    """Returns the name of the default StorageClass, if there is one."""
    for storage_class in classes:
        annotations = storage_class["metadata"].get("annotations", {})
        if "true" in map(annotations.get, DEFAULT_CLASS_ANNOTATIONS):
            return str(storage_class["metadata"]["name"])
    return None


def effective_storage(job_storage: Json, defaults: ChartDefaults) -> Json:
    """Merges a job's spec.storage over the chart's. The chart's location applies only if the job chooses none."""
    chart_storage = defaults.storage.as_written() if defaults.storage else {}
    if job_storage.get("ephemeral") or "claimName" in job_storage or "uri" in job_storage:
        return job_storage
    if "size" in job_storage or "storageClassName" in job_storage or job_storage.get("retain") is False:
        return {name: chart_storage[name] for name in CLAIM_FIELDS if name in chart_storage} | job_storage
    if job_storage:  # Any field that remains implies that the run must outlive the job.
        chart_storage = {name: value for name, value in chart_storage.items() if name not in ("ephemeral", "retain")}
    return chart_storage | job_storage


def build_launch(job: Json, defaults: ChartDefaults) -> Launch:
    """Builds a new job's launch, which fixes where its run is stored. Raises Refusal if the job cannot run."""
    ref = JobRef.of(job)
    spec = job["spec"]
    storage = effective_storage(spec.get("storage", {}), defaults)
    folder_name = storage.get("folder", ref.folder)
    claim = storage.get("claimName")
    claim_defaults = None
    if not (claim or storage.get("uri") or storage.get("ephemeral")):
        claim = _claim_name_for_folder(folder_name) if "folder" in storage else ref.name_of("storage")
        chart_storage = defaults.storage.as_written() if defaults.storage else {}
        claim_defaults = {
            field: chart_storage[field] for field in CLAIM_FIELDS if field in chart_storage and field in storage
        }
        claim_defaults["leastSize"] = defaults.claim_size
    files = _shipped_files(job)
    if files and not files.config_map and storage.get("ephemeral"):
        raise Refusal(
            Reason.NO_STORAGE,
            "The job's files are too large for a ConfigMap, and need storage. Remove storage.ephemeral.",
        )
    folder = f"{storage.get('uri', STORAGE_MOUNT).rstrip('/')}/{folder_name}"
    launch = Launch(
        name=ref.name,
        uid=ref.uid,
        spec={},
        pod_defaults=defaults.pod.as_written(),
        resource_defaults=defaults.resources.as_written(),
        model_cache_defaults=defaults.model_cache.as_written(),
        claim_defaults=claim_defaults,
        folder=folder,
        uri=f"pvc://{claim}/{folder_name}" if claim else folder,
        files=files,
        claim=claim,
    )
    return with_spec(launch, spec)


def owns_claim(ref: JobRef, launch: Launch) -> bool:
    """Returns whether the operator creates the job's claim, as opposed to the user."""
    return launch.claim_defaults is not None or launch.claim == ref.name_of("storage")


def claim_settings(launch: Launch, job: Json) -> Json:
    """Returns the job's current size, storageClassName and retain, merged over the chart's defaults."""
    settings: Json = (launch.claim_defaults or {}) | job["spec"].get("storage", {})
    return settings


def needs_default_class(launch: Launch, job: Json) -> bool:
    """Returns whether the job's claim can only be provisioned if the cluster has a default StorageClass."""
    return owns_claim(JobRef.of(job), launch) and "storageClassName" not in claim_settings(launch, job)


def _claim_name_for_folder(folder: str) -> str:
    """Returns a claim name that depends only on the fixed folder, so that a recreated job finds the same claim."""
    readable = re.sub("[^a-z0-9]+", "-", folder.lower())[:40].strip("-")
    return f"{readable}-{hashlib.sha256(folder.encode()).hexdigest()[:8]}-storage"


def with_spec(launch: Launch, spec: Json) -> Launch:
    """Returns the launch with `spec`, its `pod` merged over the chart's. Raises Refusal if the spec is too large."""
    check_spec_size(spec)
    # storage.size and storage.retain are left out. Only the operator uses them, and a job's image may predate them.
    storage = {name: value for name, value in spec.get("storage", {}).items() if name not in EDITABLE_CLAIM_FIELDS}
    launch_spec = {name: value for name, value in spec.items() if name != "storage"}
    launch_spec["pod"] = merge(launch.pod_defaults, spec.get("pod", {}))
    if storage:
        launch_spec["storage"] = storage
    return launch.updated(spec=launch_spec)


def config_map_name(ref: JobRef, edition: str | None = None) -> str:
    """Returns the name of the ConfigMap with an edition's launch, or with the job's first launch if that is None."""
    return ref.name_of(f"launch-{edition}" if edition else "launch")


def _shipped_files(job: Json) -> ShippedFiles | None:
    """Parses the annotation in which `rljob submit` describes the job's files. Raises Refusal if it is invalid."""
    if (annotation := job["metadata"].get("annotations", {}).get(FILES_ANNOTATION)) is None:
        return None
    try:
        return validate(ShippedFiles, json.loads(annotation), FILES_ANNOTATION)
    except ValueError:
        raise Refusal(
            Reason.INVALID_SPEC, f"The annotation {FILES_ANNOTATION} is not JSON. Only rljob submit sets it."
        ) from None


def config_map(ref: JobRef, launch: Launch, edition: str | None = None) -> Json:
    """Builds the ConfigMap from which the preflight and the driver read the launch."""
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": ref.metadata("launch") | {"name": config_map_name(ref, edition)},
        "immutable": True,
        "data": {LAUNCH_KEY: launch.model_dump_json()},
    }
