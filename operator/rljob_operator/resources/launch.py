"""Fixes a job's settings as it starts, so that a later change to the chart does not reach it."""

import json

from pydantic import Field

from rljob_api.base import Json, Settings
from rljob_api.errors import Refusal, validate
from rljob_api.launch import FILES_ANNOTATION, STORAGE_MOUNT, Files, Launch, require_small
from rljob_api.spec import Pod, Storage
from rljob_operator.resources.merge import merge
from rljob_operator.resources.names import JobRef

LAUNCH_KEY = "launch.json"
DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"


class Defaults(Settings):
    """What the chart's installer set."""

    pod: Pod = Field(default_factory=Pod)
    storage: Storage | None = None
    claim_size: str = "100Gi"


def names_storage(job: Json, defaults: Defaults) -> bool:
    return "storage" in job["spec"] or defaults.storage is not None


def default_class(classes: list[Json]) -> str | None:
    marked = (
        each["metadata"] for each in classes if each["metadata"].get("annotations", {}).get(DEFAULT_CLASS) == "true"
    )
    return next((each["name"] for each in marked), None)


def launch_of(job: Json, defaults: Defaults, has_default_class: bool) -> Launch:
    ref, spec = JobRef.of(job), job["spec"]
    named = spec.get("storage") or (defaults.storage.as_written() if defaults.storage else {})
    claim = named.get("claimName") if named or not has_default_class else ref.name_of("storage")
    files = _files(job)
    if files and not files.config_map and not (named or claim):
        raise Refusal(
            "NoStorage",
            "The job's files are too large for a ConfigMap, and it has no storage to hold them. "
            "Set spec.storage.claimName or uri, or give the cluster a default StorageClass.",
        )
    folder = f"{named.get('uri', STORAGE_MOUNT).rstrip('/')}/{ref.folder}"
    launch = Launch(
        name=ref.name,
        spec={},
        pod_defaults=defaults.pod.as_written(),
        folder=folder,
        uri=f"pvc://{claim}/{ref.folder}" if claim else folder,
        files=files,
        claim=claim,
    )
    return with_spec(launch, spec)


def with_spec(launch: Launch, spec: Json) -> Launch:
    require_small(spec)
    return launch.but(spec=spec | {"pod": merge(launch.pod_defaults, spec.get("pod", {}))})


def name_of(ref: JobRef, edition: str | None = None) -> str:
    """The ConfigMap that pods of that edition of the spec read. The one without is as the job started."""
    return ref.name_of(f"launch-{edition}" if edition else "launch")


def _files(job: Json) -> Files | None:
    if (annotation := job["metadata"].get("annotations", {}).get(FILES_ANNOTATION)) is None:
        return None
    try:
        return validate(Files, json.loads(annotation), FILES_ANNOTATION)
    except ValueError:
        raise Refusal(
            "InvalidSpec", f"The annotation {FILES_ANNOTATION} is not JSON. Only rljob submit sets it."
        ) from None


def config_map(ref: JobRef, launch: Launch, edition: str | None = None) -> Json:
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": ref.metadata("launch") | {"name": name_of(ref, edition)},
        "immutable": True,
        "data": {LAUNCH_KEY: launch.model_dump_json()},
    }


def owned_claim(ref: JobRef, size: str) -> Json:
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": ref.metadata("storage"),
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}},
    }
