"""The built-in FrozenLake environment: cross a frozen lake without falling into a hole."""

import itertools
import random
from typing import Any

from rljob.envs.text import grid_pictures, grids
from rljob.envs.text.grids import Cell, Observation

START = (0, 0)
INSTRUCTIONS = "You are P. Reach G over the ice _, and avoid the holes O."
PICTURE_INSTRUCTIONS = "You are the blue disc. Reach the green square, and avoid the black holes."


class FrozenLake:
    """The player walks from the top left to the bottom right of a random, solvable lake. Reaching the goal earns 1.

    `holes` is the probability that a cell is a hole. If the lake is `slippery`, a move is as likely to go to either
    side as straight ahead. With `pictures`, the lake is shown as a picture instead of as text.
    """

    def __init__(self, size: int = 4, holes: float = 0.2, slippery: bool = False, pictures: bool = False) -> None:
        grids.require_bool("pictures", pictures)
        grids.require_int("size", size, 3, 16)
        if not isinstance(holes, float) or not 0 < holes <= 0.5:
            raise ValueError(f"holes is the share of the ice that is broken, above 0 and up to 0.5, not {holes!r}")
        self._size = size
        self._hole_probability = holes
        self._slippery = slippery
        self._pictures = pictures
        self._cells = set(itertools.product(range(size), range(size)))
        self._goal = (size - 1, size - 1)

    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[Observation, dict[str, Any]]:
        self._rng = random.Random(seed)
        self._holes = grids.sample_level(options["split"], self._rng, self._generate_holes)
        self._player = START
        warning = " The ice is slippery: you may slide to either side." if self._slippery else ""
        instructions = PICTURE_INSTRUCTIONS if self._pictures else INSTRUCTIONS
        return self._observe(f"{instructions}{warning} {grids.HOW_TO_MOVE}"), {}

    def step(self, action: str) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        move = grids.parse_move(action)
        if move is None:
            return self._observe(grids.NO_MOVE), 0.0, False, False, {"success": False}
        if self._slippery:
            move = self._rng.choice([move, (move[1], move[0]), (-move[1], -move[0])])
        target = grids.shift(self._player, move)
        if target in self._cells:
            self._player = target
        won = self._player == self._goal
        terminated = won or self._player in self._holes
        return self._observe(), 1.0 if won else 0.0, terminated, False, {"success": won}

    def _generate_holes(self, rng: random.Random) -> list[Cell] | None:
        """Returns random holes, or None if they leave no path to the goal."""
        holes = [cell for cell in sorted(self._cells - {START, self._goal}) if rng.random() < self._hole_probability]
        reached = [START]
        unreached_ice = self._cells - {START, *holes}
        for cell in reached:  # A breadth-first search: the list grows during the loop.
            neighbours = unreached_ice & {grids.shift(cell, move) for move in grids.MOVES.values()}
            reached += neighbours
            unreached_ice -= neighbours
        return holes if self._goal in reached else None

    def _observe(self, heading: str = "") -> Observation:
        symbols = dict.fromkeys(self._holes, "O") | {self._goal: "G", self._player: "P"}
        shapes = grid_pictures.FROZEN_LAKE if self._pictures else None
        return grids.observe(heading, self._size, lambda cell: symbols.get(cell, "_"), shapes)
