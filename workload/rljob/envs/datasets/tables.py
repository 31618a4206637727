"""Rows from a data file of any supported format. The content decides the format, not the name."""

import gzip
import json
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import IO, Any, cast

from rljob.envs.datasets import csv_rows, json_rows, text
from rljob_api.base import Json
from rljob_api.errors import Refusal

_EXPORT = "Export it as JSONL, CSV or Parquet."
NOT_DATA = {
    b"version https://git-lfs": "this is a Git LFS pointer, not the data. Fetch the data with: git lfs pull",
    b"PK\x03\x04": f"this is a zip archive or an Excel workbook. {_EXPORT}",
    b"\xd0\xcf\x11\xe0": f"this is an Excel workbook. {_EXPORT}",
    b"ARROW1": f"this is an Arrow file. {_EXPORT}",
    b"\xff\xff\xff\xff": f"this is an Arrow file. {_EXPORT}",
    b"\x28\xb5\x2f\xfd": "this is compressed with zstd. Unpack it, or use gzip.",
    b"\xfd7zXZ": "this is compressed with xz. Unpack it, or use gzip.",
    b"BZh9": "this is compressed with bzip2. Unpack it, or use gzip.",
    b"<!DOCTYPE": "this is a web page, not the data. Download the raw file.",
    b"<html": "this is a web page, not the data. Download the raw file.",
}


def read(file: IO[bytes], name: str, expected: Collection[str], notice: Callable[[str], None]) -> Iterator[Json]:
    """`expected` holds column names by which a header can be known."""
    try:
        yield from _read(file, name, expected, notice)
    except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeError) as error:
        raise Refusal("InvalidData", f"{name}: the file is damaged or cut short ({error}).") from None


def _read(file: IO[bytes], name: str, expected: Collection[str], notice: Callable[[str], None]) -> Iterator[Json]:
    start = file.read(64)
    file.seek(0)
    for mark, problem in NOT_DATA.items():
        if start.startswith(mark):
            raise Refusal("InvalidData", f"{name}: {problem}")
    if start.startswith(b"\x1f\x8b"):
        return _read(cast(IO[bytes], gzip.GzipFile(fileobj=file)), name, expected, notice)
    if start.startswith(b"PAR1"):
        return _parquet_rows(file, name)

    encoding = text.encoding_of(file, name)
    if encoding == "cp1252":
        notice(f"{name} is not UTF-8, and was read as Windows-1252. If its accents look wrong, save it as UTF-8.")
    stream = text.open_text(file, encoding)
    first = "".join(stream.read(4096).split())
    stream.seek(0)
    if first.startswith(("{", "[{", "[]", "[[", '["')) or ".json" in name.rpartition("/")[2].lower():
        return json_rows.read(stream, name)
    return _without_total(csv_rows.read(stream, name, expected, notice), name, notice)


def _without_total(rows: Iterator[Json], name: str, notice: Callable[[str], None]) -> Iterator[Json]:
    """A spreadsheet may end with a row of sums."""
    if (last := next(rows, None)) is None:
        return
    for row in rows:
        yield last
        last = row
    label = next((cell for cell in last.values() if cell), "")
    if label.lower().rstrip(":") in ("total", "totals", "grand total", "sum"):
        notice(f"{name}: the last row, {label!r}, is taken for a spreadsheet's sums, and is left out.")
    else:
        yield last


def _parquet_rows(file: IO[bytes], name: str) -> Iterator[Json]:
    import pyarrow
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(1024):
            # Through JSON, so that dates, decimals and bytes reach a reward as they would from any other format.
            yield from json.loads(json.dumps(batch.to_pylist(), default=_as_text))
    except (pyarrow.ArrowException, OSError) as error:
        raise Refusal("InvalidData", f"{name}: the Parquet file is damaged or cut short ({error}).") from None


def _as_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
