"""spec.trainer.expertParallel on real ranks, against one process that runs the model's own code."""

import pytest
import safetensors.torch
import torch

from rljob.inference.engine import EngineConfig
from rljob.inference.transformers_engine import TransformersEngine
from rljob.models.files import ModelFiles
from rljob.training.messages import STATE_KINDS
from rljob_api.errors import Refusal
from rljob_api.spec import LoraSpec
from tests.support import families, reference, routing, tiny
from tests.support import ranks as processes
from tests.support.recipes import algorithm

long = pytest.mark.long
REWARDS = [0.05, -0.02, 0.03, -0.04, 0.01]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 16}
MODEL_TYPES = {
    "qwen2_moe": SHARED,
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": ROUTED | LATENT | {"n_group": 2, "topk_group": 1, "num_key_value_heads": 4},
    "glm4_moe": ROUTED,
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_moe_text": SHARED | families.QWEN3_5 | {"head_dim": 32},
}
# By default, ZeRO-3 would keep the parameters of so small a model gathered.
NOTHING_GATHERED = {"zero_optimization": {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}}
SPLIT_ROWS = {"sequence_parallel": 2, "micro_batch_tokens": 16, "gradient_checkpointing": True}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return tiny.make_random(tmp_path_factory.mktemp("moe"), "qwen3_moe", **EXPERTS)


def spread(folder, size, *arguments, **backend_settings):
    settings = {"zero": 3, "expert_parallel": size, "config": NOTHING_GATHERED} | backend_settings
    return reference.config(folder, *arguments, **settings)


def policy_model():
    return processes.process_state["rank"].trainers["policy"].network.model


def local_stacks(group_rank):
    """Returns the number of experts in each of this rank's stacks, and how far each shard is from a 16-byte boundary."""
    stacks = [stack for name, stack in policy_model().named_parameters() if ".experts." in name]
    return {(stack.ds_shape[0], stack.ds_tensor.data_ptr() % 16) for stack in stacks}


