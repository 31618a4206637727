"""Room in the engines' KV caches: what the preflight says of it, and how episodes wait for it."""

import asyncio
import dataclasses
import os
import re
from unittest import mock

import pytest

from rljob import machine
from rljob.algorithms.distribution import Distribution
from rljob.envs.agent import trial
from rljob.episodes import ModelInput, Reply
from rljob.inference import choice
from rljob.inference.admission import Admission
from rljob.inference.engine import Decoding, EngineConfig, SampleRequest
from rljob.inference.vllm_engine import VllmEngine
from rljob.jobs.inputs.workspace import Workspace
from rljob.jobs.language import cache_room, plan, report
from rljob.models import network
from rljob.models.files import ModelFiles
from rljob.models.shape import shape_of
from rljob.rollout.engine_router import EngineClient
from rljob.rollout.worker import GroupRequest, RolloutConfig, RolloutWorker
from tests.support import agents, crowding, families, jobs, model_configs, needs, runs, tiny
from tests.support.ranks import LOOPBACK

SOKOBAN = [{"name": "boxes", "text": {"id": "sokoban"}}]


@pytest.fixture(scope="module")
def large_job(tmp_path_factory, long_context_model):
    """A function that plans a job on a tiny model's files, and gives it the dimensions of Qwen3-32B at 65k tokens."""
    folder = tmp_path_factory.mktemp("32b")
    model_configs.config("Qwen3-32B").save_pretrained(folder)
    shape = shape_of(network.build_on_meta(folder, False))
    (folder / "tasks.jsonl").write_text(tiny.tasks_text(64))

    def make(environments=SOKOBAN, **inference):
        model = {"name": str(long_context_model)}
        spec = jobs.spec(model=model, environments=environments, trainer={"gpus": 8}, inference={"gpus": 8} | inference)
        workspace = Workspace(folder, local=True)
        with mock.patch.object(choice, "why_not_vllm", return_value=None):
            small = plan.read(spec, workspace, print, workspace.bundle(spec), None, None, {})
        resolved = small.resolved.updated(max_length=65_536)
        return dataclasses.replace(small, resolved=resolved, memory_inputs=plan.make_memory_inputs(spec, shape, 65_536))

    return make


def test_a_job_with_room_for_few_episodes_is_told_a_setting_that_helps(large_job):
    crowded = large_job(tensorParallel=2)
    room = cache_room.estimate(crowded)
    # Of 2 x 68 GiB, the weights take 61 and the overheads 8. An episode takes 16.
    assert room.episodes == pytest.approx(67 / 16, abs=0.05)
    warning = cache_room.warning(crowded, room)
    assert "On GPUs of 80 GiB" in warning and "4.2 episodes of 65,536 tokens" in warning
    assert "For 12 episodes, set spec.inference.tensorParallel: 4," in warning
    roomy = large_job(tensorParallel=4)
    assert cache_room.warning(roomy, cache_room.estimate(roomy)) is None


def test_the_estimate_follows_the_gpu_and_the_engines_arguments(large_job):
    def episodes(**inference):
        return cache_room.estimate(large_job(tensorParallel=2, **inference)).episodes

    assert episodes(engineArgs={"kv_cache_dtype": "fp8"}) == pytest.approx(2 * episodes())
    assert episodes(engineArgs={"kv_cache_memory_bytes": 2**34}) == pytest.approx(2)
    assert episodes(pod={"nodeSelector": {"nvidia.com/gpu.memory": "143771"}}) > 10


def test_single_replies_are_not_counted_at_the_maximum_length(large_job):
    job = large_job([jobs.environment(path="tasks.jsonl")], tensorParallel=2)
    room = cache_room.estimate(job)
    assert 1024 < room.episode_tokens < 1100 and cache_room.warning(job, room) is None


@pytest.mark.parametrize(
    ("model_type", "changes", "elements"),
    [
        ("llama", {}, 2 * 100 * 32),
        ("mistral", {"sliding_window": 10}, 2 * 10 * 32),
        ("gemma2", families.WINDOW, (16 + 100) * 32),
        ("qwen2", {"sliding_window": 10, "use_sliding_window": False}, 2 * 100 * 32),
        ("qwen3_5_text", families.QWEN3_5 | {"head_dim": 32}, 100 * 128),
        ("deepseek_v3", {"kv_lora_rank": 24, "qk_rope_head_dim": 8, "first_k_dense_replace": 2}, 2 * 100 * 32),
    ],
)
def test_windows_recurrent_layers_and_latent_attention_take_less(tmp_path, model_type, changes, elements):
    shape = shape_of(network.build_on_meta(tiny.make_random(tmp_path, model_type, **changes), False))
    assert shape.cache.elements(100, tensor_parallel=1) == elements


