"""Takes a tiny model of each family through the preflight, a step and the export, and loads that export."""

import json
import subprocess
import sys

import peft
import pytest
import torch

from rljob.jobs.base import ExportOptions
from rljob_cli.jobs.export import export
from rljob_cli.jobs.in_folder import FolderJob
from tests.support import families, needs, runs
from tests.support.families import TOKENS, load, log_probabilities, tensors

# These cover the ways in which families differ, and so run with every change. The others are long tests.
QUICK = {("Qwen3.5-MoE", "whole"), ("Gemma 4", "lora"), ("GLM-4-MoE", "lora")}
CASES = [
    pytest.param(name, method, engine, marks=[] if (name, method) in QUICK and engine != "vllm" else pytest.mark.long)
    for name in families.FAMILIES
    for method in ("whole", "lora")
    for engine in families.ENGINES
]
MIXTURES_OF_EXPERTS = {"Llama 4", "Qwen2-MoE", "Qwen3-MoE", "Qwen3.5-MoE", "gpt-oss", "GLM-4-MoE"}
MAX_MISMATCH = {"float32": 1e-5, "bfloat16": 0.01}
SERVE = """
import json, sys
from rljob.inference.vllm_arguments import CPU_VARIABLES
import os
os.environ.update(CPU_VARIABLES, CUDA_VISIBLE_DEVICES="-1")
from vllm import LLM, SamplingParams
model = LLM(sys.argv[1], dtype=sys.argv[3], max_model_len=64, enforce_eager=True, kv_cache_memory_bytes=2**27,
            language_model_only=True, block_size=32, enable_prefix_caching=False)
[output] = model.generate({"prompt_token_ids": json.loads(sys.argv[2])}, SamplingParams(max_tokens=1, prompt_logprobs=0))
print(json.dumps([next(iter(by_id.values())).logprob for by_id in output.prompt_logprobs[1:]]))
"""


def assert_whole(exported, source):
    shapes = [{name: tensor.shape for name, tensor in tensors(folder).items()} for folder in (exported, source)]
    assert shapes[0] == shapes[1]
    assert {path.name for path in source.iterdir()} <= {path.name for path in exported.iterdir()}


@pytest.mark.usefixtures("in_fp32")
@pytest.mark.parametrize(("name", "method", "engine"), CASES)
def test_a_family_trains_and_its_export_loads(tmp_path, name, method, engine):
    if engine == "vllm":
        needs.vllm()
    # vLLM has no fp32 kernels for linear attention.
    dtype = "bfloat16" if engine == "vllm" and name.startswith("Qwen3.5") else "float32"
    source, run = families.FAMILIES[name].save(tmp_path / "source"), tmp_path / "run"
    model = {"lora": {"rank": 8}} if method == "lora" else {}
    status = runs.in_process(families.write_job(tmp_path, source, model, inference={"engine": engine}), run)
    assert (status["phase"], status["resolved"]["engine"]) == ("Succeeded", engine)
    # The second step samples from the weights of the first.
    first, second = runs.lines(run / "metrics.jsonl")
    assert first["gradientNorm"] > 0 and max(first["mismatch"], second["mismatch"]) < MAX_MISMATCH[dtype]
    # On a CPU, vLLM reports no routing.
    assert ("routingMismatch" in first) == (name in MIXTURES_OF_EXPERTS and engine == "transformers")

    export(FolderJob(str(run)), "latest", ExportOptions(), tmp_path / "again")
    weights_file = "adapter_model.safetensors" if method == "lora" else "model.safetensors"
    again, written = (tensors(folder, weights_file) for folder in (tmp_path / "again", run / "export"))
    # `rljob export` copies a buffer in the source's precision, and the trainer writes it as transformers loaded it.
    torch.testing.assert_close(again, written, check_dtype=False)
    whole = run / "export"
    if method == "lora":
        export(FolderJob(str(run)), "latest", ExportOptions(merge=True), whole := tmp_path / "merged")
    assert_whole(whole, source)
    trained = log_probabilities(load(whole))
    untrained = load(source)
    untrained.config.update({"rope_parameters": load(whole).config.rope_parameters} if name == "Phi-3" else {})
    change = (trained - log_probabilities(untrained)).abs().mean()
    assert change > 0.05

    if method == "lora":
        adapted = peft.PeftModel.from_pretrained(untrained, run / "export")
        saved = {key for key in peft.get_peft_model_state_dict(adapted) if "lora_" in key}
        assert len(saved) == len(tensors(run / "export", weights_file)) == 2 * status["resolved"]["lora"]["layers"]
        assert (log_probabilities(adapted) - trained).abs().max() < 1e-3
    elif engine == "vllm":
        command = [sys.executable, "-c", SERVE, whole, json.dumps(TOKENS[0].tolist()), dtype]
        served = subprocess.run(command, capture_output=True, text=True)
        assert served.returncode == 0, served.stderr[-3000:]
        assert (torch.tensor(json.loads(served.stdout.splitlines()[-1])) - trained).abs().mean() < (
            0.01 if dtype == "float32" else change / 5
        )
