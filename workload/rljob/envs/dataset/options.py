"""How a data set's files are read."""

from dataclasses import dataclass

from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

# A run records the edition that it started with, and keeps the tasks that it had under it.
# Edition 1 trained on more files, dropped columns such as `system`, and refused fewer rows.
RULES = 2
MAX_ROW_SIZE = 256 * 2**20


@dataclass(frozen=True)
class ReadOptions:
    encoding: str | None = None
    sheet: str | None = None
    rules: int = RULES


def row_too_large(place: str) -> Refusal:
    return Refusal(
        Reason.INVALID_DATA, f"{place}: one row is over 256 MiB. If that is the whole table, save it as JSONL."
    )
