"""The engines report a mixture of experts' routing, and the trainer replays it."""

import asyncio
import dataclasses
import os
import pickle
from unittest import mock

import numpy as np
import pytest
import torch

import rljob
from rljob import machine
from rljob.envs.conversation import Conversation, Sampler
from rljob.episodes import ModelInput, Reply, Turn, to_rows
from rljob.inference import vllm_arguments
from rljob.inference.engine import EngineConfig, SampleRequest
from rljob.inference.transformers_engine import TransformersEngine
from rljob.inference.vllm_engine import VllmEngine
from rljob.jobs.language import fit_checks, memory, plan
from rljob.models import network
from rljob.models.chat import ChatTokenizer
from rljob.models.files import ModelFiles
from rljob.models.routers import Routers
from rljob.models.shape import shape_of
from rljob_api.errors import Failure, Refusal
from rljob_api.spec import LoraSpec, ModelSpec
from tests.support import families, jobs, model_configs, needs, reference, routing, runs, tiny
from tests.support.ranks import LOOPBACK
from tests.support.recipes import algorithm

REWARDS = [0.05, -0.02, 0.03, -0.04, 0.01]
GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 4, "topk_group": 2}
ROUTERS = {
    "softmax": ("qwen3_moe", routing.QWEN3_MOE),
    "softmax of the chosen": ("gpt_oss", {"num_local_experts": 8, "num_experts_per_tok": 2}),
    "sigmoid, in groups, after a dense layer": ("glm4_moe", GROUPED | {"first_k_dense_replace": 1}),
    "masked softmax, in groups": (
        "deepseek_v2",
        GROUPED | {"topk_method": "group_limited_greedy", "num_key_value_heads": 4, "first_k_dense_replace": 0},
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return routing.make_model(tmp_path_factory.mktemp("moe"))


def sample(folder, rewards=REWARDS):
    return routing.episodes(TransformersEngine(EngineConfig(ModelFiles(str(folder)), 64)), rewards)


@pytest.fixture(scope="module")
def batch(folder):
    return sample(folder)


def assert_is_the_models_own(rows, model):
    for row in rows:
        assert (row.experts_TLK.dtype, len(row.experts_TLK)) == (np.uint8, len(row.input_T))
        own = routing.own_routing(model, row)
        assert own and all((row.experts_TLK[:, layer] == experts_TK).all() for layer, experts_TK in own.items())


@pytest.mark.parametrize("router", ROUTERS)
def test_the_transformers_engine_reports_the_experts_of_prompts_replies_and_observations(tmp_path, router):
    model_type, changes = ROUTERS[router]
    tiny.make_tokenizer().save_pretrained(tmp_path)
    folder = tiny.make_random(tmp_path, model_type, **changes)
    assert_is_the_models_own(routing.rows_of(sample(folder, REWARDS[:2])), reference.load(folder))


@pytest.mark.parametrize("router", ROUTERS)
def test_gate_weights_of_replayed_experts_are_the_models_own(tmp_path, router):
    """The weights are those that the router gives when it prefers these experts itself, and they have a gradient."""
    model_type, changes = ROUTERS[router]
    model = reference.load(tiny.make_random(tmp_path, model_type, **changes))
    block = model.model.layers[1].mlp
    gate = getattr(block, "gate", None) or block.router
    routers = Routers(model)
    hidden_TH = torch.randn(40, 32)
    with routers.recording():
        logits_TE, _, own_TK = gate(hidden_TH)
    other_TK = (own_TK + 3) % 8
    routers.override = lambda layer, own: other_TK
    _, gates_TK, experts_TK = gate(hidden_TH)

    sigmoids_TK = logits_TE.sigmoid().gather(1, other_TK)
    expected_TK = {
        "qwen3_moe": logits_TE.softmax(-1).gather(1, other_TK),
        "gpt_oss": logits_TE.gather(1, other_TK).softmax(-1),
        "glm4_moe": sigmoids_TK / sigmoids_TK.sum(-1, keepdim=True),
        "deepseek_v2": logits_TE.softmax(-1).gather(1, other_TK),
    }[model_type]
    assert torch.equal(experts_TK, other_TK)
    torch.testing.assert_close(gates_TK, expected_TK)
    gradients = [torch.autograd.grad(gates[:, 0].sum(), gate.weight)[0] for gates in (gates_TK, expected_TK)]
    torch.testing.assert_close(*gradients)


def test_a_conversation_receives_each_tokens_routing_once(folder):
    """The agents' gateway and every kind of environment sample through a `Conversation`."""

    async def converse():
        for observation in ("1 aaaa", "2 bbbb", "3 cccc"):
            conversation.messages.append({"role": "user", "content": observation})
            await conversation.reply()

    engine = TransformersEngine(EngineConfig(ModelFiles(str(folder)), 64))
    chat = ChatTokenizer(folder, ModelSpec(name="tiny"))
    conversation = Conversation(Sampler(chat, engine.generate, routing.DECODING, 64, 0))
    asyncio.run(converse())
    [row] = to_rows(conversation.turns)
    assert_is_the_models_own([row], reference.load(folder))
    assert sum(len(turn.reply.experts_TLK) for turn in conversation.turns) == len(row.input_T)


def test_the_rows_of_a_rewritten_history_share_the_routing_of_their_common_start(folder):
    async def converse():
        for number in range(4):
            messages = [{"role": "system", "content": "a" * 200}, {"role": "user", "content": f"{number} bbbb"}]
            await conversation.sample(messages, (), routing.DECODING)

    engine = TransformersEngine(EngineConfig(ModelFiles(str(folder)), 256))
    chat = ChatTokenizer(folder, ModelSpec(name="tiny"))
    conversation = Conversation(Sampler(chat, engine.generate, routing.DECODING, 256, 0))
    asyncio.run(converse())
    rows = pickle.loads(pickle.dumps(to_rows(conversation.turns)))
    assert_is_the_models_own(rows, reference.load(folder))
    assert [len(turn.reply.experts_TLK) < 20 for turn in conversation.turns] == [False, True, True, True]
    assert len(rows) == 4 and rows[1].experts[0] is rows[3].experts[0]


def test_a_token_keeps_the_routing_that_its_turn_sampled_with():
    """The second turn does not know of the first, so its engine has routed the first turn's tokens again."""

    def turn(prompt, expert):
        return Turn.create(ModelInput(prompt), Reply((9,), (0.0,), "stop", 0, np.full((len(prompt), 1, 1), expert)))

    [row] = to_rows([turn((1, 2), expert=5), turn((1, 2, 9, 3), expert=6)])
    assert row.experts_TLK.flatten().tolist() == [5, 5, 6, 6]


def test_pods_request_memory_for_a_steps_routing(tmp_path):
    model_configs.config("Qwen3-30B-A3B").save_pretrained(tmp_path)
    shape = shape_of(network.build_on_meta(tmp_path, False))

    def inputs(**trainer):
        spec = jobs.spec(
            algorithm={"groupSize": 8, "groupsPerStep": 32, "maxStaleness": 1},
            trainer={"gpus": 8} | trainer,
            inference={"gpus": 8},
            rollout={"replicas": 3, "resources": {"limits": {"memory": "2Gi"}}},
        )
        return plan.make_memory_inputs(spec, shape, 32_768)

    replaying, plain = (memory.estimate_pods(job, False) for job in (inputs(), inputs(routingReplay=False)))
    added = {role: replaying[role].memory_mib - plain[role].memory_mib for role in plain}
    assert added == {"trainer": 3072, "inference": 0, "rollout": 2048}
    [warning] = fit_checks.routing_warnings(inputs())
    assert "a rollout pod holds up to 2.0 GiB" in warning and "Set it to 3Gi" in warning
    assert not list(fit_checks.routing_warnings(inputs(routingReplay=False)))


def test_the_field_is_refused_for_a_dense_model(check):
    with pytest.raises(Refusal, match="routingReplay: this model is not a mixture of experts"):
        check(jobs.environment(), trainer={"routingReplay": True})


def test_the_trainer_picks_the_engines_experts_after_its_router_is_perturbed(ranks, folder, batch):
    """The rows are packed, share their prompt, and are recomputed in the backward pass."""
    rank = ranks(1)
    # One row was routed differently within the shared prompt, as by another engine.
    rerouted_TLK = batch[0].rows[0].experts_TLK.copy()
    rerouted_TLK[4, 0] = np.sort((rerouted_TLK[4, 0] + 1) % 8)
    batch = [*batch[1:], routing.with_experts(batch[0], rerouted_TLK)]
    assert rank.start(reference.config(folder, gradient_checkpointing=True)) == []
    assert rank.call("start_routing_replay", routing.rows_of(batch)) is None
    model = routing.perturb_the_trainers_routers(rank, folder)

    metrics, passes = rank.run(routing.learn_and_observe, batch)
    [(rows, calls)] = passes
    assert [layer for layer, _ in calls] == [0, 1, 1, 0]
    assert len(calls[0][1]) < sum(len(row.input_T) for row in rows)
    assert routing.share_routed_as_the_engine_did(passes) == 1
    assert 0.2 < metrics["routingMismatch"] < 0.8
    reference.assert_close(rank.gradient(), routing.expected_gradient(model, batch))


def test_without_replay_a_perturbed_router_picks_other_experts(ranks, folder, batch):
    rank = ranks(1)
    rank.start(reference.config(folder))
    routing.perturb_the_trainers_routers(rank, folder)
    metrics, passes = rank.run(routing.learn_and_observe, batch)
    assert routing.share_routed_as_the_engine_did(passes) < 0.5
    assert "routingMismatch" not in metrics


def test_every_pass_of_two_sharded_ranks_replays(ranks, folder, batch):
    """With two epochs, a pass without gradients first computes the old policy's probabilities."""
    pair = ranks(2)
    recipe = algorithm(advantage={"baseline": "none"}, epochs=2, learningRate=0.05)
    pair.start(reference.config(folder, recipe, zero=3, micro_batch_tokens=32, gradient_checkpointing=True))
    assert pair.call("start_routing_replay", routing.rows_of(batch)) is None
    for future in pair.submit(routing.learn_and_observe, batch):
        metrics, passes = future.result(timeout=120)
        assert len(passes) >= 3 and routing.share_routed_as_the_engine_did(passes) == 1
        assert metrics["routingMismatch"] > 0


@pytest.mark.parametrize("layout", [{"sequence_parallel": 2}, {"expert_parallel": 2}])
def test_ranks_that_share_rows_or_experts_replay(ranks, folder, batch, layout):
    pair = ranks(2)
    pair.start(reference.config(folder, zero=3, gradient_checkpointing=True, **layout))
    assert pair.call("start_routing_replay", routing.rows_of(batch)) is None
    rerouted = [routing.with_experts(episode, np.sort((episode.rows[0].experts_TLK + 1) % 8)) for episode in batch]
    assert pair.learn(rerouted)["routingMismatch"] > 0.5
    reference.assert_close(pair.gradient(), routing.expected_gradient(reference.load(folder), rerouted))


def test_an_adapters_reference_model_chooses_its_own_experts(ranks, folder, batch):
    rank = ranks(1)
    recipe = algorithm(advantage={"baseline": "none"}, loss={"kl": 0.1})
    rank.start(reference.config(folder, recipe, LoraSpec.model_validate({"targetModules": ["q_proj"]})))
    assert rank.call("start_routing_replay", routing.rows_of(batch)) is None
    rerouted = [routing.with_experts(episode, np.sort((episode.rows[0].experts_TLK + 1) % 8)) for episode in batch]
    assert rank.learn(rerouted)["kl"] > 0.01


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda experts: None, "the engines cannot report theirs"),
        (lambda experts: experts[:, :1], "count layers or experts differently"),
        (lambda experts: experts[:, ::-1], "of the engines' choices differ from the trainer's"),
    ],
)
def test_routing_that_does_not_fit_the_trainers_is_not_replayed(ranks, folder, batch, change, reason):
    rank = ranks(1)
    rank.start(reference.config(folder))
    changed = [routing.with_experts(episode, change(episode.rows[0].experts_TLK)) for episode in batch]
    assert reason in rank.call("start_routing_replay", routing.rows_of(changed))
    rank.learn(changed)
    reference.assert_close(rank.gradient(), reference.expected_gradient(folder, batch)[0])


