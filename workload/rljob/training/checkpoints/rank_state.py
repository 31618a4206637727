"""A rank's side of saving and restoring: it copies its own pieces of state to and from a checkpoint's files."""

import functools
import mmap
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from rljob import machine
from rljob.storage.backend import CHUNK_BYTES, Checksum, StorageError, read_bytes
from rljob.storage.factory import open_backend
from rljob.storage.tensor_files import TensorRange
from rljob.training.backends.base import StatePiece
from rljob.training.checkpoints.buffers import BufferPool
from rljob.training.checkpoints.plans import Transfer
from rljob.training.messages import NetworkRole, StateKind

P = ParamSpec("P")
R = TypeVar("R")
READER_THREADS = 4


@dataclass(frozen=True)
class NetworkState:
    """What checkpoints need of one trained network."""

    pieces: Callable[[StateKind], Iterable[StatePiece]]
    """Returns this rank's pieces. See `TrainerBackend.state_pieces`."""
    tower_prefixes: tuple[str, ...] = ()
    """The prefixes of the towers' tensors. A checkpoint in format 1 may hold those although they are not trained."""


class RankState:
    """Copies a rank's state into files and back. No method is collective, and several threads may call them at once.

    `stage`, `load` and `load_from_storage` touch the state itself, so they must not run during a step or an offload.
    """

    def __init__(self, networks: dict[NetworkRole, NetworkState]) -> None:
        self._networks = networks
        self._buffers = BufferPool()
        self._staged: dict[str, tuple[mmap.mmap, int]] = {}
        """The buffer and the size of the values of each file that is waiting to be written."""
        self._open_backend = functools.cache(open_backend)
        self._bytes_for_step: int | None = None

    def ranges(self) -> dict[NetworkRole, list[TensorRange]]:
        """Returns the ranges of each network's tensors that this rank holds, in the order of its pieces."""
        return {
            role: [
                TensorRange(piece.name, piece.shape, piece.offset, piece.offset + len(piece.values))
                for piece in network.pieces("weights")
            ]
            for role, network in self._networks.items()
        }

    def tower_prefixes(self, role: NetworkRole) -> tuple[str, ...]:
        return self._networks[role].tower_prefixes

    def probe(self, location: str, source: str, target: str) -> str | None:
        """Tries to copy the driver's file `source` to `target`. Returns the problem, or None if there is none."""
        try:
            backend = self._open_backend(location)
            backend.write(target, [read_bytes(backend, source)])
        except FileNotFoundError:
            return f"{location} is not shared with the driver."
        except (StorageError, OSError) as error:
            return str(error)
        return None

    def staging_budget(self, ranks_per_node: int) -> float:
        """Returns the host memory that this rank may use for staged files, and frees any kept buffers beyond that.

        It is half of what a training step leaves of the rank's share of the free memory. The other half is a margin
        for longer episodes than any so far. What a step needs is measured from the process's peak memory, and only
        once, because later peaks would include the staged files.
        """
        if self._bytes_for_step is None:
            self._bytes_for_step = machine.bytes_below_peak()
        free_bytes = machine.available_bytes() / ranks_per_node + self._buffers.idle_bytes
        budget = max(0, free_bytes - self._bytes_for_step) / 2
        self._buffers.shrink_to(budget)
        return budget

    def stage(self, transfer: Transfer) -> None:
        """Copies the values of a file into host memory, where they stay until `release`."""
        buffer = self._buffers.take(transfer.size)
        for state, stored in _paired_views(self._pieces(transfer.role, transfer.kind), transfer, buffer):
            stored.copy_(state)
        self._staged[transfer.file] = (buffer, transfer.size)

    def write(self, file: str, header: bytes, location: str, path: str) -> Checksum:
        """Writes a staged file to `path` in the storage at `location`."""
        values = self._values(file)
        chunks = (values[start : start + CHUNK_BYTES] for start in range(0, len(values), CHUNK_BYTES))
        return self._open_backend(location).write(path, [header, *chunks])

    def chunk(self, file: str, start: int) -> bytes:
        """Returns one chunk of a staged file's values, for the driver to write."""
        return bytes(self._values(file)[start : start + CHUNK_BYTES])

    def release(self, file: str) -> int:
        """Frees a staged file that has been written, and returns the CRC-32 of its values."""
        crc = zlib.crc32(self._values(file))
        buffer, _ = self._staged.pop(file)
        self._buffers.give_back(buffer)
        return crc

    def load(self, transfer: Transfer, content: bytearray) -> list[int]:
        """Copies bytes of a file into the state, and returns the CRC-32 of each span, which the caller must verify."""
        return _load(self._pieces(transfer.role, transfer.kind), transfer, content)

    def load_from_storage(self, transfers: Sequence[Transfer], location: str, folder: str) -> list[list[int]]:
        """Reads each transfer from a checkpoint's `folder` at `location`, and returns what `load` does for each."""
        backend = self._open_backend(location)
        pieces = functools.cache(self._pieces)

        def read_and_load(transfer: Transfer) -> list[int]:
            content = backend.read_range(f"{folder}/{transfer.file}", transfer.position, transfer.size)
            return _load(pieces(transfer.role, transfer.kind), transfer, content)

        with ThreadPoolExecutor(READER_THREADS) as pool:
            return list(pool.map(read_and_load, transfers))

    def _values(self, file: str) -> memoryview:
        buffer, size = self._staged[file]
        return memoryview(buffer)[:size]

    def _pieces(self, role: NetworkRole, kind: StateKind) -> list[Tensor]:
        return [piece.values for piece in self._networks[role].pieces(kind)]


class RankCaller(Protocol):
    """Calls a method of one rank's `RankState` from the driver, and waits for its result. It is thread-safe."""

    def __call__(
        self, rank: int, method: Callable[Concatenate[RankState, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...


def _load(pieces: Sequence[Tensor], transfer: Transfer, content: bytearray) -> list[int]:
    crcs = []
    for state, stored in _paired_views(pieces, transfer, content):
        crcs.append(zlib.crc32(stored.numpy().data))
        state.copy_(stored)
    return crcs


def _paired_views(
    pieces: Sequence[Tensor], transfer: Transfer, buffer: mmap.mmap | bytearray
) -> Iterable[tuple[Tensor, Tensor]]:
    """Returns a view of the state and a view of `buffer` for each of the transfer's spans."""
    state = [pieces[span.piece].narrow(0, span.start, span.elements) for span in transfer.spans]
    sizes = [span.elements for span in transfer.spans]
    stored = torch.frombuffer(buffer, dtype=torch.float32, count=sum(sizes)).split(sizes)
    return zip(state, stored, strict=True)
