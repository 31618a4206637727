"""The built-in Sokoban environment: push boxes onto their targets."""

import itertools
import random
from typing import Any, NamedTuple

from rljob.envs.text import grid_pictures, grids
from rljob.envs.text.grids import Cell, Observation

INSTRUCTIONS = (
    "You are P. Push every box X onto a target O. Walls are #, a box on a target is *, and you on one are +. "
    "You cannot pull a box, or push two."
)
PICTURE_INSTRUCTIONS = (
    "You are the blue disc. Push every brown box onto a green square. Walls are dark grey. "
    "You cannot pull a box, or push two."
)
STEP_REWARD = -0.1
BOX_PLACED_REWARD = 1.0
SOLVED_REWARD = 10.0
WALL_PROBABILITY = 0.15
# How often the level generator insists on pulling a box when it can.
PULL_PROBABILITY = 0.7


class Level(NamedTuple):
    """A room at the start of an episode. Its `repr` decides its split, so the class and field names must not change."""

    floor: list[Cell]
    targets: list[Cell]
    boxes: list[Cell]
    player: Cell


class Sokoban:
    """Sokoban in a random room.

    Each move costs 0.1. Pushing a box onto a target earns 1, pushing it off costs 1, and solving the level earns 10.
    `size` includes the outer wall. Every level can be solved in at most `moves` moves. With `pictures`, the room is
    shown as a picture instead of as text.
    """

    def __init__(self, size: int = 6, boxes: int = 1, moves: int = 8, pictures: bool = False) -> None:
        grids.require_bool("pictures", pictures)
        grids.require_int("size", size, 5, 16)
        grids.require_int("boxes", boxes, 1, size - 3)
        grids.require_int("moves", moves, 2 * boxes, 200)
        self._size = size
        self._box_count = boxes
        self._moves = moves
        self._pictures = pictures

    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[Observation, dict[str, Any]]:
        level = grids.sample_level(options["split"], random.Random(seed), self._generate_level)
        self._floor = set(level.floor)
        self._targets = set(level.targets)
        self._boxes = set(level.boxes)
        self._player = level.player
        instructions = PICTURE_INSTRUCTIONS if self._pictures else INSTRUCTIONS
        return self._observe(f"{instructions} {grids.HOW_TO_MOVE}"), {}

    def step(self, action: str) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        move = grids.parse_move(action)
        if move is None:
            return self._observe(grids.NO_MOVE), STEP_REWARD, False, False, {"success": False}
        placed_before = len(self._boxes & self._targets)
        ahead = grids.shift(self._player, move)
        beyond = grids.shift(self._player, move, 2)
        if ahead in self._boxes and beyond in self._floor - self._boxes:
            self._boxes.remove(ahead)
            self._boxes.add(beyond)
        if ahead in self._floor - self._boxes:
            self._player = ahead
        reward = STEP_REWARD + BOX_PLACED_REWARD * (len(self._boxes & self._targets) - placed_before)
        solved = self._boxes == self._targets
        if solved:
            reward += SOLVED_REWARD
        return self._observe(), reward, solved, False, {"success": solved}

    def _generate_level(self, rng: random.Random) -> Level | None:
        """Returns a solvable level, or None if the random choices led to none.

        It starts from a solved room and walks at random, pulling boxes. The reverse of that walk is a solution.
        """
        inside = range(1, self._size - 1)
        floor = [cell for cell in itertools.product(inside, inside) if rng.random() > WALL_PROBABILITY]
        if len(floor) < 2 * self._box_count + 1:
            return None
        player, *targets = rng.sample(floor, self._box_count + 1)
        boxes = set(targets)
        for _ in range(self._moves):
            open_moves = [move for move in grids.MOVES.values() if grids.shift(player, move) in set(floor) - boxes]
            if not open_moves:
                return None
            pulls = [move for move in open_moves if grids.shift(player, move, -1) in boxes]
            move = rng.choice(pulls if pulls and rng.random() < PULL_PROBABILITY else open_moves)
            if move in pulls:
                boxes.remove(grids.shift(player, move, -1))
                boxes.add(player)
            player = grids.shift(player, move)
        return None if boxes & set(targets) else Level(floor, sorted(targets), sorted(boxes), player)

    def _observe(self, heading: str = "") -> Observation:
        def symbol(cell: Cell) -> str:
            if cell not in self._floor:
                return "#"
            is_target = cell in self._targets
            if cell == self._player:
                return "+" if is_target else "P"
            if cell in self._boxes:
                return "*" if is_target else "X"
            return "O" if is_target else "_"

        return grids.observe(heading, self._size, symbol, grid_pictures.SOKOBAN if self._pictures else None)
