"""Converts a sheet of an Excel or OpenDocument workbook to the CSV that a spreadsheet program would export."""

import csv
import io
import itertools
from collections.abc import Collection
from typing import IO, Any

from python_calamine import CalamineError, CalamineWorkbook

from rljob.envs.dataset.csv_rows import HEADER_SEARCH_LINES
from rljob.envs.dataset.row_values import normalise_name
from rljob.rewards.answers import as_text
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason


def as_csv(file: IO[bytes], name: str, sheet: str | None, expected: Collection[str]) -> IO[str]:
    """Returns `sheet` as CSV. If that is None, uses the only sheet with an `expected` column, or with any cells."""
    try:
        workbook = CalamineWorkbook.from_filelike(file)
        sheets = {
            title: workbook.get_sheet_by_name(title, load_merged_cells=False).to_python(skip_empty_area=False)
            for title in workbook.sheet_names
            if sheet in (None, title)
        }
    except CalamineError as error:
        raise Refusal(Reason.INVALID_DATA, f"{name}: the workbook is damaged or has a password ({error}).") from None
    non_empty = [title for title, rows in sheets.items() if rows]
    candidates = [title for title in non_empty if _has_expected_column(sheets[title], expected)] or non_empty
    if len(candidates) != 1:
        if sheet:
            problem = f"has no sheet {sheet!r} with rows"
        elif candidates:
            problem = "has several sheets"
        else:
            problem = "is empty"
        raise Refusal(
            Reason.INVALID_DATA, f"{name} {problem}. Set subset to one of: {', '.join(workbook.sheet_names)}."
        )
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(as_text, row) for row in sheets[candidates[0]])
    text.seek(0)
    return text


def _has_expected_column(rows: list[list[Any]], expected: Collection[str]) -> bool:
    cells = itertools.chain.from_iterable(rows[:HEADER_SEARCH_LINES])
    names = (normalise_name(cell) for cell in cells if isinstance(cell, str))
    return not set(map(normalise_name, expected)).isdisjoint(names)
