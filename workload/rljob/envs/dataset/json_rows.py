"""Reads rows from JSON Lines, a JSON array, or concatenated JSON objects.

These are streamed. Only a file that is a single object, such as a table that pandas saved, is parsed all at once.
"""

import json
import re
from collections.abc import Collection, Iterator
from typing import IO, Any

from rljob.envs.dataset.read_options import MAX_ROW_SIZE, row_too_large
from rljob.envs.dataset.row_values import normalise_name
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

# Matches what may stand between values: whitespace, commas, byte order marks, and DOS's end-of-file character.
_SEPARATORS = re.compile(r"[\s,\ufeff\x1a]*")
_DECODER = json.JSONDecoder()


def read(text: IO[str], name: str, expected: Collection[str]) -> Iterator[Json]:
    """Yields the rows of the file `name`.

    If the file is a single object, the `expected` column names decide whether its keys are columns or row labels. If
    `expected` is empty, the keys are taken as neither, so an object without a list of rows in it is the only row.
    """
    values = _JsonValueStream(text, name)
    for index, (line, value) in enumerate(values):
        if not isinstance(value, dict):
            raise Refusal(Reason.INVALID_DATA, f"{name}, line {line}: a row must be an object with named columns.")
        is_whole_file = index == 0 and not values.in_array and values.at_end()
        if is_whole_file:
            yield from _rows_in_document(value, set(map(normalise_name, expected)), name)
        else:
            yield value


def _rows_in_document(document: Json, expected: set[str], name: str) -> list[Json]:
    """Returns the rows of a file that is a single object.

    The object may be a table in any of pandas' layouts, hold a list of rows under one key, or be the only row.
    """
    columns = document.get("columns")
    data = document.get("data")
    has_list_rows = isinstance(data, list) and all(isinstance(cells, list) for cells in data)
    if isinstance(columns, list) and isinstance(data, list) and has_list_rows:  # pandas' orient="split"
        return [dict(zip(columns, cells, strict=False)) for cells in data]
    for key in ("data", "rows", "records", "items", "tasks", "examples", "train"):
        rows = document.get(key)
        if isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows):
            return rows
    values = list(document.values())
    if not (expected and values):
        return [document]
    if all(isinstance(value, dict) and value for value in values):
        is_numbered = all(key.isdigit() for value in values for key in value)
        has_columns = not expected.isdisjoint(map(normalise_name, document))
        if is_numbered or (has_columns and all(value.keys() == values[0].keys() for value in values)):
            # pandas' orient="columns"
            return [{column: cells.get(index) for column, cells in document.items()} for index in values[0]]
        return [document] if has_columns else values  # The only row, or pandas' orient="index"
    if all(isinstance(value, list) and not _is_conversation(value) for value in values):  # A list for each column
        if len(set(map(len, values))) > 1:
            lengths = ", ".join(f"{column} has {len(cells)}" for column, cells in document.items())
            raise Refusal(Reason.INVALID_DATA, f"{name}: its columns differ in length: {lengths:.300}.")
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    return [document]


def _is_conversation(values: list[Any]) -> bool:
    return bool(values) and isinstance(values[0], dict) and "role" in values[0]


class _JsonValueStream:
    """Iterates over a file's JSON values with their line numbers. A top-level array yields its elements."""

    def __init__(self, text: IO[str], name: str) -> None:
        self._text = text
        self._name = name
        self._buffer = ""
        self._position = 0
        self._line = 1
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
        """Skips any separators, and returns whether the file ends there."""
        while True:
            separators = _SEPARATORS.match(self._buffer, self._position)
            self._advance(separators.end() if separators else self._position)
            if self._position < len(self._buffer):
                return False
            if not self._read_more():
                return True

    def _decode(self) -> Any:
        """Parses the value at the current position, reading more of the file until the value is complete."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so more text cannot fix an error that is followed by a line break.
                if self._buffer.find("\n", error.pos) < 0 and self._read_more():
                    continue
                raise self._syntax_error(error) from None
            except (ValueError, RecursionError):
                problem = "a number there has thousands of digits, or values are nested too deeply"
                raise Refusal(Reason.INVALID_DATA, f"{self._name}, line {self._line}: {problem}.") from None
            self._advance(end)
            return value

    def _syntax_error(self, error: json.JSONDecodeError) -> Refusal:
        line = self._line + self._buffer[self._position : error.pos].rstrip().count("\n")
        row_start = "" if line == self._line else f", in the row that starts at line {self._line}"
        excerpt = self._buffer[max(error.pos - 20, self._position) : error.pos + 20].strip().partition("\n")[0]
        cause = error.msg.removesuffix(" at").replace("Invalid control character", "Unterminated string")
        return Refusal(
            Reason.INVALID_DATA,
            f"{self._name}, line {line}: this is not valid JSON ({cause}, near {excerpt!r}){row_start}.",
        )

    def _advance(self, end: int) -> None:
        self._line += self._buffer.count("\n", self._position, end)
        self._position = end

    def _read_more(self) -> bool:
        """Extends the unparsed text by 1 MiB, or doubles it if that is more. Returns False at the end of the file."""
        unparsed = len(self._buffer) - self._position
        if unparsed >= MAX_ROW_SIZE:
            raise row_too_large(f"{self._name}, line {self._line}")
        chunk = self._text.read(min(max(2**20, unparsed), MAX_ROW_SIZE - unparsed))
        if not chunk:
            return False
        self._buffer = self._buffer[self._position :] + chunk
        self._position = 0
        return True
