"""Sums a run's steps up for its status, in a size and a time that do not grow with the run."""

import itertools
import statistics
from array import array
from collections import Counter, deque

from rljob_api.base import Json
from rljob_api.status import CURVE_POINTS, Trend

RECENT_STEPS = 50
IDLE = {"trainer_idle": "trainerIdleShare", "engines_idle": "enginesIdleShare"}


class TrendTracker:
    def __init__(self) -> None:
        self._sums = array("d", [0.0])
        self._recent: deque[float] = deque(maxlen=RECENT_STEPS)
        self._seconds, self._idle_seconds = Counter[str](), Counter[str]()

    def add(self, line: Json) -> None:
        if line["reward"] is not None:
            self._sums.append(self._sums[-1] + line["reward"])
        self._recent.append(wall := line.get("wallSeconds") or line["seconds"])
        for field, key in IDLE.items():
            if key in line:
                self._seconds[field] += wall
                self._idle_seconds[field] += wall * line[key]

    def trend(self) -> Trend | None:
        if not self._recent:
            return None
        count = len(self._sums) - 1
        edges = sorted({count * point // CURVE_POINTS for point in range(CURVE_POINTS + 1)})
        means = ((self._sums[end] - self._sums[start]) / (end - start) for start, end in itertools.pairwise(edges))
        idle: Json = {
            field: round(self._idle_seconds[field] / total, 3) for field, total in self._seconds.items() if total
        }
        return Trend(
            rewards=[float(f"{mean:.3g}") for mean in means],
            seconds_per_step=round(statistics.fmean(self._recent), 2),
            **idle,
        )
