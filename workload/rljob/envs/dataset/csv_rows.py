"""Rows from delimited text, as spreadsheets save it: any usual delimiter, titles above the header, empty rows."""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import IO, Any

from rljob.envs.dataset.columns import fold
from rljob.envs.dataset.options import MAX_ROW_SIZE, row_too_large
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

DELIMITERS = ",\t;|"
HEADER_WITHIN_LINES = 50


class DelimitedRow(dict[str, Any]):
    """A row of delimited text. Its delimiter hints at how its numbers are written."""

    delimiter = ","


def read(
    text: IO[str],
    name: str,
    expected: Collection[str],
    notice: Callable[[str], None],
    delimiters: str = DELIMITERS,
    even_rows: bool = True,
) -> Iterator[Json]:
    """`expected` holds column names by which the header can be known. With `even_rows`, all must have as many cells."""
    csv.field_size_limit(MAX_ROW_SIZE)
    remaining = _lines(text, name)
    start = list(itertools.islice(remaining, HEADER_WITHIN_LINES))
    skipped, delimiter = _find_header(start, {fold(column) for column in expected}, delimiters)
    if any(line.strip(DELIMITERS + " \n") for line in start[:skipped]):
        notice(f"{name}: line {skipped + 1} is taken for the header, and what stands above it for a title.")
    records = _numbered(itertools.chain(start[skipped:], remaining), delimiter, name, skipped + 1)
    line, header = next(records, (0, []))
    _check_header(header, name, line)
    rows = ((line, cells) for line, cells in records if any(cells) and cells != header)
    first: tuple[int, int] | None = None
    for line, cells in _without_total(rows, name, notice):
        first = first or (line, len(cells))
        fix = f"Put a cell that holds {delimiter!r} in double quotes"
        if any(cells[len(header) :]):
            raise Refusal(
                Reason.INVALID_DATA, f"{name}, line {line}: {len(cells)} cells under a header of {len(header)}. {fix}."
            )
        if even_rows and len(cells) != first[1]:
            raise Refusal(
                Reason.INVALID_DATA,
                f"{name}: line {first[0]} has {first[1]} cells, and line {line} has {len(cells)}, so a cell may have "
                f"been split. {fix}, and give every row all its cells.",
            )
        row = DelimitedRow(
            (column, cell) for column, cell in itertools.zip_longest(header, cells, fillvalue="") if column
        )
        row.delimiter = delimiter
        yield row


def _lines(text: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, MAX_ROW_SIZE + 1), ""), 1):
        if len(line) > MAX_ROW_SIZE:
            raise row_too_large(f"{name}, line {number}")
        yield line


def _numbered(lines: Iterator[str], delimiter: str, name: str, line: int) -> Iterator[tuple[int, list[str]]]:
    """Each record's first line, and its cells."""
    try:
        for cells, length in _tab_records(lines) if delimiter == "\t" else _records(lines, delimiter):
            if sum(map(len, cells)) > MAX_ROW_SIZE:
                raise row_too_large(f"{name}, line {line}")
            yield line, [cell.strip() for cell in cells]
            line += length
    except csv.Error as error:
        raise Refusal(
            Reason.INVALID_DATA, f"{name}, line {line}: a cell's double quotes are unclear ({error})."
        ) from None


def _without_total(
    rows: Iterator[tuple[int, list[str]]], name: str, notice: Callable[[str], None]
) -> Iterator[tuple[int, list[str]]]:
    """A spreadsheet may end with a row of sums."""
    if (last := next(rows, None)) is None:
        return
    for row in rows:
        yield last
        last = row
    label = next(cell for cell in last[1] if cell)
    if label.lower().rstrip(":") in ("total", "totals", "grand total", "sum"):
        notice(f"{name}: the last row, {label!r}, is taken for a spreadsheet's sums, and is left out.")
    else:
        yield last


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


def _find_header(lines: list[str], expected: set[str], delimiters: str) -> tuple[int, str]:
    """The first line with two known names; or with one, and wider than all above it; or else with several cells."""
    candidates = []
    for number, line in enumerate(lines):
        splits = {
            delimiter: [fold(cell) for cell in _cells(line, delimiter) if cell.strip()] for delimiter in delimiters
        }
        known, width, _, delimiter = max(
            (len(expected.intersection(cells)), len(cells), line.count(delimiter), delimiter)
            for delimiter, cells in splits.items()
        )
        if width:
            # With a single column, a comma in a cell is only a comma.
            candidates.append(
                (number, delimiter if delimiter in line or "\t" not in delimiters else "\t", known, width)
            )
    widest = list(itertools.accumulate((width for *_, width in candidates), max, initial=0))
    found = [each for each in candidates if each[2] > 1]
    found += [each for each, above in zip(candidates, widest, strict=False) if each[2] and each[3] > above]
    found += [each for each in candidates if each[3] > 1] + candidates
    return found[0][:2] if found else (0, ",")


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter), [])


def _check_header(cells: list[str], name: str, line: int) -> None:
    if twice := [cell for cell, count in Counter(cells).items() if cell and count > 1]:
        raise Refusal(Reason.INVALID_DATA, f"{name}, line {line}: two columns are named {twice[0]!r}. Rename one.")
