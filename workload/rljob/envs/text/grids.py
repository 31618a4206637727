"""Helpers for the built-in grid games, FrozenLake and Sokoban."""

import random
import re
from collections.abc import Callable
from typing import Any, TypeVar

from rljob import seeds
from rljob.envs.text import grid_pictures
from rljob.rewards.answers import final_answer
from rljob.rewards.markers import MarkedReply

T = TypeVar("T")
# A position, or the offset of a move, as row and column.
Cell = tuple[int, int]
# Text, or a list of text and a picture.
Observation = str | list[Any]
MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
HOW_TO_MOVE = "Reply with one move: up, down, left or right."
NO_MOVE = f"That was not a move. {HOW_TO_MOVE}"
HELD_OUT_ONE_IN = 5
MAX_LEVEL_DRAWS = 20_000


def parse_move(reply: str) -> Cell | None:
    """Returns the last direction that the reply's final answer names, or None if it names none."""
    marked_reply = MarkedReply.from_completion(reply)
    answers = marked_reply.boxed()[0] or [final_answer(marked_reply.text)]
    directions = re.findall(r"\b(up|down|left|right)\b", answers[-1].lower())
    return MOVES[directions[-1]] if directions else None


def shift(cell: Cell, move: Cell, times: int = 1) -> Cell:
    return cell[0] + move[0] * times, cell[1] + move[1] * times


def observe(
    heading: str, size: int, symbol: Callable[[Cell], str], shapes: dict[str, grid_pictures.Shapes] | None
) -> Observation:
    """Returns any heading, and then a square grid: as a picture if there are `shapes`, or else as text."""
    heading = f"{heading}\n" if heading else ""
    if shapes:
        return [heading, grid_pictures.draw(size, symbol, shapes)]
    return heading + "\n".join(" ".join(symbol((row, column)) for column in range(size)) for row in range(size))


def sample_level(split: str, rng: random.Random, generate: Callable[[random.Random], T | None]) -> T:
    """Calls `generate` until it returns a level that belongs to `split`.

    A hash of the level's `repr` decides its split, so that no seed can produce a held-out level for training.
    """
    for _ in range(MAX_LEVEL_DRAWS):
        level = generate(rng)
        if level is None:
            continue
        is_held_out = seeds.derive(repr(level)) % HELD_OUT_ONE_IN == 0
        if is_held_out == (split == "eval"):
            return level
    raise ValueError("these settings allow too few levels to hold some out: use a larger size")


def require_int(name: str, value: object, minimum: int, maximum: int) -> None:
    """Raises a ValueError unless the setting `name` is an int in the inclusive range."""
    if type(value) is not int or not minimum <= value <= maximum:
        raise ValueError(f"{name} must be a whole number from {minimum} to {maximum}, not {value!r}")


def require_bool(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {value!r}")
