"""A sheet of an Excel or OpenDocument workbook, as the CSV that its program would export."""

import csv
import io
import itertools
from collections.abc import Collection
from typing import IO, Any

from python_calamine import CalamineError, CalamineWorkbook

from rljob.envs.dataset.columns import fold
from rljob.envs.dataset.csv_rows import HEADER_WITHIN_LINES
from rljob.rewards.answers import as_text
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason


def as_csv(file: IO[bytes], name: str, sheet: str | None, expected: Collection[str]) -> IO[str]:
    """Without `sheet`, that is the only one with cells, or the only one with an `expected` column."""
    try:
        workbook = CalamineWorkbook.from_filelike(file)
        sheets = {
            title: workbook.get_sheet_by_name(title, load_merged_cells=False).to_python(skip_empty_area=False)
            for title in workbook.sheet_names
            if sheet in (None, title)
        }
    except CalamineError as error:
        raise Refusal(Reason.INVALID_DATA, f"{name}: the workbook is damaged or has a password ({error}).") from None
    filled = [title for title, rows in sheets.items() if rows]
    candidates = [title for title in filled if _has_column(sheets[title], expected)] or filled
    if len(candidates) != 1:
        problem = f"has no sheet {sheet!r} with rows" if sheet else "has several sheets" if candidates else "is empty"
        raise Refusal(
            Reason.INVALID_DATA, f"{name} {problem}. Set subset to one of: {', '.join(workbook.sheet_names)}."
        )
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(as_text, row) for row in sheets[candidates[0]])
    text.seek(0)
    return text


def _has_column(rows: list[list[Any]], expected: Collection[str]) -> bool:
    cells = itertools.chain.from_iterable(rows[:HEADER_WITHIN_LINES])
    return not set(map(fold, expected)).isdisjoint(fold(cell) for cell in cells if isinstance(cell, str))
