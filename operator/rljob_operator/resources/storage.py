"""A job's own claim, and the record by which a run is found once its job is gone."""

import hashlib
import re

from rljob_api import KIND, secret_forms, secret_names
from rljob_api.base import Json
from rljob_api.kept import RUN_ANNOTATION, RUN_LABEL, KeptRun
from rljob_api.launch import Launch
from rljob_api.quantities import amount
from rljob_api.status import RLJobStatus
from rljob_operator.resources import pods
from rljob_operator.resources.launch import LEAST_CLAIM, claim_settings, owns_claim
from rljob_operator.resources.merge import merge
from rljob_operator.resources.names import JobRef
from rljob_operator.resources.template import BuildContext


def claim_size(launch: Launch, job: Json, status: RLJobStatus) -> int | str:
    settings = claim_settings(launch, job)
    size: int | str = settings.get("size") or max(
        settings.get("leastSize", LEAST_CLAIM), status.claim_size or 0, key=amount
    )
    return size


def claim(ref: JobRef, launch: Launch, job: Json, status: RLJobStatus) -> Json:
    """It is the job's, and goes with it, until a driver may write to it."""
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": claim_size(launch, job, status)}},
    }
    if name := claim_settings(launch, job).get("storageClassName"):
        spec["storageClassName"] = name
    metadata = merge(ref.inherited(lasting=True), ref.metadata("storage")) | {"name": launch.claim}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}


def holder_of(ref: JobRef, launch: Launch) -> tuple[str, str]:
    """The kind and name of what holds the record. Jobs that share a fixed folder share it."""
    if owns_claim(ref, launch):
        assert launch.claim
        return "PersistentVolumeClaim", launch.claim
    folder = re.sub("[^a-z0-9]+", "-", launch.uri.rpartition("/")[2].lower())[:24].strip("-")
    return "ConfigMap", f"{folder}-{hashlib.sha256(launch.uri.encode()).hexdigest()[:8]}-run"


def place_of(launch: Launch) -> Launch:
    """Only where the run is."""
    return Launch(name=launch.name, spec={}, folder=launch.folder, uri=launch.uri, claim=launch.claim)


def record(plan: BuildContext, job: Json, status: RLJobStatus, earlier: KeptRun | None) -> KeptRun:
    """The `earlier` record's reader stays, unless this spec has passed a preflight."""
    launch = plan.launch
    place = place_of(launch)
    has_passed = status.resolved and status.attempt and status.attempt.edition == plan.spec.edition
    if earlier and not has_passed:
        reader = earlier.reader
    else:
        reader = _without_credentials(pods.reader(plan, place), in_bucket=launch.claim is None)
    return KeptRun(
        uid=plan.job.uid,
        launch=place,
        created=job["metadata"]["creationTimestamp"],
        phase=status.phase,
        saved_step=status.checkpoint.latest.step if status.checkpoint else None,
        exported=status.export is not None,
        reader=reader,
    )


def marks(ref: JobRef, run: KeptRun) -> Json:
    """The labels and the annotation of its holder."""
    own = {
        "labels": ref.labels("storage") | {RUN_LABEL: "kept"},
        "annotations": {RUN_ANNOTATION: run.model_dump_json(exclude_none=True)},
    }
    merged: Json = merge(ref.inherited(lasting=True), own)
    return merged


def without_jobs(holder: Json) -> list[Json]:
    return [owner for owner in holder["metadata"].get("ownerReferences", []) if owner["kind"] != KIND]


def _without_credentials(reader: Json, in_bucket: bool) -> Json:
    """Only a bucket's keys are needed for reading. Any Secret or ConfigMap may be deleted together with the job."""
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
    return secret_names.is_secret(variable["name"], value) or bool(secret_forms.in_setting(value))
