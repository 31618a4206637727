"""The pods of the models that a job hosts, and how calls find a replica."""

import asyncio
import io
import json
import shlex
from dataclasses import replace

import pytest

from rljob.inference.engine import EngineLost
from rljob.inference.replicas import HostedModel, Replica
from rljob_api.errors import Refusal
from rljob_api.launch import MODEL_CACHE, ROLE_LABEL
from rljob_api.quantities import GPU
from rljob_api.reasons import Reason
from rljob_api.status import ResolvedModelCache, ResourceEstimate
from rljob_cli import shipment
from rljob_operator.resources import cluster, network, pods
from tests.support import jobs
from tests.support.build_contexts import RESOLVED, all_pods, build_context, env, main_container

REWARDS = [{"name": "classifier", "model": "helpful"}, {"name": "judge", "model": "grader"}]
HELPFUL = {"id": "helpful", "name": "org/classifier", "pod": {"nodeSelector": {"pool": "small"}}}
GRADER = {"id": "grader", "name": "org/judge", "replicas": 3, "gpus": 4, "tensorParallel": 2}
HOSTING = {"environments": [jobs.environment(rewards=REWARDS)], "rewardModels": [HELPFUL, GRADER]}
NEEDS = {"reward-helpful": ResourceEstimate(memory_mib=1500), "reward-grader": ResourceEstimate(memory_mib=9000)}


def context_of(**changes):
    return build_context(resolved=RESOLVED.updated(needs=RESOLVED.needs | NEEDS), **HOSTING | changes)


def test_each_model_has_a_worker_group_with_its_own_settings():
    groups = {group["groupName"]: group for group in cluster.ray_cluster(context_of())["spec"]["workerGroupSpecs"]}
    assert list(groups) == ["trainer", "inference", "rollout", "reward-helpful", "reward-grader"]
    helpful = groups["reward-helpful"]
    grader = groups["reward-grader"]
    assert (helpful["replicas"], grader["replicas"]) == (1, 3)
    assert json.loads(*shlex.split(grader["rayStartParams"]["resources"])) == {"rljob_reward-grader": 2}
    assert main_container(grader["template"])["resources"]["limits"] == {GPU: 4}
    assert main_container(helpful["template"])["resources"]["requests"]["memory"] == "1500Mi"
    assert helpful["template"]["spec"]["nodeSelector"] == {"pool": "small"}
    assert "nodeSelector" not in grader["template"]["spec"]
    assert grader["template"]["metadata"]["labels"][ROLE_LABEL] == "reward"
    assert "lifecycle" not in main_container(grader["template"])  # No save waits for it.


def test_a_hosted_models_gpus_count_for_the_job_but_not_for_its_engines():
    spec = jobs.spec(**HOSTING)
    assert (spec.gpus, spec.engines_have_gpus, spec.colocated) == (12, False, False)


def test_the_pods_read_the_model_cache_and_pass_a_dry_run_before_they_have_an_estimate():
    context = context_of()
    cached = context.resolved.updated(model_cache=ResolvedModelCache(claim="models", size_bytes=1))
    assert MODEL_CACHE in env(all_pods(replace(context, resolved=cached))["reward-helpful"])
    roles = [pod["metadata"]["labels"][ROLE_LABEL] for pod in pods.dry_run_pods(build_context(**HOSTING))]
    assert roles.count("reward") == 2


def test_network_policies_let_the_pods_reach_the_job_even_if_only_one_model_is_restricted():
    labelled = HELPFUL | {"pod": {"template": {"metadata": {"labels": {"closed": "true"}}}}}
    foreign = {"spec": {"podSelector": {"matchLabels": {"closed": "true"}}, "policyTypes": ["Egress"]}}
    ingress, egress = network.job_policies(context_of(rewardModels=[labelled, GRADER]), "operator", [foreign])
    [peer] = ingress["spec"]["ingress"][0]["from"]
    assert "reward" in peer["podSelector"]["matchExpressions"][0]["values"]
    assert egress["spec"]["podSelector"]["matchLabels"][ROLE_LABEL] == "reward"
    on_host = HELPFUL | {"pod": {"template": {"spec": {"hostNetwork": True}}}}
    assert not list(network.job_policies(context_of(rewardModels=[on_host, GRADER]), "operator", []))


def test_a_local_folder_is_refused_when_a_job_is_submitted(tmp_path):
    spec = jobs.spec(**HOSTING | {"rewardModels": [HELPFUL, GRADER | {"name": "./judge"}]})
    with pytest.raises(Refusal, match=r"spec.rewardModels\[1\].name: ./judge is a folder on this machine"):
        shipment.pack(spec, tmp_path, io.BytesIO())


def replica(name, calls, is_lost=False):
    async def classify(inputs):
        calls.append(name)
        await asyncio.sleep(0.01)
        if is_lost:
            raise EngineLost(Reason.WORKER_LOST, "Gone.")
        return name

    return Replica(generate=None, classify=classify, score=None)


def test_calls_are_spread_over_the_replicas_and_leave_a_lost_one():
    async def call_many(*replicas):
        model = HostedModel(None, replicas)
        return sorted(await asyncio.gather(*(model.classify([]) for _ in range(4))))

    calls = []
    assert asyncio.run(call_many(replica("a", calls), replica("b", calls))) == ["a", "a", "b", "b"]
    assert asyncio.run(call_many(replica("lost", calls, is_lost=True), replica("b", calls))) == ["b"] * 4


def test_a_call_waits_for_the_replacement():
    async def lose_and_replace():
        model = HostedModel(None, [replica("lost", calls, is_lost=True)])
        call = asyncio.create_task(model.classify([]))
        await asyncio.sleep(0.1)
        assert not call.done()
        model.replace([replica("new", calls)])
        return await call

    calls = []
    assert asyncio.run(lose_and_replace()) == "new"
    assert (calls[0], calls[-1]) == ("lost", "new")
