"""Settings and limits that the readers of all file formats share."""

from dataclasses import dataclass

from rljob.envs.rules import CURRENT_RULES
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

MAX_ROW_SIZE = 256 * 2**20


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading one data file."""

    encoding: str | None = None
    """The encoding of a text file, or None to detect it."""
    sheet: str | None = None
    """The sheet of a workbook, or None to choose it automatically."""
    rules: int = CURRENT_RULES
    keeps_bytes: bool = False
    """Whether binary values stay bytes, in a `BinaryRow`, so that images can be read. Otherwise they become text."""


def row_too_large(location: str) -> Refusal:
    return Refusal(
        Reason.INVALID_DATA, f"{location}: one row is over 256 MiB. If that is the whole table, save it as JSONL."
    )
