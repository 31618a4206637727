"""Takes tiny models that see through the preflight, two steps with images, and the export."""

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from rljob.jobs.base import ExportOptions
from rljob_api.errors import Refusal
from rljob_cli.jobs.export import export
from rljob_cli.jobs.in_folder import FolderJob
from tests.support import families, jobs, needs, runs, vision

# An environment of two turns or more, of which those in `shown` have a picture. Steps see the same pictures again,
# so features that an engine has kept from a tower's earlier weights would show as a mismatch.
ENVIRONMENT = """
import numpy as np

class Pictures:
    def __init__(self, shown=(0, 1)):
        self.shown = shown

    def reset(self, *, seed, options):
        self.random, self.turn = np.random.default_rng(seed % 2), 0
        return self.observe(), {}

    def step(self, action):
        self.turn += 1
        return self.observe(), sum(action.encode()) % 7 / 7, self.turn > max(1, *self.shown), False, {}

    def observe(self):
        if self.turn not in self.shown:
            return "Go on."
        return ["What is this?", self.random.integers(256, size=(64, 96 + 32 * self.turn, 3), dtype=np.uint8)]
"""
QUESTION = [vision.ask(vision.picture(0), "What is this?")]
MAX_MISMATCH = {"float32": 1e-5, "bfloat16": 0.01}
LORA = {"lora": {"rank": 8}}
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOUR_QUESTION = "What colour is this image? Answer with one word."
TRAINED = {"trainTower": True}


def write_job(folder, model, model_settings=None, shown=(0, 1), **changes):
    (folder / "code").mkdir(exist_ok=True)
    (folder / "code/pictures.py").write_text(ENVIRONMENT)
    environment = {"name": "pictures", "text": {"class": "pictures:Pictures", "config": {"shown": list(shown)}}}
    return families.write_job(folder, model, model_settings, environments=[environment], **changes)


@torch.no_grad()
def answer_log_probabilities(model, folder):
    return vision.plain_log_probabilities(model, vision.plain_inputs(folder, QUESTION), range(60, 80))


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.usefixtures("in_fp32")
@pytest.mark.parametrize(
    ("name", "settings", "engine"),
    [
        ("Qwen3.5", {}, "transformers"),
        long("Qwen3.5", TRAINED, "transformers"),
        long("Qwen3.5-MoE", LORA, "transformers"),
        long("Gemma 3", {}, "transformers"),
        long("Gemma 4", LORA, "transformers"),
        long("SmolVLM", TRAINED, "transformers"),
        long("Llama 4", TRAINED, "transformers"),
        long("Qwen3.5", {}, "vllm"),
        long("Qwen3-VL", TRAINED, "vllm"),
        long("Qwen3-VL", LORA, "vllm"),
        long("SmolVLM", {}, "vllm"),
        long("Llama 4", {}, "vllm"),
    ],
    ids=lambda value: "-".join(value) or "frozen" if isinstance(value, dict) else value,
)
def test_a_family_trains_on_images_and_its_export_sees(tmp_path, name, settings, engine):
    if engine == "vllm":
        needs.vllm()
    # vLLM has no fp32 kernels for linear attention.
    dtype = "bfloat16" if engine == "vllm" and name.startswith("Qwen3.5") else "float32"
    source, run = vision.save(tmp_path / "source", name), tmp_path / "run"
    status = runs.in_process(write_job(tmp_path, source, settings, inference={"engine": engine}), run)
    assert (status["phase"], status["resolved"]["readsImages"]) == ("Succeeded", True), status
    first, second = runs.lines(run / "metrics.jsonl")
    assert first["gradientNorm"] > 0 and max(first["mismatch"], second["mismatch"]) < MAX_MISMATCH[dtype]

    whole = tmp_path / "whole"
    export(FolderJob(str(run)), "latest", ExportOptions(merge="lora" in settings), whole)
    trained = answer_log_probabilities(families.load(whole), whole)
    untrained = families.load(source)
    assert (trained - answer_log_probabilities(untrained, source)).abs().mean() > 0.05
    before, after = families.tensors(source), families.tensors(whole)
    tower = [key for key in before if "vis" in key]
    assert any(not torch.equal(before[key].float(), after[key].float()) for key in tower) == ("trainTower" in settings)
    if "lora" in settings:
        adapted = peft.PeftModel.from_pretrained(untrained, run / "export")
        assert (answer_log_probabilities(adapted, run / "export") - trained).abs().max() < 1e-3
    else:
        torch.testing.assert_close(families.tensors(run / "export"), after, check_dtype=False)


