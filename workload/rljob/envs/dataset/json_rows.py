"""Rows from JSON: one a line, an array of them, or one after another. Only a row at a time is in memory."""

import json
import re
from collections.abc import Collection, Iterator
from typing import IO, Any

from rljob.envs.dataset.columns import fold
from rljob.envs.dataset.options import MAX_ROW_SIZE, row_too_large
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")
_DECODER = json.JSONDecoder()


def read(text: IO[str], name: str, expected: Collection[str]) -> Iterator[Json]:
    """`expected` holds column names by which rows can be told from columns. Without any, no object is a table."""
    values = _Values(text, name)
    for count, (line, value) in enumerate(values):
        if not isinstance(value, dict):
            raise Refusal(Reason.INVALID_DATA, f"{name}, line {line}: a row must be an object with named columns.")
        alone = count == 0 and not values.in_array and values.at_end()
        yield from _unwrap(value, set(map(fold, expected)), name) if alone else [value]


def _unwrap(document: Json, expected: set[str], name: str) -> list[Json]:
    """A file that is one object may be a table in any of pandas' layouts, or hold its rows under one key."""
    if isinstance(columns := document.get("columns"), list) and isinstance(data := document.get("data"), list):
        return [dict(zip(columns, cells, strict=False)) for cells in data]
    for key in ("data", "rows", "records", "items", "tasks", "examples", "train"):
        if isinstance(rows := document.get(key), list) and rows and all(isinstance(row, dict) for row in rows):
            return rows
    values = list(document.values())
    if not (expected and values):
        return [document]
    if all(isinstance(value, dict) and value for value in values):
        is_numbered = all(key.isdigit() for value in values for key in value)
        has_columns = not expected.isdisjoint(map(fold, document))
        if is_numbered or (has_columns and all(value.keys() == values[0].keys() for value in values)):
            return [{column: cells.get(index) for column, cells in document.items()} for index in values[0]]
        return [document] if has_columns else values
    if all(isinstance(value, list) and not _is_conversation(value) for value in values):
        if len(set(map(len, values))) > 1:
            lengths = ", ".join(f"{column} has {len(cells)}" for column, cells in document.items())
            raise Refusal(Reason.INVALID_DATA, f"{name}: its columns differ in length: {lengths:.300}.")
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    return [document]


def _is_conversation(items: list[Any]) -> bool:
    return bool(items) and isinstance(items[0], dict) and "role" in items[0]


class _Values:
    def __init__(self, text: IO[str], name: str) -> None:
        self._text, self._name = text, name
        self._buffer, self._position, self._line = "", 0, 1
        self.in_array = False

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        while not self.at_end():
            if self._buffer[self._position] == ("]" if self.in_array else "["):
                self.in_array = not self.in_array
                self._position += 1
            else:
                yield self._line, self._decode()
        if self.in_array:
            raise Refusal(
                Reason.INVALID_DATA, f"{self._name}, line {self._line}: the file is cut short, before its last ]."
            )

    def at_end(self) -> bool:
        while True:
            between = _BETWEEN.match(self._buffer, self._position)
            self._advance(between.end() if between else self._position)
            if self._position < len(self._buffer):
                return False
            if not self._read_more():
                return True

    def _decode(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so an error that a line break follows is not for want of more text.
                if self._buffer.find("\n", error.pos) < 0 and self._read_more():
                    continue
                line = self._line + self._buffer[self._position : error.pos].rstrip().count("\n")
                row = "" if line == self._line else f", in the row that starts at line {self._line}"
                near = self._buffer[max(error.pos - 20, self._position) : error.pos + 20].strip().partition("\n")[0]
                cause = error.msg.removesuffix(" at").replace("Invalid control character", "Unterminated string")
                raise Refusal(
                    Reason.INVALID_DATA,
                    f"{self._name}, line {line}: this is not valid JSON ({cause}, near {near!r}){row}.",
                ) from None
            except (ValueError, RecursionError):
                problem = "a number there has thousands of digits, or values are nested too deeply"
                raise Refusal(Reason.INVALID_DATA, f"{self._name}, line {self._line}: {problem}.") from None
            self._advance(end)
            return value

    def _advance(self, end: int) -> None:
        self._line += self._buffer.count("\n", self._position, end)
        self._position = end

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._position
        if held >= MAX_ROW_SIZE:
            raise row_too_large(f"{self._name}, line {self._line}")
        more = self._text.read(min(max(2**20, held), MAX_ROW_SIZE - held))
        if more:
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)
