"""Fixes a job's settings as it starts, so that a later change to the chart does not reach it."""

import hashlib
import json
import re

from pydantic import Field

from rljob_api.base import Json, Rule, Settings
from rljob_api.errors import Refusal, validate
from rljob_api.launch import FILES_ANNOTATION, STORAGE_MOUNT, Launch, ShippedFiles, require_small
from rljob_api.reasons import Reason
from rljob_api.spec import PodSettings, Resources, Storage
from rljob_api.spec.editable import CLAIM_EDITS
from rljob_operator.resources.merge import merge
from rljob_operator.resources.names import JobRef

LAUNCH_KEY = "launch.json"
DEFAULT_CLASS = ("storageclass.kubernetes.io/is-default-class", "storageclass.beta.kubernetes.io/is-default-class")
CLAIM_FIELDS = ("size", "storageClassName", "retain")
LEAST_CLAIM = "20Gi"
NO_STORAGE = (
    "The run has nowhere to be stored, as the cluster has no default StorageClass. Mark one as the default, or set "
    "spec.storage: storageClassName, claimName or uri. To keep nothing, not even the model, set ephemeral: true there."
)


class RoleResources(Settings):
    driver: Resources | None = None
    trainer: Resources | None = None
    inference: Resources | None = None
    rollout: Resources | None = None


class Defaults(Settings):
    """What the chart's installer set."""

    pod: PodSettings = Field(default_factory=PodSettings)
    resources: RoleResources = Field(default_factory=RoleResources)
    storage: Storage | None = None
    claim_size: str = LEAST_CLAIM

    rules = (
        Rule(
            "storage.folder would put every job into one folder",
            "!has(self.storage) || !has(self.storage.folder)",
            lambda self: not (self.storage and self.storage.folder),
        ),
    )


def default_class(classes: list[Json]) -> str | None:
    for storage_class in classes:
        annotations = storage_class["metadata"].get("annotations", {})
        if "true" in map(annotations.get, DEFAULT_CLASS):
            return str(storage_class["metadata"]["name"])
    return None


def storage_of(own: Json, defaults: Defaults) -> Json:
    """The job's spec.storage over the chart's. The chart's place counts only if the job asks for none."""
    charts = defaults.storage.as_written() if defaults.storage else {}
    if own.get("ephemeral") or "claimName" in own or "uri" in own:
        return own
    if "size" in own or "storageClassName" in own or own.get("retain") is False:
        return {name: charts[name] for name in CLAIM_FIELDS if name in charts} | own
    if own:  # Each of its fields asks for a run that lasts.
        charts = {name: value for name, value in charts.items() if name not in ("ephemeral", "retain")}
    return charts | own


def launch_of(job: Json, defaults: Defaults) -> Launch:
    ref, spec = JobRef.of(job), job["spec"]
    storage = storage_of(spec.get("storage", {}), defaults)
    name, claim, claim_defaults = storage.get("folder", ref.folder), storage.get("claimName"), None
    if not (claim or storage.get("uri") or storage.get("ephemeral")):
        claim = _claim_for(name) if "folder" in storage else ref.name_of("storage")
        charts = defaults.storage.as_written() if defaults.storage else {}
        claim_defaults = {field: charts[field] for field in CLAIM_FIELDS if field in charts and field in storage}
        claim_defaults["leastSize"] = defaults.claim_size
    files = _files(job)
    if files and not files.config_map and storage.get("ephemeral"):
        raise Refusal(
            Reason.NO_STORAGE,
            "The job's files are too large for a ConfigMap, and need storage. Remove storage.ephemeral.",
        )
    folder = f"{storage.get('uri', STORAGE_MOUNT).rstrip('/')}/{name}"
    launch = Launch(
        name=ref.name,
        uid=ref.uid,
        spec={},
        pod_defaults=defaults.pod.as_written(),
        resource_defaults=defaults.resources.as_written(),
        claim_defaults=claim_defaults,
        folder=folder,
        uri=f"pvc://{claim}/{name}" if claim else folder,
        files=files,
        claim=claim,
    )
    return with_spec(launch, spec)


def owns_claim(ref: JobRef, launch: Launch) -> bool:
    """Whether the operator makes the job's claim."""
    return launch.claim_defaults is not None or launch.claim == ref.name_of("storage")


def claim_settings(launch: Launch, job: Json) -> Json:
    """The job's size, storageClassName and retain as they are now, over the chart's."""
    settings: Json = (launch.claim_defaults or {}) | job["spec"].get("storage", {})
    return settings


def needs_default_class(launch: Launch, job: Json) -> bool:
    return owns_claim(JobRef.of(job), launch) and "storageClassName" not in claim_settings(launch, job)


def _claim_for(folder: str) -> str:
    """It follows from the fixed folder alone, so that a job which is made again finds it."""
    readable = re.sub("[^a-z0-9]+", "-", folder.lower())[:40].strip("-")
    return f"{readable}-{hashlib.sha256(folder.encode()).hexdigest()[:8]}-storage"


def with_spec(launch: Launch, spec: Json) -> Launch:
    require_small(spec)
    # Only the operator acts on these, and they may be edited in a job whose image does not know them.
    storage = {name: value for name, value in spec.get("storage", {}).items() if name not in CLAIM_EDITS}
    others = {name: value for name, value in spec.items() if name != "storage"}
    pod = merge(launch.pod_defaults, spec.get("pod", {}))
    return launch.but(spec=others | {"pod": pod} | ({"storage": storage} if storage else {}))


def name_of(ref: JobRef, edition: str | None = None) -> str:
    """The ConfigMap that pods of that edition of the spec read. The one without is as the job started."""
    return ref.name_of(f"launch-{edition}" if edition else "launch")


def _files(job: Json) -> ShippedFiles | None:
    if (annotation := job["metadata"].get("annotations", {}).get(FILES_ANNOTATION)) is None:
        return None
    try:
        return validate(ShippedFiles, json.loads(annotation), FILES_ANNOTATION)
    except ValueError:
        raise Refusal(
            Reason.INVALID_SPEC, f"The annotation {FILES_ANNOTATION} is not JSON. Only rljob submit sets it."
        ) from None


def config_map(ref: JobRef, launch: Launch, edition: str | None = None) -> Json:
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": ref.metadata("launch") | {"name": name_of(ref, edition)},
        "immutable": True,
        "data": {LAUNCH_KEY: launch.model_dump_json()},
    }
