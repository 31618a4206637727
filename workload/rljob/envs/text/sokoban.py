"""Push boxes onto their targets."""

import itertools
import random
from typing import Any, NamedTuple

from rljob.envs.text import grids
from rljob.envs.text.grids import Cell

RULES = (
    "You are P. Push every box X onto a target O. Walls are #, a box on a target is *, and you on one are +. "
    "You cannot pull a box, or push two."
)
STEP, PLACED, SOLVED = -0.1, 1.0, 10.0
WALL_SHARE = 0.15


class Level(NamedTuple):
    floor: list[Cell]
    targets: list[Cell]
    boxes: list[Cell]
    player: Cell


class Sokoban:
    """Each move costs 0.1, a box earns 1 on a target and loses it off, and solving earns 10.

    `size` includes the outer wall. Every level can be solved in at most `moves`.
    """

    def __init__(self, size: int = 6, boxes: int = 1, moves: int = 8) -> None:
        grids.require_whole("size", size, 5, 16)
        grids.require_whole("boxes", boxes, 1, size - 3)
        grids.require_whole("moves", moves, 2 * boxes, 200)
        self._size, self._count, self._moves = size, boxes, moves

    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        level = grids.level_for(options["split"], random.Random(seed), self._generate)
        self._floor, self._targets, self._boxes = set(level.floor), set(level.targets), set(level.boxes)
        self._player = level.player
        return f"{RULES} {grids.HOW_TO_MOVE}\n{self._draw()}", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if (move := grids.read_move(action)) is None:
            return f"{grids.NO_MOVE}\n{self._draw()}", STEP, False, False, {"success": False}
        placed_before = len(self._boxes & self._targets)
        ahead, beyond = grids.moved(self._player, move), grids.moved(self._player, move, 2)
        if ahead in self._boxes and beyond in self._floor - self._boxes:
            self._boxes ^= {ahead, beyond}
        if ahead in self._floor - self._boxes:
            self._player = ahead
        solved = self._boxes == self._targets
        reward = STEP + PLACED * (len(self._boxes & self._targets) - placed_before) + SOLVED * solved
        return self._draw(), reward, solved, False, {"success": solved}

    def _generate(self, chance: random.Random) -> Level | None:
        """Plays backwards from a solved room, pulling boxes, so that the same moves forwards solve it."""
        inside = range(1, self._size - 1)
        floor = [cell for cell in itertools.product(inside, inside) if chance.random() > WALL_SHARE]
        if len(floor) < 2 * self._count + 1:
            return None
        player, *targets = chance.sample(floor, self._count + 1)
        boxes = set(targets)
        for _ in range(self._moves):
            free = [move for move in grids.MOVES.values() if grids.moved(player, move) in set(floor) - boxes]
            if not free:
                return None
            pulls = [move for move in free if grids.moved(player, move, -1) in boxes]
            move = chance.choice(pulls if pulls and chance.random() < 0.7 else free)
            if move in pulls:
                boxes ^= {grids.moved(player, move, -1), player}
            player = grids.moved(player, move)
        return None if boxes & set(targets) else Level(floor, sorted(targets), sorted(boxes), player)

    def _draw(self) -> str:
        def symbol(cell: Cell) -> str:
            if cell not in self._floor:
                return "#"
            symbols = "P+" if cell == self._player else "X*" if cell in self._boxes else "_O"
            return symbols[cell in self._targets]

        return grids.draw(self._size, symbol)
