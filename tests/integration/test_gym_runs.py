"""Gymnasium and PettingZoo jobs and sweeps with `rljob run`, on a real Ray."""

import json
import shutil
import signal
import subprocess

import psutil
import pytest

from tests.support import gym_envs, jobs, needs, runs, sweeps, tiny

TRICKY_HERD = """
import herd

class Herd(herd.Herd):
    def __init__(self, agents, tricks):
        super().__init__(agents)
        self.pair = Pair(tricks)

    def reset(self, seed=None, options=None):
        self.pair.reset(seed, options)
        return super().reset(seed=seed, options=options)

    def step(self, actions):
        self.pair.step({"left": 0, "right": 0})
        return super().step(actions)
"""


def succeeded(*arguments, output):
    done = runs.rljob("run", *arguments, "--output", output)
    assert done.returncode == 0, done.stdout + done.stderr + runs.logs(output)
    return runs.status(output)


def disrupt_runners(running, output, tricks):
    """Kills one runner, freezes one and makes one hang, and checks that the status reports each."""

    def condition_message(kind):
        assert running.poll() is None, runs.logs(output)
        conditions = runs.status(output)["conditions"] if runs.steps_done(output) else []
        return next(
            (
                condition["message"]
                for condition in conditions
                if (condition["type"], condition["status"]) == (kind, "True")
            ),
            "",
        )

    def runner():
        def all_replaced():
            return (output / "logs/attempt-1.log").read_text().count("A new runner") == losses

        runs.until(all_replaced, "every lost runner to be replaced")
        return next(
            process
            for process in psutil.Process(running.pid).children(recursive=True)
            if process.name().startswith("ray::Runner")
        )

    runs.until(lambda: "no evaluation today" in condition_message("EvaluationFailing"), "an evaluation")
    for losses, (inject, phrase) in enumerate(  # noqa: B007
        [
            (lambda process: process.kill(), "was killed"),
            (lambda process: process.suspend(), "no progress for 5s, and did not answer"),
            (lambda _: (tricks / "hang").touch(), "no progress for 5s, and was stuck at gym_envs.py:"),
        ]
    ):
        inject(runner())
        runs.until(lambda phrase=phrase: phrase in condition_message("RunnersReplaced"), phrase, 120)
    assert runs.status(output)["restarts"] == 0


@pytest.mark.long
def test_a_run_learns_though_runners_die_freeze_and_hang_and_every_evaluation_raises(tmp_path):
    (code := tmp_path / "code").mkdir()
    (tricks := tmp_path / "tricks").mkdir()
    shutil.copy(gym_envs.__file__, code)
    pair = {"class": "gym_envs:Pair", "config": {"tricks": str(tricks)}, "policies": "separate", "maxTurns": 4}
    spec = {
        "steps": 100_000,
        "environments": [{"name": "pair", "pettingzoo": pair}],
        "code": {"path": "code"},
        "algorithm": {"transitionsPerStep": 256, "epochs": 2},
        "evaluation": {"every": 3, "episodes": 40},
        "checkpoint": {"every": 2},
        "rollout": {"replicas": 2},
        "timeouts": {"call": "5s"},
    }
    file, output = jobs.write(tmp_path, spec), tmp_path / "run"

    with subprocess.Popen([*runs.RLJOB, "run", file, "--output", output], stdout=subprocess.DEVNULL) as running:
        try:
            runs.until(lambda: runs.steps_done(output) or running.poll() is not None, "the first step")
            (tricks / "slow").touch()  # A file that was there at the start would have to stay for the resume.
            disrupt_runners(running, output, tricks)
        finally:
            runs.kill_process_tree(running.pid)

    (tricks / "slow").unlink()
    before = runs.lines(output / "metrics.jsonl")
    status = succeeded(file, f"--set=spec.steps={len(before) + 20}", output=output)
    metrics = runs.lines(output / "metrics.jsonl")
    kept = sum(old == new for old, new in zip(before, metrics, strict=False))
    assert [line["step"] for line in metrics] == list(range(1, len(before) + 21)) and kept >= len(before) - 4
    assert {(line["rowsTrained"], line["faulted"]) for line in metrics} == {(512, 0)}
    assert metrics[0]["reward"] < 2.5 < 3.5 < min(metrics[-1]["rewards"].values())
    assert metrics[kept]["reward"] > metrics[kept - 1]["reward"] - 0.4, "it must go on from its weights"
    assert "blocking ray.get" not in (output / "logs/attempt-2.log").read_text()
    assert "evaluation" not in status and {"left.pt2", "right.pt2"} < {file.name for file in output.glob("export/*")}