@pytest.mark.parametrize(
    ("size", "group_size", "backend_settings"),
    [
        (2, 2, {"micro_batch_tokens": 4096, "config": {}}),
        (2, 2, {"micro_batch_tokens": 1, "gradient_checkpointing": True}),
        pytest.param(4, 2, {"micro_batch_tokens": 40, "gradient_checkpointing": True}, marks=long),
        pytest.param(4, 4, {"micro_batch_tokens": 1}, marks=long),
        pytest.param(4, 2, {"micro_batch_tokens": 1, "config": {}}, marks=long),
        pytest.param(4, 2, {"micro_batch_tokens": 40, "offload": True}, marks=long),
        (2, 2, SPLIT_ROWS),
        pytest.param(4, 2, SPLIT_ROWS, marks=long),
        pytest.param(4, 4, SPLIT_ROWS, marks=long),
        pytest.param(4, 2, SPLIT_ROWS | {"sequence_parallel": 4}, marks=long),
    ],
)
def test_the_gradient_and_the_update_are_one_ranks(ranks, moe, size, group_size, backend_settings):
    """With a row to a pass, the last pass gives some ranks only a placeholder."""
    batch = reference.episodes(moe, REWARDS) + reference.episodes_with_shared_prefixes(moe, [0.03, -0.04] * 2)
    model = reference.load(moe)
    expected, norm = reference.gradient(model, reference.loss(model, batch))
    assert 0 < norm < 1, "clipping would hide a wrong scale"
    torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0).step()

    recipe = algorithm(advantage={"baseline": "none"}, learningRate=0.01)
    assert ranks(size).start(spread(moe, group_size, recipe, **backend_settings)) == []
    metrics = ranks(size).learn(batch)

    assert ranks(size).run(local_stacks) == {(4 // group_size, 0)}
    torch.testing.assert_close(ranks(size).gradient(), expected, rtol=1e-3, atol=1e-6)
    assert metrics["gradientNorm"] == pytest.approx(norm, rel=1e-3)
    reference.assert_close(ranks(size).state(), dict(model.named_parameters()))


def test_clipping_counts_every_ranks_experts_in_bf16(ranks, moe):
    batch = reference.episodes(moe, [5, -2, 3, -4])
    ranks(2).start(spread(moe, None, bf16=True))
    norm = ranks(2).learn(batch)["gradientNorm"]
    expected = ranks(2).gradient()
    assert norm > 2

    assert ranks(2).start(spread(moe, 2, bf16=True)) == []
    assert ranks(2).learn(batch)["gradientNorm"] == pytest.approx(norm, rel=0.01)
    reference.assert_close(ranks(2).gradient(), expected, 0.03)


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=long)])
def test_a_rank_whose_experts_get_no_token_keeps_in_step(ranks, tmp_path, size):
    folder = tiny.make_random(tmp_path, "glm4_moe", **ROUTED)
    model = reference.load(folder)
    model.model.layers[1].mlp.gate.e_score_correction_bias[:2] = 10
    model.save_pretrained(folder)
    batch = reference.episodes(folder, REWARDS)
    expected, _ = reference.expected_gradient(folder, batch)
    by_expert = expected["model.layers.1.mlp.experts.down_proj"].flatten(1).any(dim=1)
    assert by_expert.tolist() == [True, True, False, False]

    assert ranks(size).start(spread(folder, 2, micro_batch_tokens=40, gradient_checkpointing=True)) == []
    ranks(size).learn(batch)
    torch.testing.assert_close(ranks(size).gradient(), expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("model_type", [pytest.param(name, marks=[long] * (name != "gpt_oss")) for name in MODEL_TYPES])
def test_other_families_get_their_own_gradient(ranks, tmp_path, model_type):
    folder = tiny.make_random(tmp_path, model_type, **MODEL_TYPES[model_type])
    batch = reference.episodes(folder, REWARDS)
    expected, norm = reference.expected_gradient(folder, batch)

    ranks(2).start(spread(folder, 2, micro_batch_tokens=40, gradient_checkpointing=True))
    assert ranks(2).learn(batch)["gradientNorm"] == pytest.approx(norm, rel=1e-3)
    assert ranks(2).run(local_stacks) == {(2, 0)}
    reference.assert_close(ranks(2).gradient(), expected)


LORA = LoraSpec.model_validate({"rank": 4, "targetModules": ["q_proj", "v_proj", "up_proj"]})


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=long)])
@pytest.mark.parametrize("lora", [None, pytest.param(LORA, marks=long)])
def test_a_critic_a_reference_model_and_lora_learn_as_without_it(ranks, tmp_path, lora, size):
    folder = tiny.make_random(tmp_path, "qwen2_moe", **SHARED)
    recipe = algorithm("ppo", loss={"kl": 0.1}, learningRate=1e-3, critic={"warmupSteps": 0})
    moments = {}
    for group_size in (None, 2):
        ranks(size).start(spread(folder, group_size, recipe, lora, gradient_checkpointing=True))
        for step in (1, 2):
            ranks(size).learn(reference.episodes(folder, [0.5, -0.5, 0.2], step), step)
        moments[group_size] = {role: ranks(size).state("exp_avg", role) for role in ("policy", "critic")}
    for role, expected in moments[None].items():
        reference.assert_close(moments[2][role], expected)


