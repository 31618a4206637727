"""A run's metrics as curves with a bounded number of points."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable

from rljob.telemetry.flatten import numbers
from rljob_api.base import Json

MOST_POINTS = 400
Point = tuple[float, float]


def of(lines: Iterable[Json]) -> dict[str, list[Point]]:
    """By the path of each figure, such as environments/gsm8k/reward."""
    found: dict[str, list[Point]] = defaultdict(list)
    for line in lines:
        for name, value in numbers(line | {"step": None, "evaluation": None}).items():
            found[name].append((line["step"], value))
    return found


def thinned(points: list[Point]) -> list[Point]:
    """Means of neighbours, since picking some would hide a rare spike altogether."""
    size = math.ceil(len(points) / MOST_POINTS)
    batches = (points[start : start + size] for start in range(0, len(points), size))
    return [(batch[-1][0], float(f"{statistics.fmean(value for _, value in batch):.5g}")) for batch in batches]
