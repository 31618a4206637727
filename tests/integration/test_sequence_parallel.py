"""spec.trainer.sequenceParallel on real ranks, against the model's own pass over one row at a time."""

import dataclasses
import re

import pytest

from rljob.algorithms.distribution import Distribution
from rljob.episodes import Row, Trajectory
from rljob.jobs.language import report
from rljob_api.errors import Refusal, validate
from rljob_api.spec import LanguageSpec, LoraSpec
from tests.support import families, jobs, reference, runs, tiny
from tests.support.recipes import algorithm

MODELS = {
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "qwen2": {"tie_word_embeddings": True, "num_key_value_heads": 1},
    "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "granite": {"logits_scaling": 4.0},
}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def mixed_batch(folder):
    shared = reference.episodes_with_shared_prefixes(folder, [-0.04, 0.01, 0.02, -0.01] * 2)
    return reference.episodes(folder, [0.05, -0.02, 0.03], noise=0) + shared


@pytest.mark.parametrize(
    ("kind", "size", "group_size", "zero"),
    [
        ("qwen3", 2, 2, 3),
        ("qwen3_moe", 2, 2, 3),
        long("qwen2", 2, 2, 2),
        long("gemma3_text", 2, 2, 1),
        long("granite", 2, 2, 3),
        # The models have two key-value heads, so with four ranks in a group, each head is on two.
        *(long(kind, 4, group_size, 3) for kind in ("qwen3", "qwen3_moe") for group_size in (2, 4)),
    ],
)
def test_a_step_has_the_models_own_gradient(ranks, tmp_path, kind, size, group_size, zero):
    folder = tiny.make_random(tmp_path, kind, **MODELS[kind])
    batch = mixed_batch(folder)
    settings = {"zero": zero, "gradient_checkpointing": True, "micro_batch_tokens": 16}
    ranks(size).start(reference.config(folder, sequence_parallel=group_size, **settings))
    metrics = ranks(size).learn(batch)

    gradient, norm = reference.expected_gradient(folder, batch)
    reference.assert_close(ranks(size).gradient(), gradient)
    assert metrics["mismatch"] < 1e-6
    assert metrics["gradientNorm"] == pytest.approx(norm, rel=1e-4)


@pytest.mark.parametrize("lora", [None, long(LoraSpec(rank=4, targetModules=["q_proj", "v_proj"]))])
def test_a_critic_a_reference_and_several_updates_give_one_ranks_results(ranks, tmp_path, lora):
    folder = tiny.make_random(tmp_path, "qwen3")
    batch = mixed_batch(folder)
    recipe = algorithm("ppo", loss={"kl": 0.1, "entropy": 0.01}, epochs=2, learningRate=1e-3)
    ranks(1).start(reference.config(folder, recipe, lora))
    ranks(2).start(reference.config(folder, recipe, lora, zero=3, sequence_parallel=2))
    assert ranks(2).learn(batch) == pytest.approx(ranks(1).learn(batch), rel=1e-3, abs=1e-6)
    for role in ("policy", "critic"):
        reference.assert_close(ranks(2).state("exp_avg", role), ranks(1).state("exp_avg", role), 0.01)


@pytest.mark.long
def test_a_group_without_a_row_and_a_row_shorter_than_its_group(ranks, tmp_path):
    folder = tiny.make_random(tmp_path, "qwen3")
    shortest_episode = Trajectory("a", (Row.with_sampled_suffix([5, 9], 1),), (1,), (1.0,))
    for group_size, batch in ((2, reference.episodes(folder, [0.05], noise=0)), (4, [shortest_episode])):
        ranks(4).start(reference.config(folder, zero=3, sequence_parallel=group_size))
        ranks(4).learn(batch)
        reference.assert_close(ranks(4).gradient(), reference.expected_gradient(folder, batch)[0])


def test_a_model_whose_rows_turn_out_not_to_pack_is_refused_at_the_start(ranks, tmp_path):
    folder = tiny.make_random(tmp_path, "nemotron")
    with pytest.raises(Refusal, match="sequenceParallel: this model's rows cannot be split, as they cannot be packed"):
        ranks(2).start(reference.config(folder, sequence_parallel=2))


