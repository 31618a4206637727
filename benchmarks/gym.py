"""Checks that PPO with its defaults learns three classic control tasks within their budgets, on three seeds.

The runs, and a report with their curves, are written to build/gym.
"""

import shutil
import statistics
import tempfile
from pathlib import Path

from tests.support import jobs, needs, runs

SEEDS = (0, 1, 2)
TRANSITIONS = 2048
# Each task's budget of transitions, and the held-out reward that it must reach.
TASKS = {"CartPole-v1": (100_000, 475), "Pendulum-v1": (200_000, -200), "Acrobot-v1": (500_000, -90)}
CURVES = needs.ROOT / "build" / "gym"


def train(task, seed):
    """Trains on one task, and returns the final held-out reward."""
    steps = TASKS[task][0] // TRANSITIONS
    output = CURVES / f"{task}-{seed}"
    spec = {
        "steps": steps,
        "seed": seed,
        "environments": [{"name": task, "gymnasium": {"id": task}}],
        "evaluation": {"every": steps // 8, "episodes": 50},
    }
    shutil.rmtree(output, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        result = runs.rljob("run", jobs.write(Path(scratch), spec, output.name.lower()), "--output", output)
    assert result.returncode == 0, result.stderr
    curve = [line["reward"] for line in runs.lines(output / "evaluations.jsonl")]
    rate = TRANSITIONS / statistics.median(line["wallSeconds"] for line in runs.lines(output / "metrics.jsonl"))
    print(f"{task}, seed {seed}, {rate:,.0f} transitions a second:", *(f"{reward:.0f}" for reward in curve), flush=True)
    return curve[-1]


def run(*tasks):
    results = []
    for task in tasks or TASKS:
        worst = min(train(task, seed) for seed in SEEDS)
        target = TASKS[task][1]
        ratio = worst / target if target > 0 else target / worst
        results.append({"name": f"control/{task}", "ratio": ratio, "target": 1})
    assert runs.rljob("report", CURVES, "--output", CURVES / "report.html").returncode == 0
    return results