@pytest.mark.long
def test_the_shared_herd_learns_under_the_same_faults(tmp_path):
    shutil.copy(gym_envs.__file__, code := shutil.copytree(needs.shared("manifests/code"), tmp_path / "code"))
    with (code / "gym_envs.py").open("a") as file:
        file.write(TRICKY_HERD)
    (tricks := tmp_path / "tricks").mkdir()
    (tricks / "slow").touch()
    changes = {
        "code.path": code,
        "timeouts.call": "5s",
        "environments[0].pettingzoo.class": "gym_envs:Herd",
        "environments[0].pettingzoo.config.tricks": tricks,
    }
    command = [*runs.RLJOB, "run", needs.shared("manifests/herd.yaml"), "--output", output := tmp_path / "run"]
    with subprocess.Popen(command + [f"--set=spec.{path}={value}" for path, value in changes.items()]) as running:
        try:
            disrupt_runners(running, output, tricks)
        finally:
            (tricks / "slow").unlink()
    assert (running.returncode, runs.status(output)["step"]) == (0, 30) and runs.status(output)["reward"] > 36


@pytest.mark.long
def test_a_sweep_names_the_best_of_its_trials(tmp_path):
    status = succeeded(sweeps.write(tmp_path, "own", 2) / "sweep.yaml", output=(output := tmp_path / "sweep"))
    rewards = [runs.status(trial)["evaluation"]["best"]["reward"] for trial in sorted(output.glob("pole-*"))]
    assert [(trial["state"], trial["reward"]) for trial in status["trials"]] == [
        ("Succeeded", reward) for reward in rewards
    ]
    assert (len(rewards), status["best"]["reward"]) == (2, max(rewards))


@pytest.mark.long
@pytest.mark.parametrize("whose", sweeps.SOURCES)
def test_the_best_of_a_sweep_gives_its_recorded_reward_after_its_code_is_gone(tmp_path, whose):
    source = sweeps.write(tmp_path / "manifests", whose, 4)
    command = [*runs.RLJOB, "run", source / "sweep.yaml", "--output", output := tmp_path / "sweep"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as first:
        try:
            runs.until(lambda: first.poll() is not None or len(list(output.glob("pole-*"))) > 2, "a third trial")
        finally:
            first.send_signal(signal.SIGINT)
    stopped = runs.status(output)
    assert (first.returncode, stopped["phase"]) == (130, "Suspended"), runs.logs(output)

    status = succeeded(source / "sweep.yaml", output=output)
    trials, best = status["trials"], status["best"]
    assert [trial["state"] for trial in trials] == ["Succeeded"] * 4
    assert [trial["parameters"] for trial in trials[:3]] == [trial["parameters"] for trial in stopped["trials"][:3]]
    assert best["reward"] == max(trial["reward"] for trial in trials)
    used = json.loads((output / best["job"] / "run.json").read_text())["spec"]
    assert [used["environments"][0]["gymnasium"]["config"]["length"], used["algorithm"]["learningRate"]] == list(
        best["parameters"].values()
    )

    shutil.rmtree(source / "code")
    origin = f"--set=spec.from={{path: {output}, checkpoint: best}}"
    evaluated = succeeded(source / "evaluate-best.yaml", origin, output=tmp_path / "best")
    rewards = [episode["reward"] for episode in runs.lines(tmp_path / "best/episodes/eval-00000000.jsonl")]
    assert (len(rewards), sum(rewards[:5]) / 5, evaluated["reward"]) == (10, best["reward"], sum(rewards) / 10)
    assert not (tmp_path / "best/checkpoints").exists()
    other = runs.rljob(
        "run", source / "evaluate-best.yaml", origin, "--set=spec.evaluation.episodes=3", "--output", tmp_path / "best"
    )
    assert (other.returncode, "spec.evaluation.episodes is 10, not 3" in other.stderr) == (2, True)
    assert "Runs: 4." in runs.rljob("report", output, "--output", tmp_path / "report.html").stdout


@pytest.mark.long
def test_a_language_models_checkpoint_gives_its_recorded_reward(tmp_path, tiny_model, tasks):
    settings = {"inference": {"engine": "transformers"}}
    trained = succeeded(
        jobs.write(tmp_path, tiny.spec(tiny_model, tasks, steps=8, **settings)), output=tmp_path / "run"
    )
    spec = {
        "mode": "evaluate",
        "from": {"path": "run"},
        "evaluation": {"episodes": 48},
        "sampling": {"maxNewTokens": 3},
    }
    status = succeeded(jobs.write(tmp_path, spec | settings, "again"), output=tmp_path / "again")
    assert trained["evaluation"]["first"]["reward"] < trained["evaluation"]["last"]["reward"] == status["reward"]


@pytest.mark.long
@pytest.mark.parametrize(("name", "min_reward"), [("cartpole", 475), ("herd", 42), ("ellipses", 0)])
def test_a_shared_manifest_runs_unchanged(tmp_path, name, min_reward):
    status = succeeded(needs.shared(f"manifests/{name}.yaml"), output=tmp_path / "run")
    print(status["evaluation"])
    assert status["evaluation"]["last"]["reward"] > min_reward
