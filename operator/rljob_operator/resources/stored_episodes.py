"""Resolves the `episodes` of a job's environments to other runs' folders, as the preflight pod will see them."""

from collections.abc import Mapping

from rljob_api.base import Json
from rljob_api.errors import Failure, Refusal
from rljob_api.launch import EPISODES_MOUNT, ORIGIN_MOUNT, Launch, OriginFolder
from rljob_api.reasons import Reason
from rljob_api.status import Phase
from rljob_operator.resources import origin

# The phases in which a job writes no more episodes, and no longer holds its claim.
SETTLED_PHASES = (Phase.SUCCEEDED, Phase.FAILED, Phase.SUSPENDED)


def named_jobs(spec: Json) -> list[str]:
    """Returns the names of the jobs whose episodes the spec trains on."""
    return [settings["job"] for settings in _settings_by_environment(spec).values() if "job" in settings]


def require_settled(job: Json) -> None:
    """Raises a Failure, so that the job that needs its episodes waits, if `job` may still sample."""
    if job.get("status", {}).get("phase") not in SETTLED_PHASES:
        name = job["metadata"]["name"]
        raise Failure(Reason.WAITING_FOR_EPISODES, f"The job {name} has not ended yet.", final=False)


def with_sources(launch: Launch, parents: Mapping[str, Launch | None]) -> Launch:
    """Returns the launch with `episode_sources` set. Raises Refusal if a run cannot be found.

    `parents` has the launch of each of `named_jobs`, or None if there is no such job or stored run.
    """
    sources = {}
    # A pod that names one claim in two volumes may never start, so each claim has one path.
    claims = {launch.source.claim: ORIGIN_MOUNT} if launch.source and launch.source.claim else {}
    for name, settings in _settings_by_environment(launch.spec).items():
        field = f"spec.environments[{name}].episodes"
        if not launch.durable:
            raise Refusal(Reason.NO_STORAGE, f"{field} needs storage, into which they are copied. Set spec.storage.")
        uri = settings.get("path")
        if uri is None:
            uri = origin.uri_of(parents[settings["job"]], f"{field}.job: {settings['job']}", Reason.DATA_NOT_FOUND)
        claim = uri.removeprefix("pvc://").partition("/")[0]
        claims.setdefault(claim, f"{EPISODES_MOUNT}/{len(claims)}")
        sources[name] = origin.locate(uri, launch, claims[claim], f"{field}.path", Reason.DATA_NOT_FOUND)
    return launch.updated(episode_sources=sources)


def claims_to_mount(launch: Launch) -> dict[str, str]:
    """Returns the other runs' claims that the first preflight reads, by the paths at which it expects them."""
    sources = [launch.source, *launch.episode_sources.values()]
    return {_mount_of(source): source.claim for source in sources if source and source.claim}


def _mount_of(source: OriginFolder) -> str:
    path = source.uri.removeprefix("pvc://").partition("/")[2]
    return source.folder.removesuffix(f"/{path}")


def _settings_by_environment(spec: Json) -> dict[str, Json]:
    environments = spec.get("environments", [])
    return {environment["name"]: environment["episodes"] for environment in environments if "episodes" in environment}