def test_a_router_without_topk_falls_back(ranks, tmp_path):
    tiny.make_tokenizer().save_pretrained(tmp_path)
    folder = tiny.make_random(tmp_path, "phimoe", num_local_experts=4, num_experts_per_tok=2)
    rows = routing.rows_of(sample(folder, REWARDS[:1]))
    ranks(1).start(reference.config(folder))
    assert "do not choose their experts with topk" in ranks(1).call("start_routing_replay", rows)


@pytest.mark.long
def test_a_job_replays_by_default(tmp_path, folder):
    manifest = families.write_job(tmp_path, folder, algorithm={"groupSize": 4, "groupsPerStep": 2, "epochs": 2})
    rljob.run(manifest, output=tmp_path / "run", in_process=True)
    assert [0 <= line["routingMismatch"] < 0.25 for line in runs.lines(tmp_path / "run/metrics.jsonl")] == [True] * 2


@pytest.mark.long
def test_a_job_that_requires_replay_fails_where_it_cannot_be_done(tmp_path):
    tiny.make_tokenizer().save_pretrained(tmp_path / "model")
    model = tiny.make_random(tmp_path / "model", "phimoe", num_local_experts=4, num_experts_per_tok=2)
    manifest = families.write_job(tmp_path, model, trainer={"routingReplay": True})
    with pytest.raises(Failure, match=r"cannot replay the engines' routing.*Remove spec.trainer.routingReplay"):
        rljob.run(manifest, output=tmp_path / "run", in_process=True)


