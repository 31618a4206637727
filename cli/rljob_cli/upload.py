"""Uploads a job's files into its storage through the preflight pod, which mounts the storage and waits for them."""

import time
from collections.abc import Collection
from typing import IO

from rljob_api.base import Json
from rljob_api.conditions import DURABLE
from rljob_api.errors import Failure
from rljob_api.launch import EDIT_LABEL, JOB_UID_LABEL, ROLE_LABEL
from rljob_api.reasons import Reason
from rljob_api.status import Phase, RLJobStatus
from rljob_cli import terminal
from rljob_cli.cluster import KubeClient
from rljob_cli.pod_exec import PodExec

OPERATOR_TIMEOUT_SECONDS = 60
MAX_UPLOAD_TRIES = 3
POLL_SECONDS = 0.5


def upload(job: Json, archive: IO[bytes], size: int, cluster: KubeClient) -> None:
    """Uploads the archive to each of the job's preflight pods, until no further pod will need it.

    There can be several pods, because the operator may replace the job's PersistentVolumeClaim with a larger one.
    """
    served_pods: set[str] = set()
    failures = 0
    while pod := _await_preflight(job["metadata"]["name"], job["metadata"]["uid"], served_pods, cluster):
        try:
            _send(pod, archive, size, cluster)
        except Failure as failure:
            failures += 1
            if failures == MAX_UPLOAD_TRIES:
                message = f"The job's files could not be uploaded. {failure.message}\nSubmit again to retry."
                raise Failure(Reason.UPLOAD_FAILED, message) from None
            time.sleep(2)
        else:
            served_pods.add(pod)
            failures = 0


def _send(pod: str, archive: IO[bytes], size: int, cluster: KubeClient) -> None:
    terminal.echo(f"Uploading {size / 2**20:.1f} MiB into the job's storage")
    archive.seek(0)
    with PodExec(cluster, pod, ["python", "-m", "rljob.storage.receive", str(size)]) as receiver:
        while chunk := archive.read(2**16):
            receiver.send(chunk)
        receiver.wait()


def _await_preflight(name: str, uid: str, served_pods: Collection[str], cluster: KubeClient) -> str | None:
    """Waits for a running preflight pod that lacks the files. Returns its name, or None if no pod will need them."""
    started = time.monotonic()
    last_message = None
    while True:
        job = cluster.job(name)
        if job is None or job["metadata"]["uid"] != uid:
            raise Failure(Reason.DELETED, f"rljob/{name} was deleted while its files were being uploaded.")
        status = RLJobStatus.model_validate(job.get("status", {}))
        if served_pods and not _claim_may_be_replaced(status):
            return None
        if status.observed_generation != job["metadata"]["generation"]:
            status = RLJobStatus(checkpoint=status.checkpoint)  # The other fields predate the job's last edit.
        if status.resolved or status.checkpoint:
            return None
        if status.phase == Phase.FAILED:
            raise Failure(Reason(status.reason or Reason.FAILED), status.message or "")
        for pod in cluster.items(cluster.path("pods"), f"{JOB_UID_LABEL}={uid},{ROLE_LABEL}=preflight"):
            if _can_receive_files(pod) and pod["metadata"]["name"] not in served_pods:
                return str(pod["metadata"]["name"])
        if (
            not served_pods
            and status.observed_generation is None
            and time.monotonic() - started > OPERATOR_TIMEOUT_SECONDS
        ):
            raise Failure(
                Reason.NO_OPERATOR,
                f"No operator has picked up rljob/{name}. Once one is running, submit again to upload the files.",
            )
        if served_pods:
            message = "Waiting for the preflight, which may move the job to a larger claim."
        else:
            message = f"Waiting to upload the files. {status.message}" if status.message else ""
        if message and message != last_message:
            terminal.echo(message)
            last_message = message
        time.sleep(POLL_SECONDS)


def _claim_may_be_replaced(status: RLJobStatus) -> bool:
    if status.finished or status.phase == Phase.SUSPENDED:
        return False
    return any(condition.type == DURABLE and condition.reason == Reason.OWNED_CLAIM for condition in status.conditions)


def _can_receive_files(pod: Json) -> bool:
    """Returns whether a preflight pod is running, is not terminating, and was not started to check an edit."""
    checks_an_edit = EDIT_LABEL in pod["metadata"].get("labels", {})
    terminating = "deletionTimestamp" in pod["metadata"]
    return pod["status"].get("phase") == "Running" and not checks_an_edit and not terminating
