"""spec.trainer.expertParallel in the preflight, in the memory estimate, and in whole jobs."""

import re
from pathlib import Path

import pytest
import torch

from rljob.jobs.language import fit_checks, plan, report
from rljob.models import network
from rljob.models.shape import shape_of
from rljob_api.errors import Refusal, validate
from rljob_api.spec import LanguageSpec
from tests.support import families, jobs, model_configs, needs, runs, tiny

GIB = 2**30
TWO_RANKS = {"replicas": 2, "expertParallel": 2}


@pytest.fixture
def preflight(check, tmp_path):
    """A function that checks a job on a tiny model of a family."""

    def run(family, trainer, lora=None, **model_changes):
        folder = families.FAMILIES[family].save(tmp_path / "model", **model_changes)
        check.write("data.jsonl", tiny.tasks_text(8))
        model = {"name": str(folder), "lora": lora}
        environment = jobs.environment(path="data.jsonl")
        return check(environment, model=model, trainer=trainer, inference={"engine": "transformers"})

    return run


def test_the_field_selects_zero_3_and_is_recorded(preflight):
    checked = preflight("Qwen3.5-MoE", TWO_RANKS, lora={})
    settings = checked.memory_inputs.backend_settings
    assert (settings.zero, settings.expert_parallel) == (3, 2)
    assert validate(LanguageSpec, checked.record("test").spec).trainer.expert_parallel == 2
    assert "Trainer ranks: 2 (ZeRO-3, experts over 2)." in report.headline(checked)


def test_one_rank_for_the_experts_changes_nothing(preflight):
    settings = preflight("Qwen3", {"replicas": 2, "expertParallel": 1}).memory_inputs.backend_settings
    assert (settings.zero, settings.expert_parallel) == (2, None)


@pytest.mark.parametrize(
    ("family", "trainer", "phrase"),
    [
        ("Qwen3", TWO_RANKS, "is 2, but the model has no experts. Remove the field"),
        ("Llama 4", TWO_RANKS, "do not have transformers' common interface"),
        ("Qwen3-MoE", {"replicas": 8, "expertParallel": 8}, "model's 4 experts. With 8 ranks it can be 2 or 4."),
        ("Qwen3-MoE", {"replicas": 3, "expertParallel": 3}, "model's 4 experts. Remove the field"),
        (
            "Qwen3-MoE",
            TWO_RANKS | {"deepspeed": {"config": {"zero_optimization": {"zero_hpz_partition_size": 2}}}},
            "remove zero_optimization.zero_hpz_partition_size",
        ),
        (
            "Qwen3-MoE",
            {"deepspeed": {"config": {"expert_parallel": {"enabled": True}}}},
            "Use spec.trainer.expertParallel.",
        ),
    ],
)
def test_what_cannot_be_spread_is_refused_with_the_cause(preflight, family, trainer, phrase):
    with pytest.raises(Refusal, match=re.escape(phrase)):
        preflight(family, trainer)


def test_an_adapter_on_the_experts_is_refused(check):
    run = Path(__file__).parents[1] / "formats/lora-1/experts"
    check.write("data.jsonl", tiny.tasks_text(8))
    model = {"name": str(run / "model"), "maxLength": 64, "lora": {"adapter": str(run / "run/export")}}
    with pytest.raises(Refusal, match=r"the LoRA adapter includes the experts.*merge the adapter"):
        check(jobs.environment(path="data.jsonl"), model=model, trainer=TWO_RANKS)


def memory_inputs(folder, config, **trainer):
    config.save_pretrained(folder)
    spec = jobs.spec(trainer=trainer, inference={"gpus": 8})
    return plan.make_memory_inputs(spec, shape_of(network.build_on_meta(folder, False)), 8192)


def test_the_estimate_counts_the_experts_that_a_rank_gathers(tmp_path):
    def inputs(size):
        config = model_configs.config("Qwen3-30B-A3B", num_hidden_layers=2)
        return memory_inputs(tmp_path, config, replicas=2, gpus=8, expertParallel=size, deepspeed={"zero": 3})

    needed = {size: inputs(size).rank_memory(2).device for size in (1, 8, 16)}
    layer_bytes = 2 * 128 * 3 * 2048 * 768
    assert needed[1] - needed[8] == pytest.approx(2 * layer_bytes * 7 / 8)
    # With all ranks in one group, nothing is gathered, and only the gradient is left.
    assert needed[1] - needed[16] == pytest.approx(2 * layer_bytes - layer_bytes / 16)


def test_the_advice_suggests_it_where_a_layers_experts_do_not_fit(tmp_path):
    # These are the sizes of DeepSeek-V3's experts.
    sizes = {"hidden_size": 7168, "num_experts": 256, "moe_intermediate_size": 2048, "num_hidden_layers": 16}
    config = model_configs.config("Qwen3-30B-A3B", **sizes)
    with pytest.raises(Refusal, match=r"It would fit with spec.trainer.expertParallel: 8\.$"):
        fit_checks.require_fit_on_gpu(memory_inputs(tmp_path, config, replicas=8, gpus=8), "trainer", 80 * GIB)
    spread = memory_inputs(tmp_path, config, replicas=8, gpus=8, expertParallel=8)
    fit_checks.require_fit_on_gpu(spread, "trainer", 80 * GIB)


@pytest.mark.long
@pytest.mark.usefixtures("in_fp32")
def test_a_job_trains_with_vllm_and_is_extended_on_one_rank(tmp_path):
    needs.vllm()
    source = families.FAMILIES["Qwen3-MoE"].save(tmp_path / "source")
    run = tmp_path / "run"
    manifest = families.write_job(tmp_path, source, trainer=TWO_RANKS, inference={"engine": "vllm"})
    result = runs.rljob("run", manifest, "--output", run)
    assert result.returncode == 0, result.stdout + result.stderr
    exported = families.tensors(run / "export")
    original = families.tensors(source)
    assert {name: value.shape for name, value in exported.items()} == {
        name: value.shape for name, value in original.items()
    }
    experts = [name for name in original if ".experts." in name]
    assert experts and not any(torch.equal(exported[name].float(), original[name].float()) for name in experts)

    status = runs.in_process(families.write_job(tmp_path, source, steps=3), run)
    assert (status["phase"], status["resolved"]["zero"]) == ("Succeeded", 1)
    metrics = runs.lines(run / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2, 3]
    # The second step samples from the weights that the ranks gathered after the first.
    assert all(line["gradientNorm"] > 0 and line["mismatch"] < 0.01 for line in metrics)