@pytest.fixture
def runner():
    needs.vllm()
    with mock.patch.dict(os.environ), asyncio.Runner() as runner:
        machine.use_interface_of(LOOPBACK)
        yield runner


async def start_vllm(folder, **arguments):
    return VllmEngine(EngineConfig(ModelFiles(str(folder)), 128, arguments=arguments, returns_experts=True))


@pytest.mark.long
def test_vllms_cpu_runner_samples_without_routing(runner, folder):
    engine = runner.run(start_vllm(folder))
    try:
        [episode] = routing.episodes(engine, REWARDS[:1], runner.run)
    finally:
        engine.close()
    assert (len(episode.rows[0].log_mu_N), episode.rows[0].experts_TLK) == (8, None)


def start_gpu_runner(runner, folder, **arguments):
    """Starts vLLM with the model runner that it uses on GPUs, which Triton's interpreter lets run on a CPU."""
    os.environ.update(TRITON_INTERPRET="1", VLLM_USE_V2_MODEL_RUNNER="1")
    prepare_process = vllm_arguments.prepare_process

    def keep_triton(config):
        prepare_process(config)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    with mock.patch.object(vllm_arguments, "prepare_process", keep_triton):
        return runner.run(start_vllm(folder, max_num_seqs=4, **arguments))


