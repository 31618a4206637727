"""Episodes whose environment is slow and uneven, with a staleness of 2 and of 0.

The model is tiny and random, and learns too slowly to change its replies. So both sides meet the same waits.
"""

import tempfile

import numpy as np

from benchmarks import driving, turns
from tests.support import jobs, tiny

GROUP, GROUPS, STALENESS = 4, 8, 2


def rate(model, staleness, steps, seed):
    text = {"class": "parts:Slow", "maxTurns": 4, "concurrency": (STALENESS + 1) * GROUP * GROUPS}
    spec = tiny.spec(
        model,
        "",
        steps=steps,
        seed=seed,
        inference={"engine": "transformers"},
        model={"name": model, "maxLength": 128},
        environments=[{"name": "slow", "text": text}],
        code={"path": "code"},
        algorithm={"groupSize": GROUP, "groupsPerStep": GROUPS, "maxStaleness": staleness, "learningRate": 1e-12},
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


def run(steps="12"):
    with tempfile.TemporaryDirectory() as model:
        tiny.make_roomy(model)

        def ahead(seed):
            return rate(model, STALENESS, int(steps), seed)

        def synchronous(seed):
            return rate(model, 0, int(steps), seed)

        found = turns.in_turn(ahead, synchronous)
    print(f"If only the environment took time, the ratio over many steps would be {limit():.2f}.")
    yield turns.ratio("asynchrony: episodes a second, over synchronous", *found, 2.5)
