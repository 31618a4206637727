"""The export's completeness, `rljob export`, and models that are published quantised."""

import collections
import json
import re
import shutil
import subprocess

import pytest
import safetensors.torch
import torch
from transformers import AutoImageProcessor, AutoModelForCausalLM

from rljob.jobs.base import ExportOptions
from rljob.jobs.language.kind import LanguageKind
from rljob.models.file_layout import FileLayout
from rljob.models.files import ModelFiles
from rljob.training import export_parts
from rljob_api.errors import Failure, Refusal
from rljob_api.outcome import Outcome
from rljob_cli.jobs.export import export
from rljob_cli.jobs.in_folder import FolderJob
from tests.support import families, jobs, needs, runs, tiny
from tests.support.families import FAMILIES, load, log_probabilities, tensors


def exported(run, output, checkpoint="latest", **options):
    export(FolderJob(str(run)), checkpoint, ExportOptions(**options), output)
    return output


def all_tensors(folder):
    return {
        name: tensor for path in folder.glob("*.safetensors") for name, tensor in tensors(folder, path.name).items()
    }


def test_an_export_in_shards_has_every_tensor_and_side_file_of_its_source(tmp_path, monkeypatch):
    """As published, Qwen3.5 also has layers for speculative decoding, and a tied head may be in the files twice."""
    monkeypatch.setattr(export_parts, "EXPORT_PART_ELEMENTS", 50_000)
    source = FAMILIES["Qwen3.5"].save(tmp_path / "source", tie_word_embeddings=True)
    embeddings = "model.language_model.embed_tokens.weight"
    original = tensors(source) | {"mtp.fc.weight": torch.ones(3, 5)}
    original["lm_head.weight"] = original[embeddings].clone()
    safetensors.torch.save_file(original, source / "model.safetensors")
    (source / "LICENSE").write_text("Terms.")
    (source / "hub_token.json").write_text(json.dumps({"token": "hf_" + "a1B2c3D4" * 5}))
    runs.in_process(families.write_job(tmp_path, source), run := tmp_path / "run")

    for folder in (run / "export", exported(run, tmp_path / "again")):
        found = all_tensors(folder)
        assert (
            found.keys()
            == original.keys()
            == json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].keys()
        )
        changed = {name for name in found if not torch.equal(found[name].float(), original[name].float())}
        assert embeddings in changed and not any("visual" in name or "mtp" in name for name in changed)
        assert torch.equal(found["lm_head.weight"], found[embeddings])
        assert (folder / "LICENSE").exists() and not (folder / "hub_token.json").exists()
        assert AutoImageProcessor.from_pretrained(folder).patch_size == 16


def test_a_run_whose_export_would_lack_a_tensor_fails_and_leaves_nothing_loadable(tmp_path, monkeypatch):
    monkeypatch.setattr(
        export_parts,
        "of_whole_model",
        lambda layout, whole=export_parts.of_whole_model: [
            type(part)(part.index, part.names) for part in whole(layout)
        ],
    )
    job = families.write_job(tmp_path, FAMILIES["Gemma 3"].save(tmp_path / "source"), steps=1)
    with pytest.raises(Failure, match=r"would differ from its source in \d+ tensors. For example, multi_modal"):
        runs.in_process(job, tmp_path / "run")
    assert runs.status(tmp_path / "run")["reason"] == "ExportIncomplete" and not (tmp_path / "run/export").exists()


@pytest.mark.parametrize("change", ["fused", "unprefixed"])
def test_files_in_another_layout_than_transformers_would_write_keep_theirs(tmp_path, change):
    source = FAMILIES["Qwen3-MoE" if change == "fused" else "Qwen2.5"].save(tmp_path)
    model = load(source)
    state = model.state_dict() if change == "fused" else model.model.state_dict()
    safetensors.torch.save_file(state, source / "model.safetensors")
    files = ModelFiles(str(source))
    layout = FileLayout(files, files.shapes())
    names = [name for group in layout.groups for name in group.model_names]
    torch.testing.assert_close(dict(layout.to_files((name, model.state_dict()[name]) for name in names)), state)


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory, tiny_model):
    """Returns the manifest and the folder of a finished run with LoRA."""
    folder = tmp_path_factory.mktemp("lora-run")
    shutil.copytree(tiny_model, folder / "model")
    (folder / "tasks.jsonl").write_text(tiny.tasks_text())
    spec = tiny.spec("model", "tasks.jsonl", steps=3, inference={"engine": "transformers"}, checkpoint={"every": 1})
    spec["model"]["lora"] = {"rank": 4}
    spec["algorithm"] |= {"learningRate": 0.01}
    runs.in_process(job := jobs.write(folder, spec), folder / "run")
    return job, folder / "run"


