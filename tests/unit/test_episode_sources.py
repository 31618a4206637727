"""How the operator lets a job read the episodes of another run."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rljob_api.errors import Failure, Refusal
from rljob_api.reasons import Reason
from rljob_operator.launches import LaunchLoader
from rljob_operator.resources import launch, origin, pods, stored_episodes
from tests.support.build_contexts import UID, build_context, job, main_container

SAMPLER = build_context(storage={"claimName": "theirs"}).launch


def settings(*sources, **changes):
    environments = [{"name": f"e{index}", "episodes": source} for index, source in enumerate(sources)]
    return {"algorithm": {"name": "sft"}, "environments": environments, "storage": {"claimName": "ours"}} | changes


def mounted_claims(pod):
    """Returns each claim that a pod mounts, as its name, its path and whether it is read-only."""
    paths = {mount["name"]: mount["mountPath"] for mount in main_container(pod)["volumeMounts"]}
    claims = {volume["name"]: volume.get("persistentVolumeClaim") for volume in pod["spec"]["volumes"]}
    return {(claim["claimName"], paths[name], claim.get("readOnly", False)) for name, claim in claims.items() if claim}


def test_only_the_first_preflight_mounts_the_other_claims_and_each_only_once():
    sources = ({"job": "a"}, {"path": "pvc://third/x"}, {"path": "pvc://third/y"}, {"path": "s3://runs/z"})
    context = build_context(**settings(*sources, **{"from": {"job": "a"}}))
    resolved = stored_episodes.with_sources(origin.with_source(context.launch, SAMPLER), {"a": SAMPLER})
    context = replace(context, launch=resolved)
    folders = [source.folder for source in resolved.episode_sources.values()]
    assert folders == [f"/rljob/origin/demo-{UID}", "/rljob/episodes/1/x", "/rljob/episodes/1/y", "s3://runs/z"]
    own = {("ours", "/rljob/storage", False)}
    others = {("theirs", "/rljob/origin", True), ("third", "/rljob/episodes/1", True)}
    assert mounted_claims(pods.preflight_pod(context)) == own | others
    assert mounted_claims(pods.preflight_pod(replace(context, origin_copied=True))) == own
    assert mounted_claims(pods.driver_pod(context, "head")) == own


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        (settings({"job": "gone"}), "episodes.job: gone is not in"),
        (settings({"path": "runs/a"}), "pvc://"),
        (settings({"path": "s3://runs/a"}, storage={"ephemeral": True}), "needs storage"),
    ],
)
def test_episodes_that_a_cluster_cannot_have_are_refused(changes, phrase):
    with pytest.raises(Refusal, match=phrase):
        stored_episodes.with_sources(build_context(**changes).launch, {"gone": None})


def test_a_job_waits_until_the_one_that_samples_has_ended():
    sampler = job() | {"status": {"phase": "Running"}}

    async def get(kind, namespace, name):
        return sampler if kind == "RLJob" else {"data": {launch.LAUNCH_KEY: SAMPLER.model_dump_json()}}

    loader = LaunchLoader(SimpleNamespace(get=get), None, launch.ChartDefaults())
    imitator = job(**settings({"job": "sampler"}))
    with pytest.raises(Failure) as caught:
        asyncio.run(loader.load_current(imitator))
    assert (caught.value.reason, caught.value.final) == (Reason.WAITING_FOR_EPISODES, False)
    sampler["status"]["phase"] = "Succeeded"
    assert asyncio.run(loader.load_current(imitator)).launch.episode_sources["e0"].uri == SAMPLER.uri
