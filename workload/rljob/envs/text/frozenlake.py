"""Cross a frozen lake without falling into a hole."""

import itertools
import random
from typing import Any

from rljob.envs.text import grids
from rljob.envs.text.grids import Cell


class FrozenLake:
    """From the top left to the bottom right, on a new lake each time. Reaching the goal earns 1."""

    def __init__(self, size: int = 4, holes: float = 0.2, slippery: bool = False) -> None:
        grids.require_whole("size", size, 3, 16)
        if not isinstance(holes, float) or not 0 < holes <= 0.5:
            raise ValueError(f"holes is the share of the ice that is broken, above 0 and up to 0.5, not {holes!r}")
        self._size, self._share, self._slippery = size, holes, slippery
        self._cells = set(itertools.product(range(size), range(size)))
        self._goal = (size - 1, size - 1)

    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        self._chance = random.Random(seed)
        self._holes = grids.level_for(options["split"], self._chance, self._generate)
        self._player = (0, 0)
        warning = " The ice is slippery: you may slide to either side." if self._slippery else ""
        return (
            f"You are P. Reach G over the ice _, and avoid the holes O.{warning} {grids.HOW_TO_MOVE}\n{self._draw()}",
            {},
        )

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if (move := grids.read_move(action)) is None:
            return f"{grids.NO_MOVE}\n{self._draw()}", 0.0, False, False, {"success": False}
        if self._slippery:
            move = self._chance.choice([move, (move[1], move[0]), (-move[1], -move[0])])
        if (target := grids.moved(self._player, move)) in self._cells:
            self._player = target
        won = self._player == self._goal
        return self._draw(), float(won), won or self._player in self._holes, False, {"success": won}

    def _generate(self, chance: random.Random) -> list[Cell] | None:
        holes = [cell for cell in sorted(self._cells - {(0, 0), self._goal}) if chance.random() < self._share]
        reached, ice = [(0, 0)], self._cells - {(0, 0), *holes}
        for cell in reached:
            near = ice & {grids.moved(cell, move) for move in grids.MOVES.values()}
            reached += near
            ice -= near
        return holes if self._goal in reached else None

    def _draw(self) -> str:
        symbols = dict.fromkeys(self._holes, "O") | {self._goal: "G", self._player: "P"}
        return grids.draw(self._size, lambda cell: symbols.get(cell, "_"))
