"""Finds the folder that spec.from names, as the preflight will see it."""

from rljob_api.base import Json
from rljob_api.errors import Failure, Refusal
from rljob_api.launch import ORIGIN_MOUNT, STORAGE_MOUNT, Launch, OriginFolder
from rljob_api.reasons import Reason
from rljob_api.sweep import RLSweepStatus


def best_of(name: str, sweep: Json | None) -> str:
    """The name of its best trial's job."""
    if sweep is None:
        raise Refusal(Reason.ORIGIN_NOT_FOUND, f"spec.from.sweep: {name} is not in this namespace.")
    status = RLSweepStatus.model_validate(sweep.get("status", {}))
    if not status.completion_time or status.observed_generation != sweep["metadata"]["generation"]:
        raise Failure(Reason.WAITING_FOR_SWEEP, f"The sweep {name} has yet to end.", final=False)
    if status.best is None:
        raise Refusal(Reason.ORIGIN_NOT_FOUND, f"spec.from.sweep: {name} has no best trial. {status.message}")
    return status.best.job


def with_source(launch: Launch, parent: Launch | None) -> Launch:
    """`parent` is the launch of the job or the stored run that it names, if there is one."""
    if not (wanted := launch.spec.get("from")):
        return launch
    if not launch.durable:
        raise Refusal(
            Reason.NO_STORAGE, "spec.from needs storage, into which the checkpoint is copied. Set spec.storage."
        )
    if name := wanted.get("job") or wanted.get("sweep"):
        who = f"spec.from.job: {name}" if "job" in wanted else f"spec.from.sweep: the best trial of {name}"
        if not (parent and parent.durable):
            cause = "has no storage" if parent else "is not in this namespace, has not started, or has left no run"
            raise Refusal(Reason.ORIGIN_NOT_FOUND, f"{who} {cause}. See: rljob runs")
        uri = parent.uri
    else:
        uri = wanted["path"]
    if uri.startswith("pvc://"):
        claim, _, path = uri.removeprefix("pvc://").partition("/")
        own = claim == launch.claim
        mount = STORAGE_MOUNT if own else ORIGIN_MOUNT
        return launch.but(source=OriginFolder(folder=f"{mount}/{path}", uri=uri, claim=None if own else claim))
    if not uri.startswith(("/", "s3://")):
        raise Refusal(
            Reason.ORIGIN_NOT_FOUND,
            "spec.from.path: in a cluster, give pvc://CLAIM/PATH, s3://BUCKET/PATH, or an absolute path on a volume.",
        )
    return launch.but(source=OriginFolder(folder=uri, uri=uri))