def test_any_kept_checkpoint_is_exported_merged_or_not(lora_run, tmp_path):
    _, run = lora_run
    done = runs.rljob("export", run, "--checkpoint", 2, "--output", tmp_path / "a/adapter")
    assert (done.returncode, done.stdout.strip()) == (0, f"The model of step 2 is in {tmp_path}/a/adapter"), done.stderr
    [checkpoint] = run.glob("checkpoints/step-00000002-*")
    stored = tensors(checkpoint, "weights-00001.safetensors")
    adapter = tensors(tmp_path / "a/adapter", "adapter_model.safetensors")
    for name, tensor in stored.items():
        found = adapter[f"base_model.model.{name.replace('.default', '')}"]
        assert torch.equal(found, tensor.to(found.dtype))

    merged, base = tensors(exported(run, tmp_path / "merged", "2", merge=True)), tensors(run.parent / "model")
    layer = "model.layers.0.mlp.up_proj"
    change = 32 / 4 * stored[f"{layer}.lora_B.default.weight"] @ stored[f"{layer}.lora_A.default.weight"]
    assert (merged[f"{layer}.weight"] - base[f"{layer}.weight"] - change).norm() < 0.02 * change.norm()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "merged"]


@pytest.mark.long
def test_a_running_job_and_then_a_suspended_one_are_exported(lora_run, tmp_path):
    run = tmp_path / "run"
    command = [*runs.RLJOB, "run", lora_run[0], "--in-process", "--output", run, "--set", "spec.steps=10000"]
    with subprocess.Popen([*command, "--set", "spec.checkpoint.keep=1000"], stdout=subprocess.DEVNULL) as running:
        try:
            runs.until(lambda: runs.steps_done(run) > 1, "two steps")
            first = exported(run, tmp_path / "running", merge=True)
            assert running.poll() is None and runs.rljob("suspend", run).returncode == 0
        finally:
            running.kill()
    second = exported(run, tmp_path / "suspended", merge=True)
    assert tensors(first).keys() == tensors(second).keys() == tensors(lora_run[0].parent / "model").keys()


def test_bad_requests_are_refused_and_leave_nothing(lora_run, tmp_path):
    run = shutil.copytree(lora_run[1], tmp_path / "run")
    other = FAMILIES["Llama 3"].save(tmp_path / "other")
    with pytest.raises(Refusal, match=r"--checkpoint 9: the run has .*latest"):
        exported(run, tmp_path / "out", "9")
    with pytest.raises(Refusal, match="is not empty"):
        exported(run, other)
    with pytest.raises(Refusal, match="is not the model that the run started from"):
        exported(run, tmp_path / "out", model=str(other))
    with pytest.raises(Refusal, match=r"not on this machine. Name a copy with --model"):
        exported(run, tmp_path / "out", model=str(tmp_path / "gone"))
    weights = max(run.glob("checkpoints/*")) / "weights-00001.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    with pytest.raises(Failure, match="does not match its checksum"):
        exported(run, tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "run"]


def test_merge_on_a_finished_run_writes_its_export_again(lora_run, tmp_path):
    job, run = lora_run[0], shutil.copytree(lora_run[1], tmp_path / "run")
    runs.in_process(job, run, "spec.model.lora.merge=true")
    assert not (run / "export/adapter_config.json").exists() and runs.steps_done(run) == 3
    torch.testing.assert_close(tensors(run / "export"), tensors(exported(lora_run[1], tmp_path / "out", merge=True)))


@pytest.mark.parametrize(("best", "last", "is_said"), [(0.9, 0.5, True), (0.5, 0.5, False)])
def test_the_last_line_says_if_an_earlier_checkpoint_is_better(best, last, is_said):
    def result(step, reward):
        return {"step": step, "reward": reward, "scored": 8, "faulted": 0}

    progress = {
        "step": 9,
        "export": "runs/a/export",
        "evaluation": {"first": result(0, 0.1), "best": result(4, best), "last": result(9, last)},
        "checkpoint": {"latest": {"step": 9, "uri": "b"}, "best": {"step": 4, "uri": "a"}},
    }
    outcome = Outcome.model_validate({"result": "Done", "reason": "Completed", "message": "", "progress": progress})
    text = LanguageKind().summarise(jobs.spec(), outcome, "runs/a")[-1].text
    assert ("step 4 scored 0.900" in text and "rljob export runs/a --checkpoint best" in text) == is_said


