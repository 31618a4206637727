"""A run that is disturbed ends as one that is left alone, and another can start from it."""

import json
import shutil
import subprocess
import threading

import psutil
import pytest
import torch

from rljob.driver import preflight
from rljob.jobs.inputs.workspace import Workspace
from rljob.storage.folder import RunFolder
from rljob_api.errors import Refusal
from rljob_cli import folder_lock
from tests.support import checkpoints, jobs, needs, runs, tiny, trackers

# Its pauses differ from run to run, and so do the engine's batches. In the test's own process they add up.
FITFUL = """
import random, sys, time
class Env:
    def reset(self, *, seed, options):
        return f"{seed % 997} bbbb", {}
    def step(self, action):
        time.sleep(random.SystemRandom().uniform(0, 0.002 if "pytest" in sys.modules else 0.1))
        return "7" * (1 + len(action)) + " bbbb", action == "2", False, False, {}
"""
STEPS = 16


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny_model):
    (code := (folder := tmp_path_factory.mktemp("job")) / "code").mkdir()
    (code / "fitful.py").write_text(FITFUL)
    (folder / "tasks.jsonl").write_text(tiny.tasks_text())
    spec = tiny.spec(tiny_model, "tasks.jsonl", steps=STEPS, code={"path": "code"}, checkpoint={"every": 3})
    spec["environments"].append({"name": "fitful", "text": {"class": "fitful:Env", "maxTurns": 2}})
    spec["algorithm"] |= {"groupsPerStep": 6, "schedule": {"name": "cosine"}}
    return jobs.write(folder, spec | {"inference": {"engine": "transformers"}, "tracking": {"tensorboard": {}}})


@pytest.fixture(scope="module")
def left_alone(job):
    runs.in_process(job, output := job.parent / "alone")
    return output


def test_a_run_that_is_suspended_and_resumed_ends_with_the_same_weights(job, left_alone, tmp_path):
    def suspend():
        runs.until(lambda: runs.steps_done(output) >= 4, "four steps", seconds=120, pause=0.02)
        folder_lock.request_stop(output)

    output = tmp_path / "run"
    threading.Thread(target=suspend, daemon=True).start()
    stopped = runs.in_process(job, output)
    assert stopped["phase"] == "Suspended" and stopped["checkpoint"]["latest"]["step"] == stopped["step"] < STEPS
    assert runs.in_process(job, output)["phase"] == "Succeeded"
    metrics = runs.lines(output / "metrics.jsonl")
    assert trackers.read_tensorboard(output, "train/tokens") == [(line["step"], line["tokens"]) for line in metrics]
    assert metrics[-2]["gradientNorm"] > 0
    assert runs.tensors(output) == runs.tensors(left_alone)


@pytest.mark.long
def test_a_run_that_is_healed_killed_and_resumed_ends_with_the_same_weights(job, left_alone, tmp_path):
    def after(step):
        runs.until(lambda: runs.steps_done(output) >= step or running.poll() is not None, f"step {step}", pause=0.02)
        assert running.poll() is None, runs.logs(output)
        return psutil.Process(running.pid).children(recursive=True)

    command = ["run", job, "--output", output := tmp_path / "run"]
    with subprocess.Popen([*runs.RLJOB, *command], stdout=subprocess.DEVNULL) as running:
        try:
            for step, actor in ((2, "ray::EngineActor"), (5, "ray::RolloutActor")):
                next(process for process in after(step) if actor in "".join(process.cmdline())).kill()
            after(10)
        finally:
            runs.kill_process_tree(running.pid)
    assert (runs.status(output)["restarts"], runs.steps_done(output) < STEPS) == (0, True)

    done = runs.rljob(*command)
    assert done.returncode == 0, done.stderr + runs.logs(output)
    assert "Resuming after step" in done.stdout
    metrics = runs.lines(output / "metrics.jsonl")
    assert [line["reward"] for line in metrics] == [line["reward"] for line in runs.lines(left_alone / "metrics.jsonl")]
    assert sum(line["groupsReplayed"] for line in metrics) > 0 == sum(line["faulted"] for line in metrics)
    assert trackers.read_tensorboard(output, "train/tokens") == [(line["step"], line["tokens"]) for line in metrics]
    assert metrics[-2]["gradientNorm"] > 0
    assert runs.tensors(output) == runs.tensors(left_alone)


def make_values_nan(file):
    """Damages the end of a safetensors file in a way that neither its size nor its header shows."""
    file.write_bytes(file.read_bytes()[:-64] + b"\xff" * 64)