def weights_for_engines(group_rank):
    weights = processes.process_state["rank"]._weights
    # Below ZeRO-3 these are the live weights, whose memory the test's process would go on sharing.
    return {name: weight.clone() for name, weight in weights.gather(weights.model_names(with_tied=False))}


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=long)])
def test_engines_and_exports_get_whole_experts_by_their_usual_names(ranks, moe, size):
    ranks(size).start(spread(moe, 2))
    row = reference.episodes(moe, [1])[0].rows[0]
    ranks(size).call("start_trial_update")
    changed = ranks(size).run(weights_for_engines)
    measured = ranks(size).call("finish_trial_update", [row])

    model = reference.load(moe)
    torch.testing.assert_close(ranks(size).run(weights_for_engines), model.state_dict(), rtol=0, atol=0)
    [part] = ranks(size).call("export_parts")
    exported = safetensors.torch.load(ranks(size).call("dump", part))
    torch.testing.assert_close(exported, families.tensors(moe), rtol=0, atol=0)

    name = "model.layers.0.mlp.experts.down_proj"
    assert (changed[name] != model.state_dict()[name]).flatten(1).any(dim=1).all()
    model.load_state_dict(changed)
    targets = row.tokens_T[row.sampled_T].tolist()
    expected = reference.distributions(model, row, temperature=1)[range(len(targets)), targets]
    assert measured.updated == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("first", "second", "common"),
    [
        ((2, 2, {}), (1, None, {"zero": 1}), {}),
        pytest.param((1, None, {"zero": 2}), (2, 2, {"config": {}}), {}, marks=long),
        pytest.param((4, 2, SPLIT_ROWS), (4, 4, {}), {}, marks=long),
        pytest.param((4, 4, SPLIT_ROWS), (2, None, {}), {}, marks=long),
        pytest.param((2, None, {}), (4, 2, SPLIT_ROWS), {"recipe": algorithm("ppo")}, marks=long),
        pytest.param((4, 2, {}), (4, 2, {}), {"bf16": True}, marks=long),
        pytest.param((2, 2, {}), (4, 2, {}), {"offload": True}, marks=long),
    ],
)
def test_a_run_resumes_with_another_layout(ranks, moe, tmp_path, first, second, common):
    """A layout is the number of ranks, the number that share the experts, and further settings."""

    def start(size, group_size, backend_settings):
        ranks(size).start(spread(moe, group_size, **backend_settings, **common))
        return ranks(size)

    batches = [reference.episodes(moe, [0.5, -0.5, 0.2, -0.1], seed) for seed in range(2)]
    old = start(*first)
    roles = old.call("learn", [batches[0]], 1).optimizer_steps
    checkpoint = old.save(tmp_path)
    weights = old.run(weights_for_engines)
    old.learn(batches[1], 2)
    expected = {(role, kind): old.state(kind, role) for role in roles for kind in STATE_KINDS}

    new = start(*second)
    new.restore(checkpoint)
    torch.testing.assert_close(new.run(weights_for_engines), weights, rtol=0, atol=0)
    new.learn(batches[1], 2)
    for (role, kind), tensors in expected.items():
        torch.testing.assert_close(new.state(kind, role), tensors, rtol=1e-3, atol=2e-6)


@pytest.mark.parametrize(
    ("size", "backend_settings"),
    [(2, {"micro_batch_tokens": 32, "gradient_checkpointing": True}), pytest.param(4, SPLIT_ROWS, marks=long)],
)
def test_replayed_routing_decides_which_rank_gets_a_token(ranks, tmp_path, size, backend_settings):
    folder = routing.make_model(tmp_path)
    batch = routing.episodes(TransformersEngine(EngineConfig(ModelFiles(str(folder)), 64)), REWARDS)
    ranks(size).start(spread(folder, 2, **backend_settings))
    assert ranks(size).call("start_routing_replay", routing.rows_of(batch)) is None
    model = routing.perturb_the_trainers_routers(ranks(size), folder)

    assert ranks(size).learn(batch)["routingMismatch"] > 0.2
    reference.assert_close(ranks(size).gradient(), routing.expected_gradient(model, batch))


@long
@pytest.mark.parametrize("size", [2, 4])
def test_a_colocated_trainer_sends_its_weights_while_offloaded_and_goes_on_as_before(ranks, moe, size):
    results = []
    for offloads in (False, True):
        ranks(size).start(spread(moe, 2, bf16=True))
        ranks(size).learn(reference.episodes(moe, REWARDS))
        if offloads:
            ranks(size).call("offload", True)
        weights = ranks(size).run(weights_for_engines)
        if offloads:
            ranks(size).call("offload", False)
            ranks(size).call("onload")
        ranks(size).learn(reference.episodes(moe, REWARDS, seed=1), 2)
        results.append((weights, ranks(size).state("exp_avg")))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def mix_up_experts(group_rank, swapped):
    """Has the second rank give each token to the wrong one of its two experts."""
    from rljob.training.backends.deepspeed import expert_parallel

    original = processes.process_state.setdefault("run_received", expert_parallel._run_received)

    def reversed_experts(run_local, hidden, chosen):
        return original(run_local, hidden, 1 - chosen)

    expert_parallel._run_received = reversed_experts if swapped and group_rank.rank == 1 else original


def test_a_difference_on_one_rank_refuses_the_model_on_all(ranks, moe):
    ranks(2).run(mix_up_experts, True)
    try:
        errors = [future.exception(60) for future in ranks(2).submit(processes._start_rank, spread(moe, 2))]
    finally:
        ranks(2).run(mix_up_experts, False)
    for error in errors:
        assert isinstance(error, Refusal)
        assert "the experts of model.layers.0.mlp.experts give other results" in str(error)
