"""Resolves spec.from to the folder that a job forks from, as the preflight pod will see it."""

from rljob_api.base import Json
from rljob_api.errors import Failure, Refusal
from rljob_api.launch import ORIGIN_MOUNT, STORAGE_MOUNT, Launch, OriginFolder
from rljob_api.reasons import Reason
from rljob_api.sweep import RLSweepStatus


def best_trial_job(name: str, sweep: Json | None) -> str:
    """Returns the name of the best job of the sweep called `name`.

    Raises Refusal if the sweep is missing or has no best trial, and Failure if it has not ended yet.
    """
    if sweep is None:
        raise Refusal(Reason.ORIGIN_NOT_FOUND, f"spec.from.sweep: {name} is not in this namespace.")
    status = RLSweepStatus.model_validate(sweep.get("status", {}))
    if not status.completion_time or status.observed_generation != sweep["metadata"]["generation"]:
        raise Failure(Reason.WAITING_FOR_SWEEP, f"The sweep {name} has not ended yet.", final=False)
    if status.best is None:
        raise Refusal(Reason.ORIGIN_NOT_FOUND, f"spec.from.sweep: {name} has no best trial. {status.message}")
    return status.best.job


def with_source(launch: Launch, parent: Launch | None) -> Launch:
    """Returns the launch with `source` set to the folder that spec.from names. Raises Refusal if there is none.

    `parent` is the launch of the job or stored run that spec.from names, if that exists.
    """
    spec_from = launch.spec.get("from")
    if not spec_from:
        return launch
    if not launch.durable:
        raise Refusal(
            Reason.NO_STORAGE, "spec.from needs storage, into which the checkpoint is copied. Set spec.storage."
        )
    if name := spec_from.get("job") or spec_from.get("sweep"):
        subject = f"spec.from.job: {name}" if "job" in spec_from else f"spec.from.sweep: the best trial of {name}"
        uri = uri_of(parent, subject, Reason.ORIGIN_NOT_FOUND)
    else:
        uri = spec_from["path"]
    return launch.updated(source=locate(uri, launch, ORIGIN_MOUNT, "spec.from.path", Reason.ORIGIN_NOT_FOUND))


def uri_of(parent: Launch | None, subject: str, reason: Reason) -> str:
    """Returns where another job's run is stored. Raises Refusal, whose message starts with `subject`, if nowhere."""
    if not (parent and parent.durable):
        cause = "has no storage" if parent else "is not in this namespace, has not started, or has left no run"
        raise Refusal(reason, f"{subject} {cause}. See: rljob runs")
    return parent.uri


def locate(uri: str, launch: Launch, mount: str, field: str, reason: Reason) -> OriginFolder:
    """Returns a run's folder as the preflight sees it, if another claim is mounted at `mount`. Raises Refusal."""
    if uri.startswith("pvc://"):
        claim, _, path = uri.removeprefix("pvc://").partition("/")
        if claim == launch.claim:  # The job's own claim is mounted already.
            return OriginFolder(folder=f"{STORAGE_MOUNT}/{path}", uri=uri, claim=None)
        return OriginFolder(folder=f"{mount}/{path}", uri=uri, claim=claim)
    if not uri.startswith(("/", "s3://")):
        raise Refusal(
            reason, f"{field}: in a cluster, give pvc://CLAIM/PATH, s3://BUCKET/PATH, or an absolute path on a volume."
        )
    return OriginFolder(folder=uri, uri=uri)
