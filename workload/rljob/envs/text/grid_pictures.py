"""Draws the boards of the built-in grid games, from the symbols of their text form."""

from collections.abc import Callable

import PIL.Image
import PIL.ImageDraw

CELL_PIXELS = 32
GROUND = "#f4f1e8"
GRID_LINE = "#c8c3b4"
# The shapes of a cell from back to front, each with its outline, its margin in pixels, and its colour.
Shapes = tuple[tuple[str, int, str], ...]
PLAYER = ("ellipse", 7, "#1f5fd6")
BOX = ("rectangle", 5, "#b8741a")
TARGET = ("rectangle", 1, "#35b24a")
SOKOBAN: dict[str, Shapes] = {
    "#": (("rectangle", 0, "#3a3a3a"),),
    "O": (TARGET,),
    "X": (BOX,),
    "*": (TARGET, BOX),
    "P": (PLAYER,),
    "+": (TARGET, PLAYER),
}
FROZEN_LAKE: dict[str, Shapes] = {"O": (("rectangle", 1, "#101010"),), "G": (TARGET,), "P": (PLAYER,)}


def draw(size: int, symbol: Callable[[tuple[int, int]], str], shapes: dict[str, Shapes]) -> PIL.Image.Image:
    """Returns a picture of a square grid, with the shapes of `symbol((row, column))` in each cell."""
    picture = PIL.Image.new("RGB", (size * CELL_PIXELS, size * CELL_PIXELS), GROUND)
    canvas = PIL.ImageDraw.Draw(picture)
    for row in range(size):
        for column in range(size):
            canvas.rectangle(_bounds(row, column, 0), outline=GRID_LINE)
            for outline, margin, colour in shapes.get(symbol((row, column)), ()):
                getattr(canvas, outline)(_bounds(row, column, margin), fill=colour)
    return picture


def _bounds(row: int, column: int, margin: int) -> tuple[int, int, int, int]:
    left = column * CELL_PIXELS + margin
    top = row * CELL_PIXELS + margin
    extent = CELL_PIXELS - 1 - 2 * margin
    return left, top, left + extent, top + extent
