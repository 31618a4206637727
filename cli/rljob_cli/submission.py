"""`rljob submit`: creates or edits the job, and gets its files to it. Run again, it finishes what was interrupted."""

import base64
import hashlib
import secrets
import tempfile
import time
from pathlib import Path
from typing import IO

from rljob_api import API_VERSION
from rljob_api.base import Json
from rljob_api.errors import Failure, Refusal
from rljob_api.launch import FILES_ANNOTATION, FILES_ARCHIVE, JOB_UID_LABEL, ROLE_LABEL, Files, require_small
from rljob_api.manifest import RLJob, RLSweep
from rljob_api.status import Phase, RLJobStatus
from rljob_cli import manifests, shipment, terminal
from rljob_cli.cluster import Cluster
from rljob_cli.execs import Exec

CONFIG_MAP_BYTES = 1_000_000
OPERATOR_SECONDS = 60
UPLOAD_TRIES = 3


def submit(job: RLJob | RLSweep, file: Path, cluster: Cluster) -> None:
    name = job.metadata.name
    require_small(job.spec.as_written())
    with tempfile.TemporaryFile() as archive:
        folder = shipment.pack(manifests.as_job(job).spec, file.absolute().parent, archive)
        size = archive.tell()
        archive.seek(0)
        files = (
            None if folder is None else Files(sha256=hashlib.file_digest(archive, "sha256").hexdigest(), folder=folder)
        )
        if files and size <= CONFIG_MAP_BYTES:
            # Not named by its content: that of a job just deleted may still await collection.
            files = files.but(config_map=f"{name[:200].rstrip('-.')}-files-{secrets.token_hex(4)}")
        elif files and isinstance(job, RLSweep):
            raise Refusal(
                "FilesTooLarge",
                f"A sweep's files must fit a ConfigMap, 1 MB compressed, and these have {size / 1e6:.1f} MB. "
                "Put the data on a volume or in a bucket.",
            )
        live, files = _create(job, files, cluster)
        archive.seek(0)
        if files and files.config_map:
            cluster.create(
                cluster.path("configmaps"), _config_map(files.config_map, archive.read(), live), tolerate=409
            )
        elif files:
            _upload(name, live["metadata"]["uid"], archive, size, cluster)
    command = f"rljob watch {name}" if isinstance(job, RLJob) else f"kubectl get rlsweep {name} -w"
    terminal.say(f"Follow it with: {command} -n {cluster.namespace}")


def _create(job: RLJob | RLSweep, files: Files | None, cluster: Cluster) -> tuple[Json, Files | None]:
    metadata = job.metadata.but(namespace=cluster.namespace).to_json()
    metadata["annotations"].pop(FILES_ANNOTATION, None)
    if files:
        metadata["annotations"][FILES_ANNOTATION] = files.model_dump_json(exclude_none=True)
    body = {"apiVersion": API_VERSION, "kind": job.kind, "metadata": metadata, "spec": job.spec.as_written()}
    name, kind = job.metadata.name, job.kind.lower()
    if (live := cluster.get(cluster.path(f"{kind}s", name))) is None:
        live = cluster.create(cluster.path(f"{kind}s"), body)
        terminal.say(f"{kind}/{name} created")
        return live, files

    annotation = live["metadata"].get("annotations", {}).get(FILES_ANNOTATION)
    shipped = Files.model_validate_json(annotation) if annotation else None
    if (files and files.sha256) != (shipped and shipped.sha256):
        raise Refusal(
            "AlreadyExists",
            f"{kind}/{name} exists with other files, and those cannot be edited. "
            "Give this one a new name with --set metadata.name=NAME, or: "
            f"kubectl delete {kind} {name} -n {cluster.namespace}",
        )
    # As with kubectl apply, a job that was suspended stays so unless the manifest says otherwise.
    spec = {key: value for key, value in live["spec"].items() if key == "suspend"} | job.spec.as_written()
    # The dry run fills in the same defaults that the stored job has.
    if cluster.edit(live, "/spec", spec, dry_run=True)["spec"] == live["spec"]:
        terminal.say(f"{kind}/{name} unchanged")
    else:
        cluster.edit(live, "/spec", spec)
        terminal.say(f"{kind}/{name} configured")
    return live, shipped


def _config_map(name: str, archive: bytes, job: Json) -> Json:
    owner = {
        "apiVersion": API_VERSION,
        "kind": job["kind"],
        "name": job["metadata"]["name"],
        "uid": job["metadata"]["uid"],
    }
    return {
        "metadata": {"name": name, "labels": {JOB_UID_LABEL: owner["uid"]}, "ownerReferences": [owner]},
        "immutable": True,
        "binaryData": {FILES_ARCHIVE: base64.b64encode(archive).decode()},
    }


def _upload(name: str, uid: str, archive: IO[bytes], size: int, cluster: Cluster) -> None:
    """Through the preflight pod, which has the job's storage mounted and waits for this."""
    for _ in range(UPLOAD_TRIES):
        if (pod := _await_preflight(name, uid, cluster)) is None:
            return
        terminal.say(f"Uploading {size / 2**20:.1f} MiB into the job's storage")
        archive.seek(0)
        try:
            with Exec(cluster, pod, ["python", "-m", "rljob.storage.receive", str(size)]) as receiver:
                while piece := archive.read(2**16):
                    receiver.send(piece)
                receiver.wait()
            return
        except Failure as failure:
            problem = failure.message
        time.sleep(2)
    raise Failure("UploadFailed", f"The job's files could not be uploaded. {problem}\nSubmit again to retry.")


def _await_preflight(name: str, uid: str, cluster: Cluster) -> str | None:
    """The running preflight pod, or None if the job is already past it."""
    started, shown = time.monotonic(), None
    while True:
        if (live := cluster.job(name)) is None or live["metadata"]["uid"] != uid:
            raise Failure("Deleted", f"rljob/{name} was deleted before its files were uploaded.")
        status = RLJobStatus.model_validate(live.get("status", {}))
        if status.observed_generation != live["metadata"]["generation"]:
            status = RLJobStatus(checkpoint=status.checkpoint)  # The rest is about the job before its edit.
        if status.resolved or status.checkpoint:
            return None
        if status.phase == Phase.FAILED:
            raise Failure(status.reason or "Failed", status.message or "")
        for pod in cluster.items(cluster.path("pods"), f"{JOB_UID_LABEL}={uid},{ROLE_LABEL}=preflight"):
            if pod["status"].get("phase") == "Running":
                return str(pod["metadata"]["name"])
        if status.observed_generation is None and time.monotonic() - started > OPERATOR_SECONDS:
            raise Failure(
                "NoOperator", f"No operator has taken up rljob/{name}. Once it runs, submit again to upload the files."
            )
        if status.message and status.message != shown:
            terminal.say(f"Waiting to upload the files. {(shown := status.message)}")
        time.sleep(0.5)
