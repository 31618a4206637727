"""Finds signs in a run's recent metrics that it is not learning. They become alerts, which do not stop the run."""

import math
import statistics
from collections.abc import Sequence

from rljob_api.base import Json
from rljob_api.reasons import Reason
from rljob_api.status import Alert

# Most checks read the last RECENT_STEPS. Whether the reward rises is judged over the last TREND_STEPS.
RECENT_STEPS = 10
TREND_STEPS = 100
# How many standard errors the reward must rise by to clear a FlatReward alert. One would be too few, because noise
# alone lifts a flat reward by that much in about one check of six.
MIN_RISE_TO_CLEAR = 4
MAX_FAULT_SHARE = 0.1
# Limits on the mismatch between the engines' and the trainer's probabilities, without and with stale episodes.
MAX_MISMATCH = 0.01
MAX_STALE_MISMATCH = 0.1


def find_alerts(lines: Sequence[Json], previous_alerts: Sequence[Alert] = ()) -> list[Alert]:
    """Returns the alerts for the last `lines` of metrics.jsonl. A single unusual step raises none."""
    if len(lines) < RECENT_STEPS:
        return []
    was_flat = any(alert.type == "FlatReward" for alert in previous_alerts)
    recent = lines[-RECENT_STEPS:]
    results = (_check_reward(lines, was_flat), _check_faults(recent), _check_mismatch(recent))
    return [alert for alert in results if alert]


def _check_reward(lines: Sequence[Json], was_flat: bool) -> Alert | None:
    """Returns an alert if the rewards give no learning signal, or have not risen for a long time."""
    rewards = [line["reward"] for line in lines[-TREND_STEPS:] if line["reward"] is not None]
    recent = lines[-RECENT_STEPS:]
    has_no_signal = all(line.get("noSignalShare") == 1 for line in recent)
    is_constant = len(rewards) >= RECENT_STEPS and len(set(rewards[-RECENT_STEPS:])) == 1
    advice = "Unless the task is solved, read some episodes: the reward may be broken, or the task too hard."
    if has_no_signal and is_constant:
        message = (
            f"For {RECENT_STEPS} steps no group has had two different rewards, "
            f"and the mean has been {rewards[-1]:.3g}. {advice}"
        )
        return Alert(type="FlatReward", reason=Reason.NO_SIGNAL, message=message)
    if has_no_signal and all(line.get("rowsTrained") == 0 for line in recent):
        message = (
            f"For {RECENT_STEPS} steps nothing was trained, because within each group all episodes had the same "
            f"reward or success. {advice}"
        )
        return Alert(type="FlatReward", reason=Reason.NO_SIGNAL, message=message)
    if len(lines) < TREND_STEPS or len(rewards) < TREND_STEPS // 2:
        return None
    first_half = rewards[: len(rewards) // 2]
    second_half = rewards[len(rewards) // 2 :]
    standard_error = math.sqrt(sum(statistics.variance(half) / len(half) for half in (first_half, second_half)))
    min_rise = standard_error * (MIN_RISE_TO_CLEAR if was_flat else 1)
    if statistics.fmean(second_half) - statistics.fmean(first_half) > min_rise:
        return None
    message = (
        f"The reward has not risen over the last {TREND_STEPS} steps. "
        "The run may have converged, or spec.algorithm.learningRate may be too low."
    )
    return Alert(type="FlatReward", reason=Reason.NOT_RISING, message=message)


def _check_faults(lines: Sequence[Json]) -> Alert | None:
    faulted = sum(line["faulted"] for line in lines)
    scored = sum(line["scored"] for line in lines)
    if faulted <= MAX_FAULT_SHARE * (faulted + scored):
        return None
    message = (
        f"Over {MAX_FAULT_SHARE:.0%} of the episodes of the last {RECENT_STEPS} steps were faults. "
        "The log has their errors."
    )
    return Alert(type="HighFaultRate", reason=Reason.MANY_FAULTS, message=message)


def _check_mismatch(lines: Sequence[Json]) -> Alert | None:
    stale = any(line.get("maxStaleness") for line in lines)
    limit = MAX_STALE_MISMATCH if stale else MAX_MISMATCH
    if statistics.median(line.get("mismatch", 0) for line in lines) <= limit:
        return None
    fix = "Lower spec.algorithm.maxStaleness or learningRate." if stale else "Check spec.inference.engineArgs."
    message = f"The engines' and the trainer's probabilities differ: the mismatch is above {limit}. {fix}"
    return Alert(type="HighMismatch", reason=Reason.STALE if stale else Reason.ENGINE_DIFFERS, message=message)
