"""Episodes whose environment is slow and uneven, with a staleness of 2 and of 0. The model is tiny."""

import tempfile

import numpy as np

from benchmarks import driving, turns
from tests.support import jobs, tiny

GROUP, GROUPS, STALENESS = 4, 8, 2


def rate(model, staleness, steps):
    text = {"class": "parts:Slow", "maxTurns": 4, "concurrency": (STALENESS + 1) * GROUP * GROUPS}
    spec = tiny.spec(
        model,
        "",
        steps=steps,
        model={"name": model, "maxLength": 128},
        environments=[{"name": "slow", "text": text}],
        code={"path": "code"},
        algorithm={"groupSize": GROUP, "groupsPerStep": GROUPS, "maxStaleness": staleness},
        evaluation={"episodes": 1},
    )
    metrics, _ = driving.drive(driving.plan_of(jobs.spec(**spec)))
    assert max(line["maxStaleness"] for line in metrics) == staleness
    return sum(line["scored"] for line in metrics) / sum(line["wallSeconds"] for line in metrics)


def limit(steps=100_000):
    """If only the environment took time. A step waits for its slowest episode, begun S + 1 steps before."""
    slowest = np.random.default_rng(0).lognormal(size=(steps, GROUP * GROUPS, 4)).sum(2).max(1)
    ends = [0.0] * (STALENESS + 1)
    for each in slowest:
        ends.append(max(ends[-1], ends[-1 - STALENESS] + each))
    return slowest.sum() / ends[-1]


def run(steps="15"):
    with tempfile.TemporaryDirectory() as model:
        tiny.make_model(model)

        def ahead(_):
            return rate(model, STALENESS, int(steps))

        def synchronous(_):
            return rate(model, 0, int(steps) // (STALENESS + 1))

        found = turns.in_turn(ahead, synchronous)
    print(f"Over many steps, no system that keeps the bound and drops no episode can pass {limit():.2f}.")
    yield turns.ratio("asynchrony: episodes a second, over synchronous", *found, 2.5)
