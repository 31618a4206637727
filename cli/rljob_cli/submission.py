"""`rljob submit`: creates or edits a job, and delivers its files. If it is interrupted, it can be run again."""

import base64
import hashlib
import io
import secrets
import tempfile
from http import HTTPStatus
from pathlib import Path

from rljob_api import API_VERSION
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.launch import (
    CREDENTIALS_ARCHIVE,
    FILES_ANNOTATION,
    FILES_ARCHIVE,
    JOB_UID_LABEL,
    ShippedFiles,
    check_spec_size,
)
from rljob_api.manifest import RLJob, RLSweep
from rljob_api.reasons import Reason
from rljob_cli import manifests, shipment, terminal
from rljob_cli.cluster import Forbidden, KubeClient
from rljob_cli.upload import upload

# The capacity of a ConfigMap or a Secret.
MAX_OBJECT_BYTES = 1_000_000


def submit(job: RLJob | RLSweep, file: Path, cluster: KubeClient) -> None:
    """Submits the manifest that was read from `file`.

    Its local files go into a ConfigMap if they fit, or else into the job's storage. Credential files go into a Secret.
    """
    name = job.metadata.name
    check_spec_size(job.spec.as_written())
    spec = manifests.as_job(job).spec
    base = file.absolute().parent
    live = cluster.get(cluster.path(f"{job.kind.lower()}s", name))
    live_files = _files_from_annotation(live) if live else None
    credentials = io.BytesIO()
    with tempfile.TemporaryFile() as archive:
        # A job that an earlier release submitted has its credential files within its archive.
        in_one_archive = live_files is not None and live_files.archive == FILES_ARCHIVE
        folder = shipment.pack(spec, base, archive, None if in_one_archive else credentials)
        size = archive.tell()
        archive.seek(0)
        sha256 = hashlib.file_digest(archive, "sha256").hexdigest()
        files = None if folder is None else _describe_files(job, folder, sha256, size, credentials.tell())
        if live:
            _require_same_files(job, files, live_files, cluster)
            _edit(job, live, cluster)
            files = live_files
        else:
            live = _create(job, files, cluster)
        if files and files.secret:
            _store_credentials(files.secret, credentials.getvalue(), live, cluster)
        archive.seek(0)
        if files and files.config_map:
            _store_archive(files.config_map, archive.read(), live, cluster)
        elif files:
            upload(live, archive, size, cluster)
    command = f"rljob watch {name}" if isinstance(job, RLJob) else f"kubectl get rlsweep {name} -w"
    terminal.echo(f"Follow it with: {command} -n {cluster.namespace}")


def _files_from_annotation(live: Json) -> ShippedFiles | None:
    annotation = live["metadata"].get("annotations", {}).get(FILES_ANNOTATION)
    return ShippedFiles.model_validate_json(annotation) if annotation else None


def _describe_files(job: RLJob | RLSweep, folder: str, sha256: str, size: int, credential_bytes: int) -> ShippedFiles:
    """Decides where the archives are stored, and returns the record of that for the job's annotation."""
    if size > MAX_OBJECT_BYTES and isinstance(job, RLSweep):
        raise Refusal(
            Reason.FILES_TOO_LARGE,
            f"A sweep's files must fit a ConfigMap, 1 MB compressed, and these have {size / 1e6:.1f} MB. "
            "Put the data on a volume or in a bucket.",
        )
    if credential_bytes > MAX_OBJECT_BYTES:
        raise Refusal(
            Reason.FILES_TOO_LARGE,
            f"Files that hold credentials must fit a Secret, 1 MB compressed, and these have "
            f"{credential_bytes / 1e6:.1f} MB. Put them on a volume, and give their absolute paths.",
        )
    # The names are random, not content hashes, because a deleted job's objects may still await garbage collection.
    stem = job.metadata.name[:200].rstrip("-.")
    suffix = secrets.token_hex(4)
    return ShippedFiles(
        sha256=sha256,
        folder=folder,
        archive=f"files-{sha256[:16]}.tar.gz",
        config_map=f"{stem}-files-{suffix}" if size <= MAX_OBJECT_BYTES else None,
        secret=f"{stem}-credentials-{suffix}" if credential_bytes else None,
    )


def _create(job: RLJob | RLSweep, files: ShippedFiles | None, cluster: KubeClient) -> Json:
    metadata = job.metadata.updated(namespace=cluster.namespace).to_json()
    metadata["annotations"].pop(FILES_ANNOTATION, None)
    if files:
        metadata["annotations"][FILES_ANNOTATION] = files.model_dump_json(exclude_none=True)
    body = {"apiVersion": API_VERSION, "kind": job.kind, "metadata": metadata, "spec": job.spec.as_written()}
    live = cluster.create(cluster.path(f"{job.kind.lower()}s"), body)
    terminal.echo(f"{job.kind.lower()}/{job.metadata.name} created")
    if isinstance(job, RLJob):
        from rljob_cli.jobs import stored_runs

        stored_runs.notify_of_earlier_run(cluster, job.metadata.name)
    return live


