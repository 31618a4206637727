"""The layout of a checkpoint's safetensors files, each of which holds whole tensors or ranges of them.

A whole tensor is stored under its name, with its shape. A range is a one-dimensional entry `NAME[START:STOP]`, and the
file's metadata has the whole tensor's shape under `NAME`. docs/storage.md describes the format.
"""

import json
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from rljob.storage.checkpoints import Checkpoint, DamagedCheckpoint
from rljob_api.base import Json

ELEMENT_BYTES = 4
"""Every stored tensor is fp32."""
# A safetensors file begins with the length of its JSON header, in this many bytes.
LENGTH_BYTES = 8
# The limit of the safetensors library. A damaged length must not make a reader load a whole file.
MAX_HEADER_BYTES = 100_000_000
HEADER_READER_THREADS = 16
_METADATA = "__metadata__"
_RANGE_KEY = re.compile(r"(.+)\[(\d+):\d+\]")


class TensorRange(NamedTuple):
    """The elements from `start` up to `stop` of a flattened tensor."""

    name: str
    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    start: int
    stop: int

    @property
    def elements(self) -> int:
        return self.stop - self.start


class StoredRange(NamedTuple):
    """A range of a tensor, and where in a checkpoint it is."""

    range: TensorRange
    file: str
    position: int
    """The position in the file of the range's first byte."""


def encode_header(ranges: Sequence[TensorRange]) -> bytes:
    """Returns the beginning of a file, which the values of the ranges must follow in order."""
    metadata = {"format": "pt"}
    entries: Json = {_METADATA: metadata}
    position = 0
    for part in ranges:
        if part.elements == math.prod(part.shape):
            key = part.name
            shape = part.shape
        else:
            key = f"{part.name}[{part.start}:{part.stop}]"
            shape = (part.elements,)
            metadata[part.name] = json.dumps(part.shape)
        end = position + part.elements * ELEMENT_BYTES
        entries[key] = {"dtype": "F32", "shape": shape, "data_offsets": [position, end]}
        position = end
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % LENGTH_BYTES)  # This aligns the values.
    return len(header).to_bytes(LENGTH_BYTES, "little") + header


def find_gap(ranges: Iterable[TensorRange]) -> str | None:
    """Returns the name of a tensor of which the ranges do not have every element exactly once, or None."""
    covered: dict[str, int] = {}
    sizes: dict[str, int] = {}
    for part in sorted(ranges):
        if part.start != covered.get(part.name, 0):
            return part.name
        covered[part.name] = part.stop
        sizes[part.name] = math.prod(part.shape)
    return next((name for name, size in sizes.items() if covered[name] != size), None)


class StoredTensors:
    """The tensors in those of a checkpoint's files whose names start with `prefix`. The constructor reads the headers.

    Raises:
        DamagedCheckpoint: A header does not match its checksum.
    """

    def __init__(self, checkpoint: Checkpoint, prefix: str) -> None:
        self._checkpoint = checkpoint
        files = [name for name in checkpoint.manifest.files if name.startswith(prefix)]
        with ThreadPoolExecutor(HEADER_READER_THREADS) as pool:
            headers = dict(zip(files, pool.map(self._read_header, files), strict=True))
        self.header_bytes = {file: len(header) for file, header in headers.items()}
        """The position of the first value in each file."""
        ranges_by_name = defaultdict(list)
        for file, header in headers.items():
            for stored in _decode_header(file, header):
                ranges_by_name[stored.range.name].append(stored)
        self.ranges: dict[str, list[StoredRange]] = {name: sorted(found) for name, found in ranges_by_name.items()}
        """Each tensor's ranges, in the order of their elements."""

    def shape(self, name: str) -> tuple[int, ...]:
        return self.ranges[name][0].range.shape

    def read(self, name: str) -> bytearray:
        """Returns the values of a whole tensor, without verifying them."""
        values = bytearray()
        for part, file, position in self.ranges[name]:
            values += self._checkpoint.read_range(file, position, part.elements * ELEMENT_BYTES)
        return values

    def _read_header(self, file: str) -> bytes:
        manifest = self._checkpoint.manifest
        header = self._checkpoint.read_range(file, 0, LENGTH_BYTES)
        length = int.from_bytes(header, "little")
        if 0 < length <= min(MAX_HEADER_BYTES, manifest.files[file].bytes - LENGTH_BYTES):
            header += self._checkpoint.read_range(file, LENGTH_BYTES, length)
        crcs = manifest.crc32_of(file)
        if crcs and zlib.crc32(header) != crcs.header:
            raise DamagedCheckpoint(self._checkpoint, file)
        return bytes(header)


def _decode_header(file: str, header: bytes) -> Iterable[StoredRange]:
    entries = json.loads(header[LENGTH_BYTES:])
    metadata = entries.pop(_METADATA, {})
    for key, entry in entries.items():
        if match := _RANGE_KEY.fullmatch(key):
            name = match[1]
            shape = json.loads(metadata[name])
            start = int(match[2])
        else:
            name = key
            shape = entry["shape"]
            start = 0
        part = TensorRange(name, tuple(shape), start, start + math.prod(entry["shape"]))
        yield StoredRange(part, file, len(header) + entry["data_offsets"][0])
