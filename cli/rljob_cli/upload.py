"""Uploads a job's files into its storage, through the preflight pod, which has that mounted and waits for them."""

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
from rljob_cli.execs import Exec

OPERATOR_SECONDS = 60
UPLOAD_TRIES = 3
POLL_SECONDS = 0.5


def upload(job: Json, archive: IO[bytes], size: int, cluster: KubeClient) -> None:
    """The operator may replace the job's own claim by a larger one, so each new preflight pod gets the files."""
    served: set[str] = set()
    failures = 0
    while pod := _await_preflight(job["metadata"]["name"], job["metadata"]["uid"], served, cluster):
        try:
            _send(pod, archive, size, cluster)
        except Failure as failure:
            failures += 1
            if failures == UPLOAD_TRIES:
                message = f"The job's files could not be uploaded. {failure.message}\nSubmit again to retry."
                raise Failure(Reason.UPLOAD_FAILED, message) from None
            time.sleep(2)
        else:
            served.add(pod)
            failures = 0


def _send(pod: str, archive: IO[bytes], size: int, cluster: KubeClient) -> None:
    terminal.say(f"Uploading {size / 2**20:.1f} MiB into the job's storage")
    archive.seek(0)
    with Exec(cluster, pod, ["python", "-m", "rljob.storage.receive", str(size)]) as receiver:
        while piece := archive.read(2**16):
            receiver.send(piece)
        receiver.wait()


def _await_preflight(name: str, uid: str, served: Collection[str], cluster: KubeClient) -> str | None:
    """A running preflight pod that has not had the files, or None once no other will need them."""
    started = time.monotonic()
    shown = None
    while True:
        if (live := cluster.job(name)) is None or live["metadata"]["uid"] != uid:
            raise Failure(Reason.DELETED, f"rljob/{name} was deleted while its files were being uploaded.")
        status = RLJobStatus.model_validate(live.get("status", {}))
        if served and not _claim_may_be_replaced(status):
            return None
        if status.observed_generation != live["metadata"]["generation"]:
            status = RLJobStatus(checkpoint=status.checkpoint)  # The rest is about the job before its edit.
        if status.resolved or status.checkpoint:
            return None
        if status.phase == Phase.FAILED:
            raise Failure(Reason(status.reason or Reason.FAILED), status.message or "")
        for pod in cluster.items(cluster.path("pods"), f"{JOB_UID_LABEL}={uid},{ROLE_LABEL}=preflight"):
            if _takes_files(pod) and pod["metadata"]["name"] not in served:
                return str(pod["metadata"]["name"])
        if not served and status.observed_generation is None and time.monotonic() - started > OPERATOR_SECONDS:
            raise Failure(
                Reason.NO_OPERATOR,
                f"No operator has taken up rljob/{name}. Once it runs, submit again to upload the files.",
            )
        if served:
            message = "Waiting for the preflight, which may move the job to a larger claim."
        else:
            message = f"Waiting to upload the files. {status.message}" if status.message else ""
        if message and message != shown:
            terminal.say(message)
            shown = message
        time.sleep(POLL_SECONDS)


def _claim_may_be_replaced(status: RLJobStatus) -> bool:
    if status.finished or status.phase == Phase.SUSPENDED:
        return False
    return any(condition.type == DURABLE and condition.reason == Reason.OWNED_CLAIM for condition in status.conditions)


def _takes_files(pod: Json) -> bool:
    metadata = pod["metadata"]
    is_other = EDIT_LABEL in metadata.get("labels", {}) or "deletionTimestamp" in metadata
    return pod["status"].get("phase") == "Running" and not is_other
