"""Whole colocated jobs. Most are made to take turns, as they do on a GPU that is too small for both sides."""

import pytest

from tests.support import jobs, needs, runs, tiny, turns


def train(output, spec, *steps):
    """Runs the job up to each number of steps, and returns its metrics."""
    for count in steps:
        runs.in_process(jobs.write(output.parent, spec | {"steps": count}), output)
    return runs.lines(output / "metrics.jsonl")


@pytest.mark.parametrize(
    ("lora", "algorithm"),
    [(None, {}), pytest.param({"rank": 4}, {"name": "ppo", "loss": {"kl": 0.1}}, marks=pytest.mark.long)],
    ids=["whole", "ppo-with-lora"],
)
def test_taking_turns_changes_no_result_through_saves_evaluations_and_a_resume(
    tiny_model, tasks, tmp_path, monkeypatch, lora, algorithm
):
    spec = tiny.spec(
        tiny_model,
        tasks,
        model={"name": str(tiny_model), "maxLength": 64, "lora": lora},
        algorithm={"groupSize": 8, "groupsPerStep": 4, "learningRate": 1e-3} | algorithm,
        evaluation={"episodes": 8, "every": 2},
        checkpoint={"every": 1},
        inference={"engine": "transformers", "colocate": True},
    )
    expected = train(tmp_path / "stay", spec, 3, 5)
    turns.force(monkeypatch)
    metrics = train(tmp_path / "turns", spec, 3, 5)
    assert [line["reward"] for line in metrics] == [line["reward"] for line in expected]
    assert all(line["gradientNorm"] > 0 for line in metrics)
    assert runs.tensors(tmp_path / "turns") == runs.tensors(tmp_path / "stay")
    assert "through shared host memory" in runs.logs(tmp_path / "turns")


@pytest.mark.long
@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["whole", "lora"])
def test_vllm_has_the_policy_after_every_sleep(tiny_model, tasks, tmp_path, monkeypatch, lora):
    needs.vllm()
    turns.force(monkeypatch)
    arguments = {"worker_cls": "tests.support.sleeping_worker.SleepingWorker"}
    spec = tiny.spec(
        tiny_model,
        tasks,
        model={"name": str(tiny_model), "maxLength": 64, "lora": lora},
        # With one group of two, some steps have nothing to learn from.
        algorithm={"groupSize": 2, "groupsPerStep": 1, "learningRate": 1e-3},
        evaluation={"episodes": 4, "every": 3},
        checkpoint={"every": 1},
        inference={"engine": "vllm", "colocate": True, "engineArgs": arguments},
    )
    metrics = train(tmp_path / "turns", spec, 12)
    assert {line["gradientNorm"] > 0 for line in metrics} == {False, True}
    assert all(line["mismatch"] < 0.01 for line in metrics)


@pytest.mark.long
def test_on_ray_each_sharded_rank_hands_the_whole_model_to_its_own_engine(tiny_model, tasks, tmp_path):
    layout = {
        "trainer": {"replicas": 2, "deepspeed": {"zero": 3}},
        "inference": {"engine": "transformers", "colocate": True},
    }
    spec = tiny.spec(tiny_model, tasks, steps=3, evaluation={"episodes": 0}, **layout)
    done = runs.rljob("run", jobs.write(tmp_path, spec), "--output", tmp_path / "run")
    assert done.returncode == 0, done.stderr
    metrics = runs.lines(tmp_path / "run/metrics.jsonl")
    assert [(line["gradientNorm"] > 0, line["mismatch"] < 0.01) for line in metrics] == [(True, True)] * 3
    logs = runs.logs(tmp_path / "run")
    assert "Engines: 2" in logs and "through shared host memory" in logs
