"""Reads CSV and TSV as spreadsheets save them: with any usual delimiter, titles above the header, and empty rows."""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import IO, Any, NamedTuple

from rljob.envs.dataset.read_options import MAX_ROW_SIZE, row_too_large
from rljob.envs.dataset.row_values import normalise_name
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

DELIMITERS = ",\t;|"
# The header is searched for in this many lines at the start of the file.
HEADER_SEARCH_LINES = 50


class DelimitedRow(dict[str, Any]):
    """A row of a CSV or TSV file. It records the file's delimiter, which hints at the decimal mark of its numbers."""

    delimiter = ","


class _HeaderCandidate(NamedTuple):
    """A line that may be the header, with the delimiter that suits it best."""

    line_index: int
    delimiter: str
    expected_names: int
    """The number of expected column names among its cells."""
    width: int
    """The number of its cells that are not empty."""


def read(
    text: IO[str],
    name: str,
    expected: Collection[str],
    notice: Callable[[str], None],
    delimiters: str = DELIMITERS,
    equal_widths: bool = True,
) -> Iterator[Json]:
    """Yields the rows of the file `name`. Empty rows, repeated headers and a final row of totals are skipped.

    `expected` holds column names that identify the header. With `equal_widths`, a file is refused if its rows do not
    all have the same number of cells.
    """
    csv.field_size_limit(MAX_ROW_SIZE)
    lines = _read_lines(text, name)
    first_lines = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    header_index, delimiter = _find_header(first_lines, {normalise_name(column) for column in expected}, delimiters)
    if any(line.strip(DELIMITERS + " \n") for line in first_lines[:header_index]):
        notice(f"{name}: line {header_index + 1} is read as the header, and the lines above it as a title.")
    records = _numbered_records(itertools.chain(first_lines[header_index:], lines), delimiter, name, header_index + 1)
    header_line, header = next(records, (0, []))
    _check_header(header, name, header_line)
    data_records = ((line, cells) for line, cells in records if any(cells) and cells != header)
    fix = f"Put a cell that holds {delimiter!r} in double quotes"
    first_line = None
    first_width = 0
    for line, cells in _without_totals_row(data_records, name, notice):
        if first_line is None:
            first_line = line
            first_width = len(cells)
        if any(cells[len(header) :]):
            raise Refusal(
                Reason.INVALID_DATA, f"{name}, line {line}: {len(cells)} cells under a header of {len(header)}. {fix}."
            )
        if equal_widths and len(cells) != first_width:
            raise Refusal(
                Reason.INVALID_DATA,
                f"{name}: line {first_line} has {first_width} cells, and line {line} has {len(cells)}, so a cell may "
                f"have been split. {fix}, and give every row all its cells.",
            )
        row = DelimitedRow(
            (column, cell) for column, cell in itertools.zip_longest(header, cells, fillvalue="") if column
        )
        row.delimiter = delimiter
        yield row


def _read_lines(text: IO[str], name: str) -> Iterator[str]:
    """Yields the lines of a file, and refuses one that is too long before all of it is in memory."""
    for number, line in enumerate(iter(partial(text.readline, MAX_ROW_SIZE + 1), ""), 1):
        if len(line) > MAX_ROW_SIZE:
            raise row_too_large(f"{name}, line {number}")
        yield line


def _numbered_records(
    lines: Iterator[str], delimiter: str, name: str, line_number: int
) -> Iterator[tuple[int, list[str]]]:
    """Yields the line on which each record starts, counting from `line_number`, and the record's stripped cells."""
    records = _parse_tsv(lines) if delimiter == "\t" else _parse_csv(lines, delimiter)
    try:
        for cells, line_count in records:
            if sum(map(len, cells)) > MAX_ROW_SIZE:
                raise row_too_large(f"{name}, line {line_number}")
            yield line_number, [cell.strip() for cell in cells]
            line_number += line_count
    except csv.Error as error:
        raise Refusal(
            Reason.INVALID_DATA, f"{name}, line {line_number}: a cell's double quotes are unclear ({error})."
        ) from None