def _require_same_files(
    job: RLJob | RLSweep, files: ShippedFiles | None, live_files: ShippedFiles | None, cluster: KubeClient
) -> None:
    """Raises `Refusal` unless `files` are those of the existing job.

    Credential files may differ, as long as the job had some and still has some.
    """
    if files is None and live_files is None:
        return
    if files and live_files and files.sha256 == live_files.sha256 and bool(files.secret) == bool(live_files.secret):
        return
    name = job.metadata.name
    advice = "Give this one a new name with --set metadata.name=NAME."
    if isinstance(job, RLJob):
        advice += (
            f" With spec.from: {{job: {name}, resume: true}} it continues that run, with these files. "
            f"Or delete the old job, whose run is kept: rljob delete {name} -n {cluster.namespace}"
        )
    raise Refusal(
        Reason.ALREADY_EXISTS,
        f"{job.kind.lower()}/{name} exists with other files, and those cannot be edited. {advice}",
    )


def _edit(job: RLJob | RLSweep, live: Json, cluster: KubeClient) -> None:
    """Replaces the spec of the existing job `live`, and sets the manifest's labels and annotations on it."""
    label = f"{job.kind.lower()}/{job.metadata.name}"
    # As with kubectl apply, a job that was suspended stays so unless the manifest says otherwise.
    spec = {key: value for key, value in live["spec"].items() if key == "suspend"} | job.spec.as_written()
    changes = _metadata_changes(job, live)
    # The dry run fills in the same defaults that the stored job has.
    if cluster.edit(live, {"/spec": spec}, dry_run=True)["spec"] != live["spec"]:
        changes["/spec"] = spec
    if changes:
        cluster.edit(live, changes)
        terminal.echo(f"{label} configured")
    else:
        terminal.echo(f"{label} unchanged")


def _metadata_changes(job: RLJob | RLSweep, live: Json) -> Json:
    """Returns the manifest's labels and annotations that `live` lacks or has with another value, by JSON Pointer.

    Those that only `live` has are kept, because other tools may have set them.
    """
    changes: Json = {}
    for part, wanted in (("labels", job.metadata.labels), ("annotations", job.metadata.annotations)):
        existing = live["metadata"].get(part, {})
        changed = {name: value for name, value in wanted.items() if existing.get(name) != value}
        changed.pop(FILES_ANNOTATION, None)
        if existing:
            for name, value in changed.items():
                changes[f"/metadata/{part}/{name.replace('/', '~1')}"] = value
        elif changed:
            changes[f"/metadata/{part}"] = changed
    return changes


def _store_archive(name: str, archive: bytes, job: Json, cluster: KubeClient) -> None:
    if not _get_if_permitted("configmaps", name, cluster):
        content = {"immutable": True, "binaryData": {FILES_ARCHIVE: base64.b64encode(archive).decode()}}
        cluster.create(cluster.path("configmaps"), _owned_object(job, name) | content, tolerate=HTTPStatus.CONFLICT)


def _store_credentials(name: str, archive: bytes, job: Json, cluster: KubeClient) -> None:
    """Creates the Secret with the job's credential files, or updates it if they have changed."""
    data = {CREDENTIALS_ARCHIVE: base64.b64encode(archive).decode()}
    existing = _get_if_permitted("secrets", name, cluster)
    if existing is None:
        secret = _owned_object(job, name) | {"data": data}
        created = cluster.create(cluster.path("secrets"), secret, tolerate=HTTPStatus.CONFLICT)
        if created:
            terminal.echo(f"The job's credential files are in the Secret {name}, and stay out of its storage.")
        else:
            terminal.echo(f"The Secret {name} is left as it is, since you may not read it.")
    elif existing.get("data") != data:
        cluster.patch(cluster.path("secrets", name), [{"op": "add", "path": "/data", "value": data}])
        terminal.echo(f"secret/{name} configured. The job's next attempt gets the changed credential files.")


def _get_if_permitted(plural: str, name: str, cluster: KubeClient) -> Json | None:
    """Returns an object if it exists and the user may read it.

    Callers check this before they create the object, because a ResourceQuota is charged even for a create that fails.
    """
    try:
        return cluster.get(cluster.path(plural, name))
    except Forbidden:
        return None


def _owned_object(job: Json, name: str) -> Json:
    """Returns the skeleton of an object that Kubernetes deletes together with the job."""
    owner = {
        "apiVersion": API_VERSION,
        "kind": job["kind"],
        "name": job["metadata"]["name"],
        "uid": job["metadata"]["uid"],
    }
    return {"metadata": {"name": name, "labels": {JOB_UID_LABEL: owner["uid"]}, "ownerReferences": [owner]}}