@pytest.fixture
def preflight(check, tmp_path):
    """A function that checks a job on a tiny model of a family."""

    def run(family, replicas, group_size):
        folder = families.FAMILIES[family].save(tmp_path / "model")
        check.write("data.jsonl", tiny.tasks_text(8))
        trainer = {"replicas": replicas, "sequenceParallel": group_size}
        sections = {"model": {"name": str(folder)}, "trainer": trainer, "inference": {"engine": "transformers"}}
        return check(jobs.environment(path="data.jsonl"), **sections)

    return run


def test_the_field_reaches_the_trainer_and_is_recorded(preflight):
    checked = preflight("Qwen3", 4, 2)
    assert checked.memory_inputs.backend_settings.sequence_parallel == 2
    assert validate(LanguageSpec, checked.record("test").spec).trainer.sequence_parallel == 2
    assert "Trainer ranks: 4 (ZeRO-2, rows over 2)." in report.headline(checked)


@pytest.mark.parametrize(
    ("family", "replicas", "group_size", "phrase"),
    [
        ("Qwen3", 4, 3, "sequenceParallel must divide the number of ranks"),
        ("Qwen3", 6, 3, "attention heads, and either divide or be a multiple of its"),
        ("Qwen3.5-MoE", 2, 2, "as it has recurrent or convolutional layers"),
        ("gpt-oss", 2, 2, "as it needs its own attention code"),
    ],
)
def test_what_cannot_be_split_is_refused_with_the_cause(preflight, family, replicas, group_size, phrase):
    with pytest.raises(Refusal, match=re.escape(phrase)):
        preflight(family, replicas, group_size)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_a_checkpoint_resumes_with_another_layout(ranks, tmp_path, kind):
    folder = tiny.make_random(tmp_path / "model", kind, **MODELS[kind])
    batch = mixed_batch(folder)
    ranks(1).start(reference.config(folder))
    for step in (1, 2):
        ranks(1).learn(batch, step)

    ranks(4).start(reference.config(folder, zero=3, sequence_parallel=4))
    ranks(4).learn(batch)
    checkpoint = ranks(4).save(tmp_path / "run")
    for layout in ({"zero": 2}, {"zero": 3, "sequence_parallel": 2}):
        ranks(2).start(reference.config(folder, **layout))
        ranks(2).restore(checkpoint)
        ranks(2).learn(batch, 2)
        for state in ("weights", "exp_avg", "exp_avg_sq"):
            reference.assert_close(ranks(2).state(state), ranks(1).state(state))


@pytest.mark.long
def test_a_job_on_ray_trains_and_is_extended_on_one_rank(tmp_path):
    source = families.FAMILIES["Qwen3"].save(tmp_path / "source")
    split = {"replicas": 2, "sequenceParallel": 2, "deepspeed": {"zero": 3}}
    result = runs.rljob("run", families.write_job(tmp_path, source, trainer=split), "--output", tmp_path / "run")
    assert result.returncode == 0, result.stdout + result.stderr
    status = runs.in_process(families.write_job(tmp_path, source, steps=3), tmp_path / "run")
    assert (status["phase"], status["resolved"]["zero"]) == ("Succeeded", 1)
    metrics = runs.lines(tmp_path / "run/metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2, 3]
    assert all(line["gradientNorm"] > 0 and line["mismatch"] < 0.01 for line in metrics)


def test_rounding_at_a_low_temperature_does_not_get_a_model_refused(ranks, tmp_path):
    sizes = {"num_hidden_layers": 8, "num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    folder = tiny.make_random(tmp_path, "qwen3_moe", **sizes, norm_topk_prob=True, initializer_range=0.1)
    config = reference.config(folder, bf16=True, sequence_parallel=2)
    assert ranks(2).start(dataclasses.replace(config, distribution=Distribution(0.02))) == []
