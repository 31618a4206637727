"""Supervised fine-tuning as whole runs, and the jobs that follow it."""

import json
import shutil
import signal
import subprocess
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rljob.driver import preflight
from rljob.jobs.inputs.workspace import Workspace
from rljob.jobs.language.supervised_job import SupervisedJob
from rljob_api.errors import Failure, Refusal
from rljob_api.reasons import Reason
from tests.support import families, jobs, reward_models, runs, supervised, tiny, vision

TRANSFORMERS = {"engine": "transformers"}


def run(folder, name, spec, *changes):
    """Runs a job in this process, and returns its folder."""
    runs.in_process(jobs.write(folder, spec, name), folder / name, *changes)
    return folder / name


def held_out_loss(model_folder, tasks):
    """Returns the mean cross-entropy of the tasks' replies and end tokens, in plain transformers."""
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    losses = []
    for task in tasks:
        reply = task.demonstration["messages"][0]["content"]
        ids = torch.tensor(tokenizer.encode(f"<|user|>{task.messages[0]['content']}<|end|><|assistant|>{reply}<|end|>"))
        with torch.no_grad():
            losses += torch.nn.functional.cross_entropy(model(ids[None]).logits[0, -3:-1], ids[-2:], reduction="none")
    return torch.stack(losses).mean().item()


def rl_spec(origin, data, **changes):
    """Returns the spec of a short RL job with a KL term, which starts from another run."""
    algorithm = {"groupSize": 4, "groupsPerStep": 8, "learningRate": 1e-3, "loss": {"kl": 0.1}}
    changes = {"from": {"path": str(origin)}, "steps": 1, "algorithm": algorithm, "inference": TRANSFORMERS} | changes
    return tiny.spec(None, data, model=None, **changes)


def test_sft_learns_resumes_exactly_and_leads_into_rl(tmp_path, tiny_model, tasks, in_fp32):
    data = supervised.write_conversations(tmp_path / "chats.jsonl")
    spec = supervised.spec(tiny_model, supervised.environment(data), steps=14, checkpoint={"every": 4})
    whole = run(tmp_path, "whole", spec)
    status = runs.status(whole)
    first, last, best = (status["evaluation"][name] for name in ("first", "last", "best"))
    plan = preflight.check(jobs.written(spec), Workspace(tmp_path, local=True), print)
    held_out = [plan.splits["chats"].held_out[index] for index in range(24)]
    assert first["loss"] == pytest.approx(held_out_loss(tiny_model, held_out), rel=1e-4)
    assert last["loss"] == pytest.approx(held_out_loss(whole / "export", held_out), rel=1e-4)
    assert last["loss"] < first["loss"] / 2 and best == last
    assert status["summary"] == {"step": "14/14", "heldOutLoss": f"{last['loss']:.3f}"}
    assert "engine" not in status["resolved"] and not (whole / "episodes").exists()
    assert [condition["type"] for condition in status["conditions"]] == ["Complete"]
    assert {line["tokens"] for line in runs.lines(whole / "metrics.jsonl")} == {32}

    learn = SupervisedJob.learn

    def fail_in_step_seven(job, step):
        if step == 7:
            raise Failure(Reason.DIVERGED, "Planted.")
        return learn(job, step)

    with mock.patch.object(SupervisedJob, "learn", fail_in_step_seven), pytest.raises(Failure, match="Planted"):
        run(tmp_path, "resumed", spec)
    assert runs.tensors(run(tmp_path, "resumed", spec)) == runs.tensors(whole)

    # A KL of 0 in the first step shows that the reference is the warm start. The base model is far from it.
    following = run(tmp_path, "rl", rl_spec(whole, tasks, steps=2))
    assert [line["kl"] < 1e-6 for line in runs.lines(following / "metrics.jsonl")] == [True, False]
    assert [
        environment["name"] for environment in json.loads((following / "run.json").read_text())["spec"]["environments"]
    ] == ["letters"]
    trained = {task["prompt"] for task in tiny.tasks(200)} - {task.messages[0]["content"] for task in held_out}
    evaluated = {
        episode["messages"][0]["content"] for episode in runs.lines(following / "episodes/eval-00000000.jsonl")
    }
    assert len(evaluated) == 48 and not evaluated & trained


@pytest.mark.long
@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
def test_the_reference_stays_the_warm_start_after_a_restart_and_in_a_later_job(tmp_path, tiny_model, tasks, lora):
    data = supervised.write_conversations(tmp_path / "chats.jsonl")
    spec = supervised.spec(tiny_model, supervised.environment(data))
    spec["model"]["lora"] = lora
    spec["algorithm"]["learningRate"] = 1e-2 if lora else 1e-3
    warm = run(tmp_path, "warm", spec)
    whole = run(tmp_path, "whole", rl_spec(warm, tasks, steps=3))
    divergences = [line["kl"] for line in runs.lines(whole / "metrics.jsonl")]
    assert divergences[0] < 1e-6 < divergences[2]

    restarted = run(tmp_path, "restarted", rl_spec(warm, tasks))
    shutil.rmtree(warm)
    run(tmp_path, "restarted", rl_spec(warm, tasks, steps=2))
    later = {"from": {"path": str(restarted), "resume": True}, "steps": 3, "inference": TRANSFORMERS}
    assert runs.tensors(run(tmp_path, "later", later))[0] == runs.tensors(whole)[0]
    shutil.rmtree(restarted / "origin")
    with pytest.raises(Refusal, match="has no copy"):
        run(tmp_path, "lost", later)


