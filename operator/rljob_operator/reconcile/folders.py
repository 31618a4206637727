"""One job at a time has a fixed folder."""

from collections.abc import Iterable

from rljob_api.base import Json
from rljob_api.reasons import Reason
from rljob_api.status import Phase
from rljob_operator.reconcile.observed import Cause


def rival(job: Json, jobs: Iterable[Json]) -> Cause | None:
    """Why this job must wait, if an unfinished one has its folder. One that has begun keeps it, else the older."""
    if (place := _place(job)) is None:
        return None
    sharing = [other for other in jobs if _place(other) == place and not _is_over(other)]
    holder = min(sharing, key=_rank, default=job)
    if holder["metadata"]["uid"] == job["metadata"]["uid"]:
        return None
    name = holder["metadata"]["name"]
    return Cause(
        Reason.WAITING_FOR_FOLDER, f"The job {name} has the same storage.folder. This one goes on once that has ended."
    )


def _place(job: Json) -> tuple[str, ...] | None:
    storage = job["spec"].get("storage", {})
    if "folder" not in storage:
        return None
    return (
        job["metadata"]["namespace"],
        storage.get("claimName", ""),
        storage.get("uri", "").rstrip("/"),
        storage["folder"],
    )


def _is_over(job: Json) -> bool:
    return "deletionTimestamp" in job["metadata"] or job.get("status", {}).get("phase") in (
        Phase.SUCCEEDED,
        Phase.FAILED,
    )


def _rank(job: Json) -> tuple[bool, str, str]:
    status = job.get("status", {})
    has_begun = "resolved" in status or "podUid" in status.get("attempt", {})
    return not has_begun, job["metadata"]["creationTimestamp"], job["metadata"]["uid"]
