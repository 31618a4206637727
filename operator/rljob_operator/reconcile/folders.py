"""Lets only one job at a time use a run folder that is fixed with spec.storage.folder."""

from collections.abc import Iterable

from rljob_api.base import Json
from rljob_api.reasons import Reason
from rljob_api.status import Phase
from rljob_operator.reconcile.cause import Cause


def find_conflict(job: Json, jobs: Iterable[Json]) -> Cause | None:
    """Returns why `job` must wait, if another unfinished job holds its folder."""
    if (folder := _folder_key(job)) is None:
        return None
    contenders = [other for other in jobs if _folder_key(other) == folder and not _is_finished_or_deleted(other)]
    holder = min(contenders, key=_precedence, default=job)
    if holder["metadata"]["uid"] == job["metadata"]["uid"]:
        return None
    name = holder["metadata"]["name"]
    message = f"The job {name} has the same storage.folder. This job continues once that one has ended."
    return Cause(Reason.WAITING_FOR_FOLDER, message)


def _folder_key(job: Json) -> tuple[str, ...] | None:
    """Returns a value that identifies the job's fixed folder, or None if it has none."""
    storage = job["spec"].get("storage", {})
    if "folder" not in storage:
        return None
    return (
        job["metadata"]["namespace"],
        storage.get("claimName", ""),
        storage.get("uri", "").rstrip("/"),
        storage["folder"],
    )


def _is_finished_or_deleted(job: Json) -> bool:
    phase = job.get("status", {}).get("phase")
    return "deletionTimestamp" in job["metadata"] or phase in (Phase.SUCCEEDED, Phase.FAILED)


def _precedence(job: Json) -> tuple[bool, str, str]:
    """Returns a sort key that puts a job that has started first, and then the oldest."""
    status = job.get("status", {})
    has_started = "resolved" in status or "podUid" in status.get("attempt", {})
    return not has_started, job["metadata"]["creationTimestamp"], job["metadata"]["uid"]