@pytest.mark.long
def test_rollout_then_sft_is_rejection_sampling_and_rl_follows(tmp_path, tiny_model, tasks):
    sampling = tiny.spec(tiny_model, tasks, mode="rollout", steps=10, inference=TRANSFORMERS)
    sampled = run(tmp_path, "sampled", sampling)
    benchmark = tmp_path / "benchmark.jsonl"
    benchmark.write_text("".join(json.dumps(task) + "\n" for task in tiny.tasks(440)[400:]))
    spec = supervised.spec(
        tiny_model,
        {"name": "successes", "episodes": {"path": "sampled"}},
        supervised.environment(benchmark, "unseen", 0, rewards=[{"name": "math"}]),
        steps=20,
        sampling={"maxNewTokens": 3},
        inference=TRANSFORMERS | {"colocate": True},
    )
    run(tmp_path, "sft", spec)
    shutil.rmtree(sampled)  # The run has its own copy, for itself and for a job that continues it.
    run(tmp_path, "sft", spec | {"steps": 25})
    continued = {"from": {"path": "sft", "resume": True}, "steps": 40, "inference": TRANSFORMERS}
    evaluation = runs.status(run(tmp_path, "continued", continued))["evaluation"]
    before, after = (evaluation[name]["benchmarks"]["unseen"]["reward"] for name in ("first", "last"))
    assert before < 0.55 and after > before + 0.3
    assert evaluation["last"]["loss"] < evaluation["first"]["loss"] / 2

    following = runs.status(run(tmp_path, "rl", rl_spec(tmp_path / "continued", tasks, steps=2)))
    assert following["phase"] == "Succeeded" and following["evaluation"]["first"]["reward"] > before + 0.3


@pytest.mark.long
def test_sft_on_images_has_the_loss_that_transformers_computes(tmp_path, in_fp32):
    model = vision.save(tmp_path / "model")
    pictures = [vision.picture(seed) for seed in range(2)]
    rows = [
        {"images": [{"bytes": picture.data}], "prompt": "<image>Which?", "completion": name}
        for picture, name in zip(pictures, "AB", strict=True)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "data.parquet")
    spec = supervised.spec(model, supervised.environment("data.parquet"), steps=40, evaluation={"episodes": 0})
    spec["model"]["maxLength"] = 128
    spec["algorithm"]["groupsPerStep"] = 2
    folder = run(tmp_path, "run", spec)

    @torch.no_grad()
    def loss(model_folder):
        loaded, tokenizer = families.load(model_folder), AutoTokenizer.from_pretrained(model_folder)
        log_probabilities = [
            vision.plain_log_probabilities(
                loaded,
                vision.plain_inputs(model_folder, [vision.ask(picture, "Which?")]),
                tokenizer.encode(f"{name}<|im_end|>"),
            )
            for picture, name in zip(pictures, "AB", strict=True)
        ]
        return -torch.cat(log_probabilities).mean().item()

    assert runs.lines(folder / "metrics.jsonl")[0]["loss"] == pytest.approx(loss(model), rel=1e-4)
    # Only the picture tells the two rows apart, so a blind model cannot get below ln(2) / 2.
    assert loss(folder / "export") < 0.25


@pytest.mark.long
def test_a_reward_model_scores_the_evaluations_of_sft(tmp_path, tiny_model):
    data = supervised.write_conversations(tmp_path / "chats.jsonl")
    classifier = reward_models.make_trained_classifier(tmp_path / "classifier")
    spec = supervised.spec(
        tiny_model,
        supervised.environment(data, rewards=[{"name": "classifier", "model": "rm"}]),
        steps=30,
        rewardModels=[{"id": "rm", "name": str(classifier)}],
        sampling={"maxNewTokens": 3},
        inference=TRANSFORMERS,
    )
    evaluation = runs.status(run(tmp_path, "run", spec))["evaluation"]
    assert evaluation["last"]["reward"] > evaluation["first"]["reward"] + 0.3


@pytest.mark.long
def test_a_killed_run_on_ray_resumes_exactly(tmp_path, tiny_model):
    data = supervised.write_conversations(tmp_path / "chats.jsonl")
    spec = supervised.spec(tiny_model, supervised.environment(data), steps=150, checkpoint={"every": 10})
    file = jobs.write(tmp_path, spec | {"rollout": {"replicas": 2}})
    killed = tmp_path / "killed"
    with subprocess.Popen([*runs.RLJOB, "run", file, "--output", killed], stdout=subprocess.DEVNULL) as process:
        try:
            runs.until(lambda: runs.steps_done(killed) > 25 or process.poll() is not None, "some steps", pause=0.02)
        finally:
            runs.kill_process_tree(process.pid)
    assert process.returncode == -signal.SIGKILL and runs.steps_done(killed) < 150
    done = runs.rljob("run", file, "--output", killed)
    assert done.returncode == 0, done.stderr + runs.logs(killed)
    assert "Resuming after step" in done.stdout and "Held-out loss went from" in done.stdout
    assert [line["step"] for line in runs.lines(killed / "metrics.jsonl")] == list(range(1, 151))
    assert runs.tensors(killed) == runs.tensors(run(tmp_path, "whole", spec))
