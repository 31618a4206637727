"""Rows from delimited text, as spreadsheets save it: any usual delimiter, titles above the header, empty rows."""

import csv
import itertools
from collections.abc import Collection, Iterator
from typing import IO

from rljob.envs.datasets.columns import fold
from rljob_api.base import Json
from rljob_api.errors import Refusal

DELIMITERS = ",\t;|"
HEADER_WITHIN_LINES = 50


def read(text: IO[str], name: str, expected: Collection[str]) -> Iterator[Json]:
    """`expected` holds column names by which the header can be known."""
    csv.field_size_limit(2**28)
    start = list(itertools.islice(text, HEADER_WITHIN_LINES))
    skipped, delimiter = _find_header(start, {fold(column) for column in expected})
    lines = itertools.chain(start[skipped:], text)
    records = _tab_records(lines) if delimiter == "\t" else _records(lines, delimiter)
    header: list[str] = []
    line = skipped + 1
    try:
        for cells, length in records:
            cells = [cell.strip() for cell in cells]
            if not header:
                header = _check_header(cells, name, line)
            elif any(cells[len(header) :]):
                raise Refusal(
                    "InvalidData",
                    f"{name}, line {line}: {len(cells)} cells under a header of {len(header)}. "
                    f"Put a cell that holds {delimiter!r} in double quotes.",
                )
            elif any(cells) and cells != header:
                yield {column: cell for column, cell in itertools.zip_longest(header, cells, fillvalue="") if column}
            line += length
    except csv.Error as error:
        raise Refusal("InvalidData", f"{name}, line {line}: a cell's double quotes do not match ({error}).") from None


def _records(lines: Iterator[str], delimiter: str) -> Iterator[tuple[list[str], int]]:
    reader, read_so_far = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True), 0
    for cells in reader:
        yield cells, reader.line_num - read_so_far
        read_so_far = reader.line_num


def _tab_records(lines: Iterator[str]) -> Iterator[tuple[list[str], int]]:
    """Spreadsheets quote tab-separated cells, but most programs do not, and their cells may begin with a quote."""
    for line in lines:
        taken: list[str] = []
        try:
            yield next(_records(itertools.chain([line], _only_within_quotes(lines, taken)), "\t"))
        except csv.Error:
            if taken:
                raise
            yield line.split("\t"), 1


def _only_within_quotes(lines: Iterator[str], taken: list[str]) -> Iterator[str]:
    for line in lines:
        taken.append(line)
        yield line


def _find_header(lines: list[str], expected: set[str]) -> tuple[int, str]:
    def rank(candidate: tuple[int, str]) -> tuple[bool, bool, int, int]:
        number, delimiter = candidate
        cells = [fold(cell) for cell in next(csv.reader([lines[number]], delimiter=delimiter), []) if cell.strip()]
        known = len(expected.intersection(cells))
        return known > 0, len(cells) > 1, -number, len(cells)

    candidates = itertools.product((number for number, line in enumerate(lines) if line.strip()), DELIMITERS)
    number, delimiter = max(candidates, key=rank, default=(0, ","))
    # With a single column, a comma in a cell is only a comma.
    return number, delimiter if lines and delimiter in lines[number] else "\t"


def _check_header(cells: list[str], name: str, line: int) -> list[str]:
    named = [cell for cell in cells if cell]
    if twice := [cell for cell in named if named.count(cell) > 1]:
        raise Refusal("InvalidData", f"{name}, line {line}: two columns are named {twice[0]!r}. Rename one.")
    return cells
