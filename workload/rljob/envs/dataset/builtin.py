"""Data sets that need no file."""

import itertools
from collections.abc import Callable, Iterator

from rljob import seeds
from rljob_api.base import Json

SCHEME = "builtin://"


def larger() -> Iterator[Json]:
    """A task that a 135M model starts at chance on, and learns in a few dozen steps."""
    for low, high in itertools.combinations(range(10, 100), 2):
        # One order for each pair, so that no held-out pair is trained on the other way round.
        first, second = (low, high) if seeds.derive(low, high) % 2 else (high, low)
        yield {"prompt": f"Which is larger, {first} or {second}?", "answer": str(high)}


DATASETS: dict[str, Callable[[], Iterator[Json]]] = {"larger": larger}
