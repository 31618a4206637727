import random

import pytest

from rljob.runs import health


def steps(count, reward=lambda step: step / 100, **metrics):
    rng = random.Random(0)
    usual = {"scored": 100, "faulted": 0, "mismatch": 1e-4, "noSignalShare": 0.5, "maxStaleness": 0}
    return [usual | {"reward": reward(step) + rng.gauss(0, 0.05)} | metrics for step in range(count)]


def unchanging(count, reward=0.0):
    return [line | {"reward": reward} for line in steps(count, noSignalShare=1)]


@pytest.mark.parametrize(
    ("lines", "reasons"),
    [
        (steps(100), []),
        (steps(100, lambda step: step / 1000), []),
        (steps(100, lambda step: 0.5 - step / 5000), ["NotRising"]),
        (steps(99, lambda step: 0.5), []),
        (steps(5) + unchanging(10), ["NoSignal"]),
        (steps(5) + unchanging(9), []),
        # Groups of one have no two rewards, and may still learn.
        (steps(20, noSignalShare=1), []),
        (unchanging(100, None), []),
        (steps(10, faulted=12), ["ManyFaults"]),
        (steps(9) + steps(1, faulted=50), []),
        (steps(10, mismatch=0.02), ["EngineDiffers"]),
        (steps(9) + steps(1, mismatch=5), []),
        (steps(10, mismatch=0.02, maxStaleness=2), []),
        (steps(10, mismatch=0.2, maxStaleness=2), ["Stale"]),
    ],
)
def test_alerts(lines, reasons):
    assert [alert.reason for alert in health.find_alerts(lines)] == reasons


def test_a_flat_rewards_alert_stays_until_the_reward_really_rises():
    lines, raised, flat = steps(2100, lambda step: 0.5 + max(step - 2000, 0) / 200), [], []
    for end in range(1, len(lines) + 1):
        raised = health.find_alerts(lines[:end][-health.TREND_STEPS :], raised)
        flat.append(bool(raised))
    assert all(flat[200:2000]) and not flat[-1]