@pytest.mark.parametrize("stored", ["1", "sweep-1"])
def test_a_released_run_is_exported(tmp_path, monkeypatch, stored):
    shutil.copytree(needs.ROOT / "tests/formats" / stored, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    if stored == "1":
        run = tmp_path / "run"
        [checkpoint] = run.glob("checkpoints/*")
        torch.testing.assert_close(
            tensors(exported(run, tmp_path / "out")), tensors(checkpoint, "weights-00001.safetensors")
        )
    else:
        run = tmp_path / "sweep" / runs.status(tmp_path / "sweep")["best"]["job"]
        output = exported(run, tmp_path / "out")
        torch.testing.assert_close(
            tensors(output), tensors(max(run.glob("checkpoints/*")), "weights-00001.safetensors")
        )
        assert torch.export.load(output / "policy.pt2").module()(torch.zeros(3, 4)).shape == (3,)


def test_a_checkpoint_of_two_ranks_is_exported_as_the_manual_says_to_read_it(tmp_path, monkeypatch):
    shutil.copytree(needs.ROOT / "tests/formats/2", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    ranges = collections.defaultdict(dict)
    for file in tmp_path.glob("run/checkpoints/*/weights-*"):
        for key, values in tensors(file.parent, file.name).items():
            name, start = re.fullmatch(r"(.+)\[(\d+):\d+\]", key).groups()
            ranges[name][int(start)] = values
    found = tensors(exported(tmp_path / "run", tmp_path / "out"))
    assert found.keys() == ranges.keys() == tensors(tmp_path / "model").keys()
    for name, tensor in found.items():
        expected = torch.cat([values for _, values in sorted(ranges[name].items())])
        assert torch.equal(tensor.flatten(), expected.to(tensor.dtype))


FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def quantise_as_mxfp4(weights):
    """Replaces gpt-oss's experts by random MXFP4 blocks. Returns the stored tensors, and what they stand for."""
    stored = dict(weights)
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        stored[f"{name}_blocks"] = codes[..., 0::2] | codes[..., 1::2] << 4
        stored[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 - 4, dtype=torch.uint8)
        weights[name] = (FP4_VALUES[codes.long()] / 16).flatten(2).mT.bfloat16()
    return stored, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


def quantise_as_fp8(weights):
    weights["mtp.layers.0.up_proj.weight"] = torch.randn(64, 32).bfloat16()  # transformers does not load this one.
    stored = dict(weights)
    for name in [name for name in weights if name.endswith("_proj.weight") and "visual" not in name]:
        stored[name] = (weights[name] * 4).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = torch.full([size // 32 for size in weights[name].shape], 0.25)
        weights[name] = stored[name].bfloat16() / 4
    return stored, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}


@pytest.mark.parametrize(
    ("family", "quantise", "engine"),
    [
        ("gpt-oss", quantise_as_mxfp4, "transformers"),
        pytest.param("Qwen3-MoE", quantise_as_fp8, "transformers", marks=pytest.mark.long),
        pytest.param("Qwen3.5", quantise_as_fp8, "vllm", marks=pytest.mark.long),
    ],
)
def test_a_quantised_model_is_trained_and_exported_dequantised(tmp_path, monkeypatch, family, quantise, engine):
    if engine == "vllm":
        needs.vllm()
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
    source = FAMILIES[family].save(tmp_path / "source")
    expected = safetensors.torch.load((source / "model.safetensors").read_bytes())
    stored, settings = quantise(expected)
    safetensors.torch.save_file(stored, source / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))

    torch.testing.assert_close(all_tensors(ModelFiles(str(source)).with_weights()), expected)
    runs.in_process(families.write_job(tmp_path, source, inference={"engine": engine}), run := tmp_path / "run")
    assert tensors(run / "export").keys() == expected.keys()
    assert "quantization_config" not in (run / "export/config.json").read_text()
    assert log_probabilities(AutoModelForCausalLM.from_pretrained(run / "export")).isfinite().all()
