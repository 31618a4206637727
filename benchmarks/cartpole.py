"""PPO on CartPole beside RLlib and Stable-Baselines3, each with our defaults. The first step warms up."""

import tempfile
from pathlib import Path

from benchmarks import turns
from tests.support import jobs, runs

SETTINGS = {"steps": 16, "transitions": 2048, "instances": 8, "epochs": 10, "minibatch": 128, "hidden": [64, 64]}


def ours(seed):
    transitions = SETTINGS["transitions"]
    spec = {
        "steps": SETTINGS["steps"] + 1,  # The last one is evaluated and saved, and is left out.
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
        done = runs.rljob("run", jobs.write(Path(folder), spec), "--output", output := Path(folder, "run"))
        assert done.returncode == 0, done.stderr
        lines = runs.lines(output / "metrics.jsonl")[1:-1]
    print(
        {part: round(sum(line[part] for line in lines) / len(lines), 3) for part in ("sampleSeconds", "learnSeconds")}
    )
    return {
        "rate": transitions * len(lines) / sum(line["wallSeconds"] for line in lines),
        "reward": lines[-1]["reward"],
    }


def run():
    packages = turns.tool("peers")

    def rllib(seed):
        return turns.peer("with_rllib", SETTINGS | {"seed": seed}, packages)

    def sb3(seed):
        return turns.peer("with_sb3", SETTINGS | {"seed": seed}, packages)

    own, *theirs = ([each["rate"] for each in side] for side in turns.in_turn(ours, rllib, sb3))
    yield turns.ratio("cartpole: transitions a second, over RLlib", own, theirs[0], 5)
    yield turns.ratio("cartpole: transitions a second, over Stable-Baselines3", own, theirs[1], 2)
