"""Going on from a LoRA adapter, and adapting exactly the layers that are reported."""

import json
import shutil

import peft
import pytest
import safetensors.torch
import torch

from rljob.algorithms.distribution import Distribution
from rljob.episodes import Row
from rljob.jobs.base import ExportOptions
from rljob.jobs.language import model_plan
from rljob.models import adapter_files, lora, network
from rljob.training.networks import Policy
from rljob_api.errors import Refusal
from rljob_api.spec import ModelSpec
from rljob_cli.jobs.export import export
from rljob_cli.jobs.in_folder import FolderJob
from tests.support import families, jobs, runs
from tests.support.families import FAMILIES, load, log_probabilities


def fine_tune(base, folder, **settings):
    """Saves a random adapter for the model's published class, as supervised training would. Returns the tuned model."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"]} | settings)
    tuned = peft.get_peft_model(load(base), config)
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name and "vis" not in name:
            parameter.data.normal_(std=0.05)
    tuned.save_pretrained(folder)
    return tuned.eval()


def plan_with(check, base, mode="train", **settings):
    rows = check.rows("a.jsonl", [{"prompt": f"Question {number}", "answer": "7"} for number in range(9)])
    return check(jobs.environment(path=rows), model={"name": str(base), "maxLength": 512, **settings}, mode=mode)


def starting_policy(plan):
    """Returns the model as a trainer rank builds it."""
    model = network.load(plan.model, bf16=False)
    lora.attach(model, plan.model_plan.adapter)
    adapter_files.load_initial(model, plan.model_plan.adapter)
    return model


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama 3", {"use_rslora": True, "layers_to_transform": [1]}),
        ("Qwen3.5", {"target_modules": "all-linear"}),
        ("Gemma 3", {"lora_alpha": 2.5}),
        ("Qwen2-MoE", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
    ],
)
def test_a_run_starts_from_the_base_model_with_its_adapter(check, tmp_path, family, settings):
    base = FAMILIES[family].save(tmp_path / "base")
    expected = log_probabilities(fine_tune(base, tmp_path / "sft", **settings))
    assert (expected - log_probabilities(load(base))).abs().mean() > 0.02
    plan = plan_with(check, base, lora={"adapter": "sft"})
    torch.testing.assert_close(log_probabilities(starting_policy(plan)), expected, atol=1e-3, rtol=0)
    assert (plan.lora.rank, plan.resolved.lora.experts) == (4, family == "Qwen2-MoE")


def test_an_adapter_is_never_silently_left_out(check, tmp_path):
    base = FAMILIES["Llama 3"].save(tmp_path / "base")
    expected = log_probabilities(fine_tune(base, tmp_path / "sft"))
    with pytest.raises(Refusal, match=r"is a LoRA adapter. Name its base model there"):
        plan_with(check, tmp_path / "sft", lora={})
    with pytest.raises(Refusal, match="which mode rollout lacks"):
        plan_with(check, base, "rollout", lora={"adapter": "sft"})
    beside = shutil.copytree(base, tmp_path / "sft", dirs_exist_ok=True)
    for settings in ({}, {"lora": {}}):
        with pytest.raises(Refusal, match="holds a LoRA adapter beside the weights"):
            plan_with(check, beside, **settings)
    plan = plan_with(check, beside, lora={"adapter": "sft"})
    torch.testing.assert_close(log_probabilities(starting_policy(plan)), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("tuning", "written", "cause"),
    [
        ({"use_dora": True}, {}, "more than LoRA's matrices.*magnitude"),
        ({"modules_to_save": ["lm_head"]}, {}, "more than LoRA's matrices.*lm_head"),
        ({"init_lora_weights": "pissa"}, {}, "pissa, which also changes the base weights"),
        ({"rank_pattern": {"q_proj": 2}}, {}, "differ by layer"),
        ({}, {"rank": 8}, "has rank 4, and spec.model.lora.rank is 8"),
        ({}, {"targetModules": ["q_proj"]}, "adapts v_proj, which .* leaves out"),
        ({}, {"adapter": "./nothing"}, "there is no folder"),
    ],
)
def test_an_adapter_that_cannot_be_continued_is_refused_with_the_cause(check, tmp_path, tuning, written, cause):
    base = FAMILIES["Llama 3"].save(tmp_path / "base")
    fine_tune(base, tmp_path / "sft", **tuning)
    with pytest.raises(Refusal, match=cause):
        plan_with(check, base, lora={"adapter": "sft"} | written)


@pytest.mark.parametrize(
    ("other", "cause"), [({"hidden_size": 128}, "trained on another model"), ({"num_hidden_layers": 3}, "layers.2")]
)
def test_an_adapter_of_another_model_is_refused(check, tmp_path, other, cause):
    fine_tune(FAMILIES["Llama 3"].save(tmp_path / "other", **other), tmp_path / "sft")
    with pytest.raises(Refusal, match=cause):
        plan_with(check, FAMILIES["Llama 3"].save(tmp_path / "base"), lora={"adapter": "sft"})


@pytest.mark.parametrize("family", FAMILIES)
def test_exactly_the_reported_layers_are_adapted_and_each_gets_a_gradient(tmp_path, family):
    settings = ModelSpec.model_validate({"name": str(FAMILIES[family].save(tmp_path)), "lora": {"rank": 2}})
    planned = model_plan.read(settings, tmp_path, print, None, None)
    model = network.load(planned.files, bf16=False)
    lora.attach(model, planned.adapter)
    Policy(model, torch.device("cpu"), Distribution(), False)([Row.with_sampled_suffix(range(9), 8)])[
        :, 0
    ].sum().backward()

    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert sum(parameter.numel() for parameter in trained.values()) == planned.shape.adapter_parameters
    assert {name.split(".")[-4] for name in trained} == set(planned.resolved_lora.target_modules)
    assert sum(bool(parameter.grad.any()) for parameter in trained.values()) == planned.resolved_lora.layers


# The source is in bf16, so a merged export in fp32 must convert every parameter, an adapted layer's bias too.
@pytest.mark.usefixtures("in_fp32")
@pytest.mark.parametrize("family", [pytest.param("Qwen3.5", marks=pytest.mark.long), "Qwen2-MoE"])
def test_a_run_goes_on_from_an_adapter_and_another_from_its_export(check, tmp_path, family):
    base = FAMILIES[family].save(tmp_path / "base")
    fine_tune(base, tmp_path / "sft", target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"])
    algorithm = {"groupSize": 4, "groupsPerStep": 2, "learningRate": 5e-3, "loss": {"kl": 0.01}}
    job = families.write_job(tmp_path, base, {"lora": {"adapter": "sft", "merge": True}}, algorithm=algorithm)
    runs.in_process(job, run := tmp_path / "run")
    first, second = runs.lines(run / "metrics.jsonl")
    # The reference model has the adapter that the run started from, and the engine has the trained one.
    assert first["kl"] < 1e-6 < second["kl"] and second["mismatch"] < 0.02

    export(FolderJob(str(run)), "latest", ExportOptions(), tmp_path / "adapter")
    export(FolderJob(str(run)), "latest", ExportOptions(merge=True), tmp_path / "merged")
    merged = [
        safetensors.torch.load_file(folder / "model.safetensors") for folder in (run / "export", tmp_path / "merged")
    ]
    torch.testing.assert_close(*merged)
    trained = log_probabilities(load(run / "export"))
    continued = log_probabilities(starting_policy(plan_with(check, base, lora={"adapter": "adapter"})))
    assert (continued - trained).abs().mean() < (log_probabilities(load(base)) - trained).abs().mean() / 5

    config = json.loads((tmp_path / "sft/adapter_config.json").read_text())
    (tmp_path / "sft/adapter_config.json").write_text(json.dumps(config | {"use_rslora": True}))
    with pytest.raises(Refusal, match=r"adapter_config\.json"):
        runs.in_process(job, run, "spec.steps=3")
