"""Summarises a run's steps for its status: a short reward curve, the speed, and the idle time."""

import itertools
import statistics
from array import array
from collections import Counter, deque
from collections.abc import Sequence

from rljob_api.base import Json
from rljob_api.status import MAX_CURVE_POINTS, Trend

RECENT_STEPS = 50
# For each idle share in `Trend`, the metric that it averages.
IDLE_METRIC_BY_FIELD = {"trainer_idle": "trainerIdleShare", "engines_idle": "enginesIdleShare"}


class TrendTracker:
    """Accumulates lines of metrics. Neither the size of the `Trend` nor the time to compute it grows with the run."""

    def __init__(self, tracks_loss: bool = False) -> None:
        self._tracks_loss = tracks_loss
        self._cumulative_losses = array("d", [0.0])
        self._cumulative_rewards = array("d", [0.0])
        self._recent_durations: deque[float] = deque(maxlen=RECENT_STEPS)
        self._total_seconds = Counter[str]()
        self._idle_seconds = Counter[str]()

    def add(self, line: Json) -> None:
        if line["reward"] is not None:
            self._cumulative_rewards.append(self._cumulative_rewards[-1] + line["reward"])
        if self._tracks_loss:
            self._cumulative_losses.append(self._cumulative_losses[-1] + line["loss"])
        duration = line.get("wallSeconds") or line["seconds"]
        self._recent_durations.append(duration)
        for field, metric in IDLE_METRIC_BY_FIELD.items():
            if metric in line:
                self._total_seconds[field] += duration
                self._idle_seconds[field] += duration * line[metric]

    def trend(self) -> Trend | None:
        """Returns the trend, or None before the first step."""
        if not self._recent_durations:
            return None
        idle_shares: Json = {
            field: round(self._idle_seconds[field] / total, 3) for field, total in self._total_seconds.items() if total
        }
        return Trend(
            rewards=_curve(self._cumulative_rewards),
            losses=_curve(self._cumulative_losses),
            seconds_per_step=round(statistics.fmean(self._recent_durations), 2),
            **idle_shares,
        )


def _curve(cumulative: Sequence[float]) -> list[float]:
    """Returns the means over equal spans of steps, given the sum up to each step."""
    count = len(cumulative) - 1
    edges = sorted({count * point // MAX_CURVE_POINTS for point in range(MAX_CURVE_POINTS + 1)})
    means = ((cumulative[end] - cumulative[start]) / (end - start) for start, end in itertools.pairwise(edges))
    return [float(f"{mean:.3g}") for mean in means]