def _without_totals_row(
    records: Iterator[tuple[int, list[str]]], name: str, notice: Callable[[str], None]
) -> Iterator[tuple[int, list[str]]]:
    """Yields the records, except a last one that is labelled as a spreadsheet's totals."""
    last = next(records, None)
    if last is None:
        return
    for record in records:
        yield last
        last = record
    _, cells = last
    label = next(cell for cell in cells if cell)
    if label.lower().rstrip(":") in ("total", "totals", "grand total", "sum"):
        notice(f"{name}: the last row, {label!r}, looks like a spreadsheet's sums, and is left out.")
    else:
        yield last


def _parse_csv(lines: Iterator[str], delimiter: str) -> Iterator[tuple[list[str], int]]:
    """Yields each record's cells, and the number of lines that it spans."""
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    lines_read = 0
    for cells in reader:
        yield cells, reader.line_num - lines_read
        lines_read = reader.line_num


def _parse_tsv(lines: Iterator[str]) -> Iterator[tuple[list[str], int]]:
    """Like `_parse_csv`, but decides for each record whether its double quotes are quoting or plain text.

    Spreadsheets quote tab-separated cells. Most other programs do not, and their cells may begin with a double quote.
    """
    tabs_per_row = 0
    for line in lines:
        tabs_per_row = tabs_per_row or line.count("\t")
        # The parser reads further lines only while it is inside a quoted cell.
        further_lines: list[str] = []
        try:
            quoted_record = next(_parse_csv(itertools.chain([line], _recording(lines, further_lines)), "\t"))
        except csv.Error:
            quoted_record = None
        consumed = [line, *further_lines]
        lines_are_rows = tabs_per_row > 0 and all(text.count("\t") == tabs_per_row for text in consumed if text.strip())
        if further_lines and quoted_record and lines_are_rows:
            raise csv.Error("the lines up to the next quote could be rows or one cell")
        if further_lines and not quoted_record and not lines_are_rows:
            raise csv.Error("one is never closed")
        if quoted_record:
            yield quoted_record
        else:
            yield from ((text.split("\t"), 1) for text in consumed)


def _recording(lines: Iterator[str], consumed: list[str]) -> Iterator[str]:
    """Yields from `lines`, and appends each line that it yields to `consumed`."""
    for line in lines:
        consumed.append(line)
        yield line


def _find_header(lines: list[str], expected: set[str], delimiters: str) -> tuple[int, str]:
    """Returns the index of the header line, and the delimiter.

    In order of preference, the header is the first line that has: two `expected` names; one such name, and more cells
    than any line above it; several cells; any cell.
    """
    candidates = [_header_candidate(index, line, expected, delimiters) for index, line in enumerate(lines)]
    candidates = [candidate for candidate in candidates if candidate.width]
    widest_above = itertools.accumulate((candidate.width for candidate in candidates), max, initial=0)
    ranked = [candidate for candidate in candidates if candidate.expected_names > 1]
    ranked += [
        candidate
        for candidate, widest in zip(candidates, widest_above, strict=False)
        if candidate.expected_names and candidate.width > widest
    ]
    ranked += [candidate for candidate in candidates if candidate.width > 1]
    ranked += candidates
    return (ranked[0].line_index, ranked[0].delimiter) if ranked else (0, ",")


def _header_candidate(index: int, line: str, expected: set[str], delimiters: str) -> _HeaderCandidate:
    """Splits the line at the delimiter that gives the most expected names, or else the most cells."""
    scores = []
    for delimiter in delimiters:
        cells = next(csv.reader([line], delimiter=delimiter), [])
        names = [normalise_name(cell) for cell in cells if cell.strip()]
        scores.append((len(expected.intersection(names)), len(names), line.count(delimiter), delimiter))
    expected_names, width, _, delimiter = max(scores)
    if delimiter not in line and "\t" in delimiters:
        delimiter = "\t"  # The file has a single column, so a comma in a cell must not split it.
    return _HeaderCandidate(index, delimiter, expected_names, width)


def _check_header(cells: list[str], name: str, line: int) -> None:
    if repeated := [cell for cell, count in Counter(cells).items() if cell and count > 1]:
        raise Refusal(Reason.INVALID_DATA, f"{name}, line {line}: two columns are named {repeated[0]!r}. Rename one.")
