"""Builds a job's own PersistentVolumeClaim, and the record by which its run is found after the job is deleted."""

import hashlib
import re

from rljob_api import KIND, secret_names, secret_patterns
from rljob_api.base import Json
from rljob_api.launch import Launch
from rljob_api.quantities import parse_quantity
from rljob_api.status import RLJobStatus
from rljob_api.stored_runs import RUN_ANNOTATION, RUN_LABEL, StoredRun
from rljob_operator.names import JobRef
from rljob_operator.resources import pods
from rljob_operator.resources.launch import MIN_CLAIM_SIZE, claim_settings, owns_claim
from rljob_operator.resources.merge import merge
from rljob_operator.resources.template import BuildContext


def claim_size(launch: Launch, job: Json, status: RLJobStatus) -> int | str:
    """Returns the configured size, or else the larger of the chart's minimum and the preflight's estimate."""
    settings = claim_settings(launch, job)
    size: int | str = settings.get("size") or max(
        settings.get("leastSize", MIN_CLAIM_SIZE), status.claim_size or 0, key=parse_quantity
    )
    return size


def claim(ref: JobRef, launch: Launch, job: Json, status: RLJobStatus) -> Json:
    """Builds the job's claim. The job owns it, and so it is deleted with the job, until a driver may write to it."""
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": claim_size(launch, job, status)}},
    }
    if storage_class := claim_settings(launch, job).get("storageClassName"):
        spec["storageClassName"] = storage_class
    metadata = merge(ref.inherited_metadata(outlives_job=True), ref.metadata("storage")) | {"name": launch.claim}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}


def record_holder(ref: JobRef, launch: Launch) -> tuple[str, str]:
    """Returns the kind and name of the object that holds the run's record. Jobs with the same fixed folder share it."""
    if owns_claim(ref, launch):
        assert launch.claim
        return "PersistentVolumeClaim", launch.claim
    folder = re.sub("[^a-z0-9]+", "-", launch.uri.rpartition("/")[2].lower())[:24].strip("-")
    return "ConfigMap", f"{folder}-{hashlib.sha256(launch.uri.encode()).hexdigest()[:8]}-run"


def location_only(launch: Launch) -> Launch:
    """Returns a launch that says only where the run is stored, without the spec or any other setting."""
    return Launch(name=launch.name, spec={}, folder=launch.folder, uri=launch.uri, claim=launch.claim)


def run_record(context: BuildContext, job: Json, status: RLJobStatus, previous: StoredRun | None) -> StoredRun:
    """Builds the run's record. It keeps the reader pod of the `previous` record until this spec passes a preflight."""
    launch = context.launch
    location = location_only(launch)
    has_passed = status.resolved and status.attempt and status.attempt.edition == context.spec.edition
    if previous and not has_passed:
        reader = previous.reader
    else:
        reader = _without_credentials(pods.reader_pod(context, location), in_bucket=launch.claim is None)
    return StoredRun(
        uid=context.job.uid,
        launch=location,
        created=job["metadata"]["creationTimestamp"],
        phase=status.phase,
        saved_step=status.checkpoint.latest.step if status.checkpoint else None,
        exported=status.export is not None,
        reader=reader,
    )


def record_metadata(ref: JobRef, run: StoredRun) -> Json:
    """Returns the labels and annotations that store the record on its holder."""
    metadata = {
        "labels": ref.labels("storage") | {RUN_LABEL: "kept"},
        "annotations": {RUN_ANNOTATION: run.model_dump_json(exclude_none=True)},
    }
    merged: Json = merge(ref.inherited_metadata(outlives_job=True), metadata)
    return merged


def non_job_owners(holder: Json) -> list[Json]:
    """Returns the object's owner references, except those to RLJobs."""
    return [owner for owner in holder["metadata"].get("ownerReferences", []) if owner["kind"] != KIND]


def _without_credentials(reader: Json, *, in_bucket: bool) -> Json:
    """Removes the variables that may be secret from a reader pod, in place, and returns the pod.

    Reading a run needs only a bucket's keys, and any Secret or ConfigMap may be deleted together with the job.
    """
    (main,) = reader["spec"]["containers"]
    if not in_bucket:
        main.pop("envFrom", None)
    main["env"] = [
        variable
        for variable in main["env"]
        if (in_bucket and variable["name"].startswith("AWS_")) or not _may_be_secret(variable)
    ]
    return reader


def _may_be_secret(variable: Json) -> bool:
    if variable.get("valueFrom", {}).keys() & {"secretKeyRef", "configMapKeyRef"}:
        return True
    value = variable.get("value", "")
    return secret_names.is_secret(variable["name"], value) or bool(secret_patterns.find_in_setting(value))
