"""Turns a run's metrics into curves with a bounded number of points."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable

from rljob.telemetry.flatten import finite_numbers
from rljob_api.base import Json

MAX_POINTS = 400
Point = tuple[float, float]
"""A step and a value."""


def from_metrics(entries: Iterable[Json]) -> dict[str, list[Point]]:
    """Returns a curve for each metric in a metrics file, by the metric's path, such as environments/gsm8k/reward."""
    curves: dict[str, list[Point]] = defaultdict(list)
    for entry in entries:
        for name, value in finite_numbers(entry | {"step": None, "evaluation": None}).items():
            curves[name].append((entry["step"], value))
    return curves


def downsample(points: list[Point]) -> list[Point]:
    """Reduces a curve to at most MAX_POINTS by averaging neighbours. Dropping points could hide a rare spike."""
    bucket_size = math.ceil(len(points) / MAX_POINTS)
    averaged = []
    for start in range(0, len(points), bucket_size):
        bucket = points[start : start + bucket_size]
        last_step, _ = bucket[-1]
        mean = statistics.fmean(value for _, value in bucket)
        averaged.append((last_step, float(f"{mean:.5g}")))
    return averaged
