"""Rows from a data file of any supported format. The content decides the format, not the name."""

import bz2
import gzip
import json
import lzma
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import IO, Any

from rljob.envs.dataset import csv_rows, json_rows, text
from rljob.envs.dataset.options import MAX_ROW_SIZE, ReadOptions, row_too_large
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

_PICKLE = "this is a pickle, which could run any code. Save the table with to_parquet."
NOT_DATA = {
    b"version https://git-lfs": "this is a Git LFS pointer, not the data. Fetch the data with: git lfs pull",
    b"\x80\x04\x95": _PICKLE,
    b"\x80\x05\x95": _PICKLE,
    b"<!DOCTYPE": "this is a web page, not the data. Download the raw file.",
    b"<html": "this is a web page, not the data. Download the raw file.",
}
COMPRESSED: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}
ZSTD, ZIP, OLD_EXCEL = b"\x28\xb5\x2f\xfd", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
BATCH_ROWS = 1024


def read(
    file: IO[bytes],
    name: str,
    expected: Collection[str],
    notice: Callable[[str], None],
    options: ReadOptions | None = None,
) -> Iterator[Json]:
    """`expected` holds column names by which a header can be known."""
    try:
        yield from _Reader(name, expected, notice, options or ReadOptions()).rows(file)
    except UnicodeError as error:
        raise Refusal(Reason.INVALID_DATA, f"{name}: this is not text in one encoding ({error}). {text.FIX}") from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise Refusal(Reason.INVALID_DATA, f"{name}: the file is damaged or cut short ({error}).") from None


@dataclass(frozen=True)
class _Reader:
    name: str
    expected: Collection[str]
    notice: Callable[[str], None]
    options: ReadOptions

    def rows(self, file: IO[bytes]) -> Iterator[Json]:
        start = file.read(64)
        file.seek(0)
        for mark, problem in NOT_DATA.items():
            if start.startswith(mark):
                raise Refusal(Reason.INVALID_DATA, f"{self.name}: {problem}")
        for mark, decompress in COMPRESSED.items():
            if start.startswith(mark):
                return self.rows(decompress(file))
        if start.startswith(ZSTD):
            return self._zstd_rows(file)
        if start.startswith(ZIP):
            return self._zip_rows(file)
        if start.startswith(OLD_EXCEL):
            return self._sheet_rows(file)
        if self.options.sheet:
            problem = f"subset applies only to a folder, a hub data set or a workbook, and not to {self.name}."
            raise Refusal(Reason.INVALID_SPEC, problem)
        if start.startswith((PARQUET, ARROW_FILE, ARROW_STREAM)):
            return self._arrow_rows(file, start)
        return self._text_rows(text.open_text(file, self.name, self.options, self.notice))

    def _text_rows(self, stream: IO[str]) -> Iterator[Json]:
        first = "".join(stream.read(4096).split())
        stream.seek(0)
        if first.startswith(("{", "[{", "[]", "[[", '["')) or ".json" in self.name.rpartition("/")[2].lower():
            return json_rows.read(stream, self.name, self.expected)
        return csv_rows.read(stream, self.name, self.expected, self.notice, even_rows=self.options.rules > 1)

    def _zstd_rows(self, file: IO[bytes]) -> Iterator[Json]:
        import pyarrow

        with tempfile.TemporaryFile() as unpacked:  # That stream cannot go back to its start.
            shutil.copyfileobj(pyarrow.CompressedInputStream(file, "zstd"), unpacked)
            unpacked.seek(0)
            yield from self.rows(unpacked)

    def _zip_rows(self, file: IO[bytes]) -> Iterator[Json]:
        archive = zipfile.ZipFile(file)
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        if WORKBOOK_PARTS.intersection(names):
            file.seek(0)
            return self._sheet_rows(file)
        if len(names) != 1:
            raise Refusal(Reason.INVALID_DATA, f"{self.name}: this zip archive has {len(names)} files. Unpack it.")
        return self.rows(archive.open(names[0]))

    def _sheet_rows(self, file: IO[bytes]) -> Iterator[Json]:
        from rljob.envs.dataset import workbooks

        sheet = workbooks.as_csv(file, self.name, self.options.sheet, self.expected)
        return map(dict, csv_rows.read(sheet, self.name, self.expected, self.notice, delimiters=","))

    def _arrow_rows(self, file: IO[bytes], start: bytes) -> Iterator[Json]:
        import pyarrow

        count = 0
        try:
            for batch in _arrow_batches(file, start):
                for row in range(len(batch)) if batch.nbytes > MAX_ROW_SIZE else ():
                    if batch.slice(row, 1).nbytes > MAX_ROW_SIZE:
                        raise row_too_large(f"{self.name}, row {count + row + 1}")
                count += len(batch)
                # Through JSON, so that dates, decimals and bytes reach a reward as they would from any other format.
                yield from json.loads(json.dumps(batch.to_pylist(), default=_as_text))
        except pyarrow.ArrowException as error:
            raise Refusal(Reason.INVALID_DATA, f"{self.name}: the file is damaged or cut short ({error}).") from None


def _arrow_batches(file: IO[bytes], start: bytes) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if start.startswith(PARQUET):
        yield from pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(BATCH_ROWS)
        return
    if start.startswith(ARROW_FILE):
        reader = pyarrow.ipc.open_file(file)
        batches: Any = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(file)
    for batch in batches:
        yield from (batch.slice(first, BATCH_ROWS) for first in range(0, len(batch), BATCH_ROWS))


def _as_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
