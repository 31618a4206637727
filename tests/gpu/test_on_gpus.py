"""What only GPUs can run. `make gpu` runs these; they need no network.

With RLJOB_GPU_REHEARSAL=1, those that can run on a CPU do so, which tries them against a machine's libraries.
"""

import contextlib
import dataclasses
import os
from importlib.util import find_spec

import pytest
import torch

import rljob
from rljob.models import linear_attention
from tests.support import families, jobs, reference, runs, tiny
from tests.support import ranks as processes
from tests.support.recipes import algorithm

pytestmark = pytest.mark.gpu
GPU = not os.environ.get("RLJOB_GPU_REHEARSAL")


def needs_gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"this needs {count} GPUs")


@pytest.fixture(scope="module")
def rank():
    with contextlib.closing(processes.Ranks(1, gpus=GPU)) as started:
        yield started


def on_gpu(*arguments, **backend_settings):
    return dataclasses.replace(reference.config(*arguments, bf16=True, **backend_settings), gpu=GPU)


@pytest.mark.parametrize(
    "backend_settings",
    [{"zero": 1}, {"zero": 2}, {"zero": 3}, {"zero": 2, "offload": True}, {"zero": 3, "offload": True}],
)
@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), ("mistral", {"sliding_window": 5})])
def test_packed_flash_attention_gives_the_models_own_gradient(rank, tmp_path, kind, changes, backend_settings):
    folder = tiny.make_random(tmp_path, kind, **changes)
    batch = reference.episodes(folder, [0.05, -0.02], noise=0) + reference.episodes_with_shared_prefixes(
        folder, [0.03, -0.04] * 4
    )
    assert rank.start(on_gpu(folder, gradient_checkpointing=True, **backend_settings)) == []
    assert rank.learn(batch)["mismatch"] < 0.01
    reference.assert_close(rank.gradient(), reference.expected_gradient(folder, batch)[0], 0.15)


def test_linear_attentions_kernels_keep_packed_rows_apart(rank, tmp_path):
    if GPU and not find_spec("fla"):
        pytest.skip("this needs fla-core")
    folder = tiny.make_random(tmp_path, "qwen3_5_text", **families.QWEN3_5 | {"head_dim": 32})
    # The reference runs on the CPU, where the kernels cannot.
    linear_attention.install(reference.load(folder))
    batch = reference.episodes(folder, [0.05, -0.02, 0.03], noise=0)
    [notice] = rank.start(on_gpu(folder))
    assert "cannot share their prompts" in notice and rank.learn(batch)["mismatch"] < 0.01
    reference.assert_close(rank.gradient(), reference.expected_gradient(folder, batch)[0], 0.15)


def allocated(group_rank):
    return torch.cuda.memory_allocated()


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_an_offloaded_trainer_leaves_the_gpu(tmp_path, zero):
    needs_gpus(1)
    folder = tiny.make_random(tmp_path, "llama", hidden_size=2048, intermediate_size=16384, initializer_range=0.02)
    with contextlib.closing(processes.Ranks(1, gpus=True)) as rank:
        rank.start(on_gpu(folder, algorithm("ppo", loss={"kl": 0.1}), zero=zero))
        rank.learn(reference.episodes(folder, [1, 0]))
        before = rank.run(allocated)
        rank.call("offload", False)
        assert rank.run(allocated) < before / 5
        rank.call("onload")
        assert rank.learn(reference.episodes(folder, [1, 0]))["gradientNorm"] > 0


@pytest.mark.parametrize(
    ("trainer", "inference", "lora"),
    [
        ({"gpus": 1}, {}, None),
        ({"gpus": 1}, {}, {"rank": 8}),
        ({"gpus": 1}, {"engine": "transformers"}, None),
        ({"gpus": 1}, {"gpus": 1}, None),
        ({"gpus": 2, "deepspeed": {"zero": 3}}, {"tensorParallel": 2}, None),
        ({"gpus": 2, "deepspeed": {"zero": 3}}, {"gpus": 2, "tensorParallel": 2}, None),
    ],
    ids=["shared", "shared-lora", "shared-transformers", "apart", "shared-tensor-parallel", "apart-tensor-parallel"],
)
def test_each_layout_learns(tmp_path, tiny_model, trainer, inference, lora):
    needs_gpus(trainer["gpus"] + inference.get("gpus", 0))
    if not (find_spec("ray") and find_spec("vllm")):
        pytest.skip("this needs Ray and vLLM")
    (tmp_path / "tasks.jsonl").write_text(tiny.tasks_text())
    model = {"name": str(tiny_model), "maxLength": 64, "lora": lora}
    spec = tiny.spec(tiny_model, "tasks.jsonl", steps=40, model=model, trainer=trainer, inference=inference)
    done = runs.rljob("run", jobs.write(tmp_path, spec), "--output", output := tmp_path / "run")
    assert done.returncode == 0, done.stderr + runs.logs(output)
    evaluation, metrics = runs.status(output)["evaluation"], runs.lines(output / "metrics.jsonl")
    assert evaluation["last"]["reward"] > evaluation["first"]["reward"] + 0.2
    assert all(line["mismatch"] < 0.01 for line in metrics if not line["maxStaleness"])
    assert ("over NCCL" in (output / "logs/attempt-1.log").read_text()) == ("gpus" in inference)


@pytest.mark.parametrize("lora", [None, {"rank": 8}], ids=["whole", "lora"])
def test_in_one_process_the_engine_gets_each_update_and_the_restored_weights(tmp_path, tiny_model, tasks, lora):
    model = {"name": str(tiny_model), "maxLength": 64, "lora": lora}
    layout = {"trainer": {"gpus": int(GPU)}, "inference": {"engine": "transformers", "colocate": True}}
    for steps in (8, 10):
        file = jobs.write(tmp_path, tiny.spec(tiny_model, tasks, steps=steps, model=model, **layout))
        rljob.run(file, tmp_path / "run", in_process=True)
    metrics = runs.lines(tmp_path / "run/metrics.jsonl")
    assert [(line["gradientNorm"] > 0, line["mismatch"] < 0.01) for line in metrics] == [(True, True)] * 10


def test_a_gymnasium_learner_trains_on_the_gpu(tmp_path):
    spec = jobs.CARTPOLE | {"steps": 6, "trainer": {"gpus": int(GPU)}, "evaluation": {"episodes": 2}}
    rljob.run(jobs.manifest(spec), tmp_path / "run", in_process=True)
    first, *_, last = runs.lines(tmp_path / "run/metrics.jsonl")
    assert last["reward"] > 2 * first["reward"]