def test_the_check_says_how_many_episodes_fit(check, tiny_model):
    needs.vllm()
    check.model = {"name": str(tiny_model), "maxLength": 512}
    # A token's keys and values take 1 KiB in fp32.
    checked = check(*SOKOBAN, inference={"engineArgs": {"kv_cache_memory_bytes": 2**20}})
    description = report.describe(checked)
    assert description.lines[0].text == "An engine's cache has room for about 2.0 episodes of 512 tokens."
    assert description.details == {"engineCache": {"episodes": 2.0, "episodeTokens": 512}}
    assert any(f"kv_cache_memory_bytes: {4 * 2**20}" in notice for notice in check.notices)


def test_an_agent_waits_for_room_before_its_trial_and_gives_it_back_before_the_tests(
    check, tmp_path, long_context_model, monkeypatch
):
    needs.bubblewrap()
    agents.task(tmp_path / "tasks/a")
    check.model = {"name": str(long_context_model)}
    job = check(agents.environment())
    events = []

    def noting(name, function):
        def noted(*arguments, **options):
            events.append(name)
            return function(*arguments, **options)

        return noted

    async def admit(episode):
        await asyncio.sleep(0.05)
        events.append("admitted")

    async def generate(request):
        events.append("turn" if request.episode.holds_room else "turn without room")
        tokens = job.chat.encode((agents.bash("touch a") if events.count("turn") == 1 else "Done.") + "<|end|>")
        return Reply(tuple(tokens), (-1.0,) * len(tokens), "stop", 0)

    async def run_episode(broker):
        config = RolloutConfig(job.spec, job.model, job.resolved.max_length, job.bundle, broker.address)
        worker = RolloutWorker(config, [EngineClient(generate, admit, lambda episode: events.append("released"))])
        await worker.open()
        try:
            [splits] = job.splits.values()
            return await worker.run_group(GroupRequest(splits.all_tasks[0], 1, Decoding(Distribution(), 99), 0))
        finally:
            await worker.close()

    monkeypatch.setattr(trial.Trial, "run", noting("trial", trial.Trial.run))
    monkeypatch.setattr(trial, "verify", noting("tests", trial.verify))
    with agents.local_broker(job, tmp_path) as broker:
        [rollout] = asyncio.run(run_episode(broker))
    assert rollout.episode.reward == 1
    assert events[:6] == ["admitted", "trial", "turn", "turn", "released", "tests"]


@pytest.mark.long
def test_admission_keeps_vllm_from_preempting_and_recomputing(tiny_model):
    """The cache holds four episodes. The preemptions of a weight update are not counted."""
    needs.vllm()
    workload = crowding.Workload(4, 4, prompt=64, reply=40, observation=8, min_turns=4, max_turns=4)

    async def scenario():
        engine = VllmEngine(EngineConfig(ModelFiles(str(tiny_model)), 256, arguments={"num_gpu_blocks_override": 33}))
        try:
            cache = await engine.describe_cache()
            assert cache.capacity.sequences(256) == 4
            usages = []
            for seed, admission in enumerate((None, Admission(cache, 256))):
                await crowding.run_step(crowding.client(engine.generate, admission), workload, seed)
                usages.append(cache.meter.pop_usage())
            request = SampleRequest(ModelInput((1, 2, 3)), Decoding(Distribution(), 250), 0)
            reply = asyncio.create_task(engine.generate(request))
            await engine.generate(dataclasses.replace(request, decoding=Decoding(Distribution(), 2)))
            async with engine._paused():
                assert not reply.done()
            await reply
            return *usages, cache.meter.pop_usage()
        finally:
            engine.close()

    with mock.patch.dict(os.environ):
        machine.use_interface_of(LOOPBACK)
        crowded, admitted, paused = asyncio.run(scenario())
    assert crowded.preemptions > 0 == admitted.preemptions == paused.preemptions
    assert crowded.prompt_tokens == admitted.prompt_tokens and admitted.cached_tokens > 1.2 * crowded.cached_tokens
    assert admitted.used_share / admitted.passes > 0.4


@pytest.mark.long
def test_a_job_on_ray_shares_a_small_cache_between_its_workers(tmp_path, tiny_model):
    needs.vllm()
    spec = {
        "mode": "rollout",
        "steps": 2,
        "model": {"name": str(tiny_model), "maxLength": 512},
        "environments": [{"name": "lake", "text": {"id": "frozenlake", "maxTurns": 2}}],
        "algorithm": {"groupSize": 4, "groupsPerStep": 4},
        "sampling": {"maxNewTokens": 4},
        "rollout": {"replicas": 2},
        "inference": {"engine": "vllm", "engineArgs": {"num_gpu_blocks_override": 33}},
    }
    output = tmp_path / "run"
    done = runs.rljob("run", jobs.write(tmp_path, spec), "--output", output)
    assert done.returncode == 0, done.stderr + runs.logs(output)
    assert re.search(r"room for about 2\.0 episodes of 512 tokens", runs.logs(output))
    lines = runs.lines(output / "metrics.jsonl")
    assert [(line["scored"], line["preemptions"]) for line in lines] == [(16, 0)] * 2
    assert lines[0]["roomWaitSeconds"] > 0 and lines[0]["prefixHitShare"] > 0.5 and 0 < lines[0]["cacheUsedShare"] <= 1
