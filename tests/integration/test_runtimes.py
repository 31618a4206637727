"""A job trains the same on Ray and in one process, and a run begun one way resumes the other way."""

import json
import subprocess

import pytest

import rljob
from tests.support import jobs, runs, tiny

# It draws from the global generators, which all instances in one process would share.
DICE = """
import random, numpy
class Env:
    def reset(self, *, seed, options):
        random.seed(seed), numpy.random.seed(seed % 2**32)
        return "100 bbbb", {}
    def step(self, action):
        return f"{random.randrange(400)} bbbb", (action == "2") + numpy.random.rand() / 10, False, False, {}
"""


@pytest.fixture
def manifest(tmp_path, tiny_model, tasks):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/dice.py").write_text(DICE)

    def make(steps, lora=None, **changes):
        spec = tiny.spec(tiny_model, tmp_path / tasks, steps=steps, code={"path": tmp_path / "code"})
        spec["model"]["lora"] = lora
        spec["environments"].append({"name": "dice", "text": {"class": "dice:Env", "maxTurns": 2}})
        return jobs.manifest(spec | {"inference": {"engine": "transformers"}} | changes)

    return make


def layout(output):
    return {str(path.relative_to(output)) for path in output.rglob("*")}


def test_a_run_that_moves_to_ray_and_back_ends_with_the_same_weights(manifest, tmp_path, capsys):
    rljob.run(manifest(6), stayed := tmp_path / "stayed", in_process=True)
    rljob.run(manifest(2), moved := tmp_path / "moved", in_process=True)
    with subprocess.Popen(["sleep", "999"]) as callers_own:
        status = rljob.run(manifest(4), moved)
        assert callers_own.poll() is None
        callers_own.kill()
    assert status == runs.status(moved) and "step 4/4" in capsys.readouterr().out
    assert "StartingRay" in (moved / "logs/attempt-2.log").read_text()
    rljob.run(manifest(6), moved, in_process=True)

    metrics = runs.lines(moved / "metrics.jsonl")
    assert [line["gradientNorm"] > 0 for line in metrics] == [True] * 6
    assert runs.tensors(moved) == runs.tensors(stayed)


@pytest.mark.long
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"lora": {"rank": 4}, "algorithm": {"name": "ppo"}, "inference": {"engine": "transformers", "colocate": True}},
    ],
    ids=["grpo", "colocated-ppo-with-lora"],
)
def test_a_whole_language_run_is_the_same_either_way(manifest, tmp_path, changes):
    rljob.run(manifest(8, **changes), here := tmp_path / "here", in_process=True)
    rljob.run(manifest(8, **changes), on_ray := tmp_path / "ray")
    assert runs.tensors(here) == runs.tensors(on_ray) and layout(here) == layout(on_ray)
    record_here = json.loads((here / "run.json").read_text())
    record_on_ray = json.loads((on_ray / "run.json").read_text())
    assert record_here.pop("trackingId") != record_on_ray.pop("trackingId"), "each folder is its own run in a tracker"
    assert record_here == record_on_ray


def test_a_gymnasium_run_is_the_same_either_way_and_resumes_the_other_way(tmp_path):
    spec = jobs.CARTPOLE | {"steps": 3, "rollout": {"replicas": 2}, "evaluation": {"episodes": 2}}
    rljob.run(jobs.manifest(spec), here := tmp_path / "here", in_process=True)
    rljob.run(jobs.manifest(spec), on_ray := tmp_path / "ray")
    assert runs.checkpoint_files(here) == runs.checkpoint_files(on_ray) and layout(here) == layout(on_ray)
    assert "blocking ray.get" not in runs.logs(on_ray)

    rljob.run(jobs.manifest(spec | {"steps": 4}), on_ray, in_process=True)
    first, *_, last = runs.lines(on_ray / "metrics.jsonl")
    assert (last["step"], last["reward"] > 1.5 * first["reward"]) == (4, True)
