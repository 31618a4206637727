"""Built-in datasets, which need no file. A spec refers to one as builtin://NAME."""

import itertools
from collections.abc import Callable, Iterator

from rljob import seeds
from rljob_api.base import Json

SCHEME = "builtin://"


def larger() -> Iterator[Json]:
    """Yields rows that ask which of two numbers is larger.

    A 135M model starts at chance on this task, and learns it in a few dozen steps.
    """
    for low, high in itertools.combinations(range(10, 100), 2):
        # Each pair appears in only one order, so that a held-out pair is not trained on with its numbers swapped.
        first, second = (low, high) if seeds.derive(low, high) % 2 else (high, low)
        yield {"prompt": f"Which is larger, {first} or {second}?", "answer": str(high)}


DATASETS: dict[str, Callable[[], Iterator[Json]]] = {"larger": larger}