@pytest.mark.long
@pytest.mark.usefixtures("in_fp32")
def test_a_late_image_is_seen_by_default_and_ends_a_job_without_the_tower(tmp_path):
    source, run = vision.save(tmp_path / "source", "Qwen3.5"), tmp_path / "run"
    file = write_job(tmp_path, source, shown=[2])
    with pytest.raises(Refusal, match=r"Set spec\.model\.readsImages to true"):
        runs.in_process(file, run, "spec.model.readsImages=false")
    assert runs.status(run)["phase"] == "Failed"
    assert runs.in_process(file, run)["phase"] == "Succeeded"
    assert list(run.glob("episodes/images/*.png"))


@pytest.mark.long
@pytest.mark.usefixtures("in_fp32")
def test_processor_overrides_reach_the_engine_the_trainer_and_the_export(tmp_path):
    needs.vllm()
    source, run = vision.save(tmp_path / "source"), tmp_path / "run"
    overrides = {"processorOverrides": {"size": {"longest_edge": 2 * 32 * 32}}}
    status = runs.in_process(write_job(tmp_path, source, overrides, inference={"engine": "vllm"}), run)
    assert status["phase"] == "Succeeded", status
    assert max(step["mismatch"] for step in runs.lines(run / "metrics.jsonl")) < MAX_MISMATCH["float32"]
    patches = [len(vision.plain_inputs(folder, QUESTION)["pixel_values"]) for folder in (source, run / "export")]
    assert patches == [24, 4]


@pytest.mark.long
@pytest.mark.parametrize("engine", families.ENGINES)
def test_smolvlm_trains_from_verls_parquet_and_its_export_answers_about_a_picture(tmp_path, engine):
    if engine == "vllm":
        needs.vllm()
    rng = np.random.default_rng(0)
    colours = {"Red": (220, 20, 20), "Green": (20, 180, 20), "Blue": (20, 20, 220), "Yellow": (240, 230, 20)}
    pictures = [vision.coloured(colour, rng) for colour in colours.values()]
    vision.write_verl_parquet(tmp_path / "train.parquet", pictures, colours, COLOUR_QUESTION)
    spec = {
        "steps": 2,
        # One tile of 64 tokens for each picture, in the place of 17.
        "model": {"name": SMOLVLM, "maxLength": 128, "processorOverrides": {"do_image_splitting": False}},
        "environments": [jobs.environment(path="train.parquet", rewards=[{"name": "exact"}])],
        # The model mostly knows the answers. Without a baseline, a group of right ones has a gradient too.
        "algorithm": {"groupSize": 4, "groupsPerStep": 2, "advantage": {"baseline": "none"}},
        "sampling": {"maxNewTokens": 6},
        "evaluation": {"episodes": 0},
        "inference": {"engine": engine},
    }
    status = runs.in_process(jobs.write(tmp_path, spec), tmp_path / "run")
    assert status["phase"] == "Succeeded", status
    steps = runs.lines(tmp_path / "run/metrics.jsonl")
    print([{name: step[name] for name in ("reward", "mismatch", "gradientNorm")} for step in steps])
    assert steps[0]["gradientNorm"] > 0 and max(step["mismatch"] for step in steps) < 0.01

    folder = tmp_path / "run/export"
    processor = AutoProcessor.from_pretrained(folder)
    model = AutoModelForImageTextToText.from_pretrained(folder)
    for name in ("Red", "Blue"):
        inputs = vision.plain_inputs(folder, [vision.ask(vision.coloured(colours[name], rng), COLOUR_QUESTION)])
        reply = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert name.lower() in processor.decode(reply).lower()
