"""Compares PPO's speed on CartPole with RLlib and Stable-Baselines3.

All three use RLJob's default hyperparameters. The first step is a warm-up, and is not timed.
"""

import tempfile
from pathlib import Path

from benchmarks import comparison
from tests.support import jobs, runs

SETTINGS = {"steps": 16, "transitions": 2048, "instances": 8, "epochs": 10, "minibatch": 128, "hidden": [64, 64]}


def ours(seed):
    """Trains with RLJob, and returns the transitions per second and the final reward."""
    transitions = SETTINGS["transitions"]
    spec = {
        "steps": SETTINGS["steps"] + 1,  # The last step evaluates and saves, so it is not timed.
        "seed": seed,
        "environments": [{"name": "pole", "gymnasium": {"id": "CartPole-v1", "concurrency": SETTINGS["instances"]}}],
        "network": {"hidden": SETTINGS["hidden"]},
        "algorithm": {
            "transitionsPerStep": transitions,
            "epochs": SETTINGS["epochs"],
            "minibatches": transitions // SETTINGS["minibatch"],
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "run")
        result = runs.rljob("run", jobs.write(Path(folder), spec), "--output", output)
        assert result.returncode == 0, result.stderr
        lines = runs.lines(output / "metrics.jsonl")[1:-1]
    print({key: round(sum(line[key] for line in lines) / len(lines), 3) for key in ("sampleSeconds", "learnSeconds")})
    return {
        "rate": transitions * len(lines) / sum(line["wallSeconds"] for line in lines),
        "reward": lines[-1]["reward"],
    }


def run():
    packages = comparison.tool_path("peers")

    def rllib(seed):
        return comparison.run_peer("with_rllib", SETTINGS | {"seed": seed}, packages)

    def sb3(seed):
        return comparison.run_peer("with_sb3", SETTINGS | {"seed": seed}, packages)

    results = comparison.alternate(ours, rllib, sb3)
    our_rates, rllib_rates, sb3_rates = ([result["rate"] for result in rounds] for rounds in results)
    yield comparison.median_ratio("cartpole: transitions a second, over RLlib", our_rates, rllib_rates, 5)
    yield comparison.median_ratio("cartpole: transitions a second, over Stable-Baselines3", our_rates, sb3_rates, 2)
