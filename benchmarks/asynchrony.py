"""Compares throughput at a staleness of 2 and of 0, in an environment whose turns are slow and uneven.

The model is tiny and random, and learns too slowly to change its replies, so both runs wait for the same times.
"""

import tempfile

import numpy as np

from benchmarks import comparison, local_driver
from tests.support import jobs, tiny

GROUP_SIZE = 4
GROUPS_PER_STEP = 8
STALENESS = 2


def episodes_per_second(model, staleness, steps, seed):
    """Trains a job, and returns its episodes per second."""
    text = {"class": "parts:Slow", "maxTurns": 4, "concurrency": (STALENESS + 1) * GROUP_SIZE * GROUPS_PER_STEP}
    spec = tiny.spec(
        model,
        "",
        steps=steps,
        seed=seed,
        inference={"engine": "transformers"},
        model={"name": model, "maxLength": 128},
        environments=[{"name": "slow", "text": text}],
        code={"path": "code"},
        algorithm={
            "groupSize": GROUP_SIZE,
            "groupsPerStep": GROUPS_PER_STEP,
            "maxStaleness": staleness,
            "learningRate": 1e-12,
        },
        evaluation={"episodes": 1},
    )
    metrics, _ = local_driver.run_job(local_driver.run_preflight(jobs.spec(**spec)))
    assert max(line["maxStaleness"] for line in metrics) == staleness
    return sum(line["scored"] for line in metrics) / sum(line["wallSeconds"] for line in metrics)


def ideal_speedup(steps=100_000):
    """Returns the speed-up that a simulation gives if only the environment takes time.

    Each step waits for its slowest episode, which started STALENESS + 1 steps earlier.
    """
    slowest = np.random.default_rng(0).lognormal(size=(steps, GROUP_SIZE * GROUPS_PER_STEP, 4)).sum(2).max(1)
    end_times = [0.0] * (STALENESS + 1)
    for seconds in slowest:
        end_times.append(max(end_times[-1], end_times[-1 - STALENESS] + seconds))
    return slowest.sum() / end_times[-1]


def run(steps="12"):
    with tempfile.TemporaryDirectory() as model:
        tiny.make_long_context(model)

        def asynchronous(seed):
            return episodes_per_second(model, STALENESS, int(steps), seed)

        def synchronous(seed):
            return episodes_per_second(model, 0, int(steps), seed)

        rates = comparison.alternate(asynchronous, synchronous)
    print(f"If only the environment took time, the ratio over many steps would be {ideal_speedup():.2f}.")
    yield comparison.median_ratio("asynchrony: episodes a second, over synchronous", *rates, 2.5)
