"""Rows from delimited text, as spreadsheets save it: any usual delimiter, titles above the header, empty rows."""

import csv
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import IO

from rljob.envs.datasets.columns import fold
from rljob_api.base import Json
from rljob_api.errors import Refusal

DELIMITERS = ",\t;|"
HEADER_WITHIN_LINES = 50


def read(text: IO[str], name: str, expected: Collection[str], notice: Callable[[str], None]) -> Iterator[Json]:
    """`expected` holds column names by which the header can be known."""
    csv.field_size_limit(2**28)
    start = list(itertools.islice(text, HEADER_WITHIN_LINES))
    skipped, delimiter = _find_header(start, {fold(column) for column in expected})
    if any(line.strip(DELIMITERS + " \n") for line in start[:skipped]):
        notice(f"{name}: line {skipped + 1} is taken for the header, and what stands above it for a title.")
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
        raise Refusal("InvalidData", f"{name}, line {line}: a cell's double quotes are unclear ({error}).") from None


def _records(lines: Iterator[str], delimiter: str) -> Iterator[tuple[list[str], int]]:
    reader, read_so_far = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True), 0
    for cells in reader:
        yield cells, reader.line_num - read_so_far
        read_so_far = reader.line_num


def _tab_records(lines: Iterator[str]) -> Iterator[tuple[list[str], int]]:
    """Spreadsheets quote tab-separated cells, but most programs do not, and their cells may begin with a quote."""
    tabs = 0
    for line in lines:
        tabs = tabs or line.count("\t")
        more: list[str] = []
        try:
            quoted = next(_records(itertools.chain([line], _only_within_quotes(lines, more)), "\t"))
        except csv.Error:
            quoted = None
        each_is_a_row = tabs > 0 and all(each.count("\t") == tabs for each in (line, *more) if each.strip())
        if more and bool(quoted) == each_is_a_row:
            raise csv.Error(
                "the lines up to the next quote could be rows or one cell" if quoted else "one is never closed"
            )
        yield from [quoted] if quoted else ((each.split("\t"), 1) for each in (line, *more))


def _only_within_quotes(lines: Iterator[str], taken: list[str]) -> Iterator[str]:
    for line in lines:
        taken.append(line)
        yield line


def _find_header(lines: list[str], expected: set[str]) -> tuple[int, str]:
    """The first line with two known names; or with one, and wider than all above it; or else with several cells."""
    candidates = []
    for number, line in enumerate(lines):
        splits = {
            delimiter: [fold(cell) for cell in _cells(line, delimiter) if cell.strip()] for delimiter in DELIMITERS
        }
        known, width, _, delimiter = max(
            (len(expected.intersection(cells)), len(cells), line.count(delimiter), delimiter)
            for delimiter, cells in splits.items()
        )
        if width:
            # With a single column, a comma in a cell is only a comma.
            candidates.append((number, delimiter if delimiter in line else "\t", known, width))
    widest = list(itertools.accumulate((width for *_, width in candidates), max, initial=0))
    found = [each for each in candidates if each[2] > 1]
    found += [each for each, above in zip(candidates, widest, strict=False) if each[2] and each[3] > above]
    found += [each for each in candidates if each[3] > 1] + candidates
    return found[0][:2] if found else (0, ",")


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter), [])


def _check_header(cells: list[str], name: str, line: int) -> list[str]:
    named = [cell for cell in cells if cell]
    if twice := [cell for cell in named if named.count(cell) > 1]:
        raise Refusal("InvalidData", f"{name}, line {line}: two columns are named {twice[0]!r}. Rename one.")
    return cells
