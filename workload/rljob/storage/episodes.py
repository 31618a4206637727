"""Keeps a long run's episode files within a bound."""

import re
from collections.abc import Iterator

FOLDER = "episodes"
MOST_BYTES = 8 * 2**30
RECENT_STEPS = 10


def name_of(split: str, step: int) -> str:
    return f"{split}-{step:08d}.jsonl"


def step_of(name: str) -> int | None:
    return int(match[1]) if (match := re.fullmatch(r"(?:train|eval)-(\d{8,})\.jsonl", name)) else None


def worth(step: int) -> tuple[int, int]:
    """By this order every second step goes first, so that what stays still spans the run."""
    return step & -step, step


class Ledger:
    def __init__(self, sizes: dict[str, int]) -> None:
        self._sizes, self._total = sizes, sum(sizes.values())

    def add(self, name: str, size: int) -> Iterator[str]:
        """Yields the files that must go."""
        self._total += size - self._sizes.get(name, 0)
        self._sizes[name] = size
        if self._total <= MOST_BYTES:
            return
        recent = (step_of(name) or 0) - RECENT_STEPS
        older = [(worth(step), each) for each in self._sizes if 0 < (step := step_of(each) or 0) <= recent]
        for _, each in sorted(older):
            if self._total <= MOST_BYTES:
                return
            self._total -= self._sizes.pop(each)
            yield each