@pytest.mark.long
@pytest.mark.parametrize("family", ["gpt-oss", "GLM-4-MoE"])
def test_vllms_gpu_runner_reports_routing_with_sliding_windows_and_dense_layers(runner, tmp_path, family):
    folder = families.FAMILIES[family].save(tmp_path)
    engine = start_gpu_runner(runner, folder, num_gpu_blocks_override=64)
    try:
        batch = routing.episodes(engine, REWARDS[:2], runner.run, prompt_tokens=70)
    finally:
        engine.close()
    assert_is_the_models_own(routing.rows_of(batch), reference.load(folder, dtype=torch.float32))


@pytest.mark.long
def test_vllms_gpu_runner_reports_routing_through_caching_preemption_pauses_and_sleep(runner, folder, ranks):
    engine = start_gpu_runner(runner, folder, num_gpu_blocks_override=6)

    async def sample_long(seed, decoding):
        prompt = ModelInput(tuple(range(seed, seed + 28)))
        return Turn.create(prompt, await engine.generate(SampleRequest(prompt, decoding, seed)))

    async def crowded_and_paused():
        """Four replies that grow into a second block do not fit in five blocks."""
        decoding = dataclasses.replace(routing.DECODING, max_new_tokens=12)
        turns = await asyncio.gather(*(sample_long(seed, decoding) for seed in range(4)))
        assert (await engine.describe_cache()).meter.usage.preemptions > 0
        interrupted = asyncio.create_task(sample_long(9, dataclasses.replace(decoding, max_new_tokens=40)))
        await sample_long(10, routing.DECODING)
        async with engine._paused():
            assert not interrupted.done()
        turns.append(await interrupted)
        await engine.sleep()
        await engine.wake(only_weights=False)
        turns.append(await sample_long(9, routing.DECODING))
        unasked = await sample_long(9, dataclasses.replace(routing.DECODING, returns_experts=False))
        assert unasked.reply.experts_TLK is None
        return turns

    try:
        batch = routing.episodes(engine, REWARDS[:3], runner.run, prompt_tokens=40)
        turns = runner.run(crowded_and_paused())
    finally:
        engine.close()
    rows = [*routing.rows_of(batch), *(row for turn in turns for row in to_rows([turn]))]
    assert_is_the_models_own(rows, reference.load(folder))

    rank = ranks(1)
    rank.start(dataclasses.replace(reference.config(folder), max_length=128))
    assert rank.call("start_routing_replay", rows) is None
    routing.perturb_the_trainers_routers(rank, folder)
    _, passes = rank.run(routing.learn_and_observe, batch)
    assert routing.share_routed_as_the_engine_did(passes) == 1
