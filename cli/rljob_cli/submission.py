"""`rljob submit`: creates or edits the job, and gets its files to it. Run again, it finishes what was interrupted."""

import base64
import hashlib
import io
import secrets
import tempfile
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
    require_small,
)
from rljob_api.manifest import RLJob, RLSweep
from rljob_api.reasons import Reason
from rljob_cli import manifests, shipment, terminal
from rljob_cli.cluster import Denied, KubeClient
from rljob_cli.upload import upload

# What a ConfigMap or a Secret holds.
OBJECT_BYTES = 1_000_000


def submit(job: RLJob | RLSweep, file: Path, cluster: KubeClient) -> None:
    name = job.metadata.name
    require_small(job.spec.as_written())
    spec = manifests.as_job(job).spec
    base = file.absolute().parent
    live = cluster.get(cluster.path(f"{job.kind.lower()}s", name))
    shipped = _shipped(live) if live else None
    credentials = io.BytesIO()
    with tempfile.TemporaryFile() as archive:
        # A job that an earlier release submitted has its credential files within its archive.
        in_one_archive = shipped is not None and shipped.archive == FILES_ARCHIVE
        folder = shipment.pack(spec, base, archive, None if in_one_archive else credentials)
        size = archive.tell()
        archive.seek(0)
        sha256 = hashlib.file_digest(archive, "sha256").hexdigest()
        files = None if folder is None else _describe(job, folder, sha256, size, credentials.tell())
        if live:
            _require_same_files(job, files, shipped, cluster)
            _edit(job, live, cluster)
            files = shipped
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
    terminal.say(f"Follow it with: {command} -n {cluster.namespace}")


def _shipped(live: Json) -> ShippedFiles | None:
    annotation = live["metadata"].get("annotations", {}).get(FILES_ANNOTATION)
    return ShippedFiles.model_validate_json(annotation) if annotation else None


def _describe(job: RLJob | RLSweep, folder: str, sha256: str, size: int, credential_bytes: int) -> ShippedFiles:
    if size > OBJECT_BYTES and isinstance(job, RLSweep):
        raise Refusal(
            Reason.FILES_TOO_LARGE,
            f"A sweep's files must fit a ConfigMap, 1 MB compressed, and these have {size / 1e6:.1f} MB. "
            "Put the data on a volume or in a bucket.",
        )
    if credential_bytes > OBJECT_BYTES:
        raise Refusal(
            Reason.FILES_TOO_LARGE,
            f"Files that hold credentials must fit a Secret, 1 MB compressed, and these have "
            f"{credential_bytes / 1e6:.1f} MB. Put them on a volume, and give their absolute paths.",
        )
    # Not named by their content: those of a job just deleted may still await collection.
    stem = job.metadata.name[:200].rstrip("-.")
    mark = secrets.token_hex(4)
    return ShippedFiles(
        sha256=sha256,
        folder=folder,
        archive=f"files-{sha256[:16]}.tar.gz",
        config_map=f"{stem}-files-{mark}" if size <= OBJECT_BYTES else None,
        secret=f"{stem}-credentials-{mark}" if credential_bytes else None,
    )


def _create(job: RLJob | RLSweep, files: ShippedFiles | None, cluster: KubeClient) -> Json:
    metadata = job.metadata.but(namespace=cluster.namespace).to_json()
    metadata["annotations"].pop(FILES_ANNOTATION, None)
    if files:
        metadata["annotations"][FILES_ANNOTATION] = files.model_dump_json(exclude_none=True)
    body = {"apiVersion": API_VERSION, "kind": job.kind, "metadata": metadata, "spec": job.spec.as_written()}
    live = cluster.create(cluster.path(f"{job.kind.lower()}s"), body)
    terminal.say(f"{job.kind.lower()}/{job.metadata.name} created")
    if isinstance(job, RLJob):
        from rljob_cli.jobs import kept

        kept.mention_earlier(cluster, job.metadata.name)
    return live


def _require_same_files(
    job: RLJob | RLSweep, files: ShippedFiles | None, shipped: ShippedFiles | None, cluster: KubeClient
) -> None:
    """Credential files may change, as long as the job had some and still has."""
    if files is None and shipped is None:
        return
    if files and shipped and files.sha256 == shipped.sha256 and bool(files.secret) == bool(shipped.secret):
        return
    name = job.metadata.name
    advice = "Give this one a new name with --set metadata.name=NAME."
    if isinstance(job, RLJob):
        advice += (
            f" With spec.from: {{job: {name}, resume: true}} it goes on from that run, with these files. "
            f"Or delete the old job, whose run is kept: rljob delete {name} -n {cluster.namespace}"
        )
    raise Refusal(
        Reason.ALREADY_EXISTS,
        f"{job.kind.lower()}/{name} exists with other files, and those cannot be edited. {advice}",
    )


def _edit(job: RLJob | RLSweep, live: Json, cluster: KubeClient) -> None:
    label = f"{job.kind.lower()}/{job.metadata.name}"
    # As with kubectl apply, a job that was suspended stays so unless the manifest says otherwise.
    spec = {key: value for key, value in live["spec"].items() if key == "suspend"} | job.spec.as_written()
    # The dry run fills in the same defaults that the stored job has.
    if cluster.edit(live, "/spec", spec, dry_run=True)["spec"] == live["spec"]:
        terminal.say(f"{label} unchanged")
    else:
        cluster.edit(live, "/spec", spec)
        terminal.say(f"{label} configured")


def _store_archive(name: str, archive: bytes, job: Json, cluster: KubeClient) -> None:
    if not _existing("configmaps", name, cluster):
        content = {"immutable": True, "binaryData": {FILES_ARCHIVE: base64.b64encode(archive).decode()}}
        cluster.create(cluster.path("configmaps"), _owned_by(job, name) | content, tolerate=409)


def _store_credentials(name: str, archive: bytes, job: Json, cluster: KubeClient) -> None:
    data = {CREDENTIALS_ARCHIVE: base64.b64encode(archive).decode()}
    existing = _existing("secrets", name, cluster)
    if existing is None and cluster.create(
        cluster.path("secrets"), _owned_by(job, name) | {"data": data}, tolerate=409
    ):
        terminal.say(f"The job's credential files are in the Secret {name}, and stay out of its storage.")
    elif existing is None:
        terminal.say(f"The Secret {name} is left as it is, since you may not read it.")
    elif existing.get("data") != data:
        cluster.patch(cluster.path("secrets", name), [{"op": "add", "path": "/data", "value": data}])
        terminal.say(f"secret/{name} configured. The job's next attempt gets the changed credential files.")


def _existing(plural: str, name: str, cluster: KubeClient) -> Json | None:
    """The object, if it exists and the user may read it. A quota is charged even for a create that fails."""
    try:
        return cluster.get(cluster.path(plural, name))
    except Denied:
        return None


def _owned_by(job: Json, name: str) -> Json:
    owner = {
        "apiVersion": API_VERSION,
        "kind": job["kind"],
        "name": job["metadata"]["name"],
        "uid": job["metadata"]["uid"],
    }
    return {"metadata": {"name": name, "labels": {JOB_UID_LABEL: owner["uid"]}, "ownerReferences": [owner]}}
