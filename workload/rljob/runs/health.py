"""Reads a run's recent steps for signs that it goes on in vain."""

import math
import statistics
from collections.abc import Sequence

from rljob_api.base import Json
from rljob_api.reasons import Reason
from rljob_api.status import Alert

RECENT, TREND = 10, 100
# In standard errors. A flat reward rises by one of them at every sixth step, which must not clear its alert.
CLEAR_RISE = 4
MOST_FAULTS = 0.1
MOST_MISMATCH, MOST_STALE_MISMATCH = 0.01, 0.1


def alerts(lines: Sequence[Json], raised: Sequence[Alert] = ()) -> list[Alert]:
    """From the last lines of metrics.jsonl, and the alerts of the step before. One odd step raises none."""
    if len(lines) < RECENT:
        return []
    was_flat = any(alert.type == "FlatReward" for alert in raised)
    found = (_flat_reward(lines, was_flat), _faults(lines[-RECENT:]), _mismatch(lines[-RECENT:]))
    return [alert for alert in found if alert]


def _flat_reward(lines: Sequence[Json], was_flat: bool) -> Alert | None:
    rewards = [line["reward"] for line in lines[-TREND:] if line["reward"] is not None]
    if (
        len(rewards) >= RECENT
        and len(set(rewards[-RECENT:])) == 1
        and all(line.get("noSignalShare") == 1 for line in lines[-RECENT:])
    ):
        message = (
            f"For {RECENT} steps no group has had two different rewards, and the mean has been {rewards[-1]:.3g}. "
            "Unless the task is solved, read some episodes: the reward may be broken, or the task too hard."
        )
        return Alert(type="FlatReward", reason=Reason.NO_SIGNAL, message=message)
    if all(line.get("noSignalShare") == 1 and line.get("rowsTrained") == 0 for line in lines[-RECENT:]):
        message = (
            f"For {RECENT} steps nothing was trained, as in every group all episodes were alike in reward or success. "
            "Unless the task is solved, read some episodes: the reward may be broken, or the task too hard."
        )
        return Alert(type="FlatReward", reason=Reason.NO_SIGNAL, message=message)
    if len(lines) < TREND or len(rewards) < TREND // 2:
        return None
    before, after = rewards[: len(rewards) // 2], rewards[len(rewards) // 2 :]
    noise = math.sqrt(sum(statistics.variance(half) / len(half) for half in (before, after)))
    if statistics.fmean(after) - statistics.fmean(before) > noise * (CLEAR_RISE if was_flat else 1):
        return None
    message = (
        f"The reward has not risen over the last {TREND} steps. "
        "The run may have converged, or spec.algorithm.learningRate may be too low."
    )
    return Alert(type="FlatReward", reason=Reason.NOT_RISING, message=message)


def _faults(lines: Sequence[Json]) -> Alert | None:
    faulted = sum(line["faulted"] for line in lines)
    if faulted <= MOST_FAULTS * (faulted + sum(line["scored"] for line in lines)):
        return None
    message = (
        f"Over {MOST_FAULTS:.0%} of the episodes of the last {RECENT} steps were faults. The log has their errors."
    )
    return Alert(type="HighFaultRate", reason=Reason.MANY_FAULTS, message=message)


def _mismatch(lines: Sequence[Json]) -> Alert | None:
    stale = any(line.get("maxStaleness") for line in lines)
    limit = MOST_STALE_MISMATCH if stale else MOST_MISMATCH
    if statistics.median(line.get("mismatch", 0) for line in lines) <= limit:
        return None
    fix = "Lower spec.algorithm.maxStaleness or learningRate." if stale else "Check spec.inference.engineArgs."
    message = f"The engines' and the trainer's probabilities differ: the mismatch is above {limit}. {fix}"
    return Alert(type="HighMismatch", reason=Reason.STALE if stale else Reason.ENGINE_DIFFERS, message=message)
