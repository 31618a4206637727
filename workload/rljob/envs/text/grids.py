"""What the grid games share."""

import random
import re
from collections.abc import Callable
from typing import TypeVar

from rljob import seeds
from rljob.rewards.answers import final_answer
from rljob.rewards.marks import MarkedReply

T = TypeVar("T")
Cell = tuple[int, int]
MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
HOW_TO_MOVE = "Reply with one move: up, down, left or right."
NO_MOVE = f"That was not a move. {HOW_TO_MOVE}"
HELD_OUT_ONE_IN = 5
MOST_DRAWS = 20_000


def read_move(reply: str) -> Cell | None:
    """The last direction that the reply names."""
    said = MarkedReply.of(reply)
    marked = said.boxed()[0] or [final_answer(said.text)]
    named = re.findall(r"\b(up|down|left|right)\b", marked[-1].lower())
    return MOVES[named[-1]] if named else None


def moved(cell: Cell, move: Cell, times: int = 1) -> Cell:
    return cell[0] + move[0] * times, cell[1] + move[1] * times


def draw(size: int, symbol: Callable[[Cell], str]) -> str:
    return "\n".join(" ".join(symbol((row, column)) for column in range(size)) for row in range(size))


def level_for(split: str, chance: random.Random, generate: Callable[[random.Random], T | None]) -> T:
    """A level's own content decides its split, so no held-out level is ever trained on, under any seed."""
    for _ in range(MOST_DRAWS):
        level = generate(chance)
        if level is not None and (seeds.derive(repr(level)) % HELD_OUT_ONE_IN == 0) == (split == "eval"):
            return level
    raise ValueError("these settings allow too few levels to hold some out: use a larger size")


def require_whole(name: str, value: object, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
