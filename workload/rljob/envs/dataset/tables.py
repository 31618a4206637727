"""Reads the rows of a data file in any supported format, which is detected from the file's first bytes."""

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
from rljob.envs.dataset.read_options import MAX_ROW_SIZE, ReadOptions, row_too_large
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

_PICKLE = "this is a pickle, which could run any code. Save the table with to_parquet."
# The first bytes of files that are often mistaken for data, and what the user is told about each.
PROBLEM_BY_MAGIC = {
    b"version https://git-lfs": "this is a Git LFS pointer, not the data. Fetch the data with: git lfs pull",
    b"\x80\x04\x95": _PICKLE,
    b"\x80\x05\x95": _PICKLE,
    b"<!DOCTYPE": "this is a web page, not the data. Download the raw file.",
    b"<html": "this is a web page, not the data. Download the raw file.",
}
DECOMPRESSOR_BY_MAGIC: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
ZIP_MAGIC = b"PK\x03\x04"
XLS_MAGIC = b"\xd0\xcf\x11\xe0"
PARQUET_MAGIC = b"PAR1"
ARROW_FILE_MAGIC = b"ARROW1"
ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"
# A zip archive that contains one of these is an Excel or OpenDocument workbook.
WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
BATCH_ROWS = 1024
# A batch of large rows, such as those with images, has fewer of them, so that it is of about this size.
BATCH_BYTES = 8 * 2**20


class BinaryRow(dict[str, Any]):
    """A row that may hold bytes, at any depth."""


def read(
    file: IO[bytes],
    name: str,
    expected: Collection[str],
    notice: Callable[[str], None],
    options: ReadOptions | None = None,
) -> Iterator[Json]:
    """Yields the rows of a seekable `file` called `name`. `expected` holds column names that identify a header."""
    try:
        yield from _FileReader(name, expected, notice, options or ReadOptions()).rows(file)
    except UnicodeError as error:
        raise Refusal(
            Reason.INVALID_DATA, f"{name}: this is not text in one encoding ({error}). {text.ENCODING_HINT}"
        ) from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise Refusal(Reason.INVALID_DATA, f"{name}: the file is damaged or cut short ({error}).") from None


@dataclass(frozen=True)
class _FileReader:
    """Dispatches on a file's format. For a compressed file, `rows` is called again on the content."""

    name: str
    expected: Collection[str]
    notice: Callable[[str], None]
    options: ReadOptions

    def rows(self, file: IO[bytes]) -> Iterator[Json]:
        head = file.read(64)
        file.seek(0)
        for magic, problem in PROBLEM_BY_MAGIC.items():
            if head.startswith(magic):
                raise Refusal(Reason.INVALID_DATA, f"{self.name}: {problem}")
        for magic, decompress in DECOMPRESSOR_BY_MAGIC.items():
            if head.startswith(magic):
                return self.rows(decompress(file))
        if head.startswith(ZSTD_MAGIC):
            return self._zstd_rows(file)
        if head.startswith(ZIP_MAGIC):
            return self._zip_rows(file)
        if head.startswith(XLS_MAGIC):
            return self._sheet_rows(file)
        if self.options.sheet:
            problem = f"subset applies only to a folder, a hub dataset or a workbook, and not to {self.name}."
            raise Refusal(Reason.INVALID_SPEC, problem)
        if head.startswith((PARQUET_MAGIC, ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC)):
            return self._arrow_rows(file, head)
        return self._text_rows(text.open_text(file, self.name, self.options, self.notice))

    def _text_rows(self, stream: IO[str]) -> Iterator[Json]:
        """Reads JSON if the text starts like JSON or the file is named so, and otherwise CSV or TSV."""
        head = "".join(stream.read(4096).split())
        stream.seek(0)
        if head.startswith(("{", "[{", "[]", "[[", '["')) or ".json" in self.name.rpartition("/")[2].lower():
            return json_rows.read(stream, self.name, self.expected)
        return csv_rows.read(stream, self.name, self.expected, self.notice, equal_widths=self.options.rules > 1)

    def _zstd_rows(self, file: IO[bytes]) -> Iterator[Json]:
        import pyarrow

        with tempfile.TemporaryFile() as unpacked:  # pyarrow's decompressing stream cannot seek.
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

    def _arrow_rows(self, file: IO[bytes], head: bytes) -> Iterator[Json]:
        import pyarrow

        rows_read = 0
        try:
            for batch in _arrow_batches(file, head):
                if batch.nbytes > MAX_ROW_SIZE:
                    for index in range(len(batch)):
                        if batch.slice(index, 1).nbytes > MAX_ROW_SIZE:
                            raise row_too_large(f"{self.name}, row {rows_read + index + 1}")
                rows_read += len(batch)
                if self.options.keeps_bytes and any("binary" in str(kind) for kind in batch.schema.types):
                    yield from (BinaryRow(_map_leaves(row, _as_json_or_bytes)) for row in batch.to_pylist())
                else:  # A round trip through JSON turns dates, decimals and bytes into text, as in every other format.
                    yield from json.loads(json.dumps(batch.to_pylist(), default=_as_text))
        except pyarrow.ArrowException as error:
            raise Refusal(Reason.INVALID_DATA, f"{self.name}: the file is damaged or cut short ({error}).") from None


def _arrow_batches(file: IO[bytes], head: bytes) -> Iterator[Any]:
    """Yields the record batches of a Parquet or Arrow file, with at most `BATCH_ROWS` rows in each."""
    import pyarrow.ipc
    import pyarrow.parquet

    if head.startswith(PARQUET_MAGIC):
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        sizes = (_batch_rows(group.num_rows, group.total_byte_size) for group in groups)
        yield from table.iter_batches(min(sizes, default=BATCH_ROWS))
        return
    if head.startswith(ARROW_FILE_MAGIC):
        reader = pyarrow.ipc.open_file(file)
        batches: Any = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(file)
    for batch in batches:
        size = _batch_rows(len(batch), batch.nbytes)
        yield from (batch.slice(offset, size) for offset in range(0, len(batch), size))


def _batch_rows(row_count: int, byte_count: int) -> int:
    """Returns how many rows of the same average size to read at a time."""
    return min(BATCH_ROWS, 1 + BATCH_BYTES * row_count // max(byte_count, 1)) if row_count else BATCH_ROWS


def bytes_as_text(row: Json) -> Json:
    """Returns a row whose remaining bytes are text, as they are without `ReadOptions.keeps_bytes`."""
    converted: Json = _map_leaves(row, lambda value: _as_text(value) if isinstance(value, bytes) else value)
    return converted


def _map_leaves(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _map_leaves(child, convert) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [_map_leaves(child, convert) for child in value]
    return convert(value)


def _as_json_or_bytes(value: Any) -> Any:
    return value if isinstance(value, bytes | str | int | float | None) else str(value)


def _as_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