@pytest.mark.long
def test_a_run_that_finds_damage_as_it_loads_goes_back_and_ends_with_the_same_weights(job, left_alone, tmp_path):
    output = shutil.copytree(left_alone, tmp_path / "run", ignore=shutil.ignore_patterns("export", "status.json"))
    make_values_nan(max(output.glob("checkpoints/*")) / "exp_avg_sq-00001.safetensors")
    status = runs.in_process(job, output)
    assert status["phase"] == "Succeeded" and "FellBack" in [condition["type"] for condition in status["conditions"]]
    metrics = runs.lines(output / "metrics.jsonl")
    assert trackers.read_tensorboard(output, "train/tokens") == [(line["step"], line["tokens"]) for line in metrics]
    assert runs.tensors(output) == runs.tensors(left_alone)


def fork_of(path, **changes):
    return {"steps": 2, "from": {"path": str(path)}, "inference": {"engine": "transformers"}} | changes


def test_a_fork_starts_where_its_origin_ended_with_its_environments_and_code(job, left_alone, tmp_path):
    shutil.copytree(left_alone, tmp_path / "parent")
    shutil.copy(job.parent / "tasks.jsonl", tmp_path)
    spec = fork_of("parent", algorithm={"groupsPerStep": 4}, sampling={"maxNewTokens": 3}, evaluation={"episodes": 48})
    runs.in_process(jobs.write(tmp_path, spec), output := tmp_path / "run")

    status, theirs = runs.status(output), runs.status(left_alone)["evaluation"]
    assert status["evaluation"]["first"]["reward"] == theirs["last"]["reward"] > theirs["first"]["reward"] + 0.2
    assert json.loads((output / "run.json").read_text())["name"] == "test"
    assert (status["step"], status["resolved"]["origin"]["step"]) == (2, STEPS)
    assert max(line["mismatch"] for line in runs.lines(output / "metrics.jsonl")) < 0.01

    shutil.rmtree(tmp_path / "parent")
    folder, workspace = RunFolder(output, str(output)), Workspace(tmp_path, local=True)
    plan = preflight.check(jobs.written(spec | {"steps": 3}), workspace, print, folder)
    assert plan.resolved.to_json() == status["resolved"]
    with pytest.raises(Refusal, match=r"spec\.from is"):
        preflight.check(jobs.written(spec | {"from": {"path": str(left_alone)}}), workspace, print, folder)


def test_a_forks_environments_merge_by_name(job, left_alone):
    environments = [jobs.environment("letters", 0), jobs.environment("new")]
    spec = fork_of(
        max(left_alone.glob("checkpoints/*")),
        environments=environments,
        model=model_of(left_alone) | {"maxLength": 400},
    )
    plan = preflight.check(jobs.written(spec), Workspace(job.parent, local=True), print)
    assert [(environment.name, environment.weight) for environment in plan.spec.environments] == [
        ("letters", 0),
        ("fitful", 1),
        ("new", 1),
    ]


def model_of(output):
    return json.loads((output / "run.json").read_text())["spec"]["model"]


def test_a_fork_that_cannot_work_is_refused(job, left_alone, tmp_path):
    trusting = shutil.copytree(left_alone, tmp_path / "trusting")
    manifest = max(trusting.glob("checkpoints/*/manifest.json"))
    manifest.write_text(manifest.read_text().replace('"trustRemoteCode": false', '"trustRemoteCode": true'))
    rotten = shutil.copytree(left_alone, tmp_path / "rotten")
    max(rotten.glob("checkpoints/*/code.tar.gz")).write_bytes(b"other code")
    for spec, phrase in (
        (fork_of(tmp_path), "there is no checkpoint in"),
        (fork_of("", **{"from": {"job": "a"}}), "only in a cluster"),
        (
            fork_of("", **{"from": {"path": str(left_alone), "checkpoint": 4}}),
            "no checkpoint of step 4. It has checkpoints of steps 15, 16",
        ),
        (fork_of(left_alone, model={"name": str(left_alone / "export")}), "trained from another model"),
        (fork_of(left_alone, model=model_of(left_alone) | {"lora": {}}), "trained with no model.lora"),
        (fork_of(trusting), "brings its own code"),
        (fork_of(rotten), "code.tar.gz does not match"),
    ):
        with pytest.raises(Refusal, match=phrase):
            preflight.check(jobs.written(spec), Workspace(job.parent, local=True), print)


@pytest.mark.parametrize(
    "stored_run", sorted((needs.ROOT / "tests/formats").glob("[0-9]*")), ids=lambda path: path.name
)
def test_a_checkpoint_of_every_format_can_be_forked(stored_run, tmp_path):
    plan = preflight.check(jobs.written(fork_of("run")), Workspace(stored_run, local=True), print)
    preflight.prepare(RunFolder(tmp_path, "here"), plan, print)
    [checkpoint] = stored_run.glob("run/checkpoints/*")
    copied = checkpoints.tensors(tmp_path / "origin")
    assert copied
    torch.testing.assert_close(copied, checkpoints.tensors(checkpoint), rtol=0, atol=0)
