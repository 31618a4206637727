"""The driver's side of a save. Each rank's pieces become files of their own, so no tensor is gathered."""

import itertools
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from rljob.storage import tensor_files
from rljob.storage.backend import CHUNK_BYTES, PendingFile, StorageBackend
from rljob.storage.checkpoints import Crc32s, TensorFileChecksum
from rljob.training.checkpoints import plans
from rljob.training.checkpoints.rank_state import RankState
from rljob.training.checkpoints.ranks import CheckpointRanks
from rljob.training.messages import STATE_KINDS, NetworkRole, StateKind, file_prefix
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

MAX_FILE_ELEMENTS = 256 * 2**20 // tensor_files.ELEMENT_BYTES


@dataclass(frozen=True)
class _File:
    header: bytes
    values: plans.Transfer

    @property
    def size(self) -> int:
        return len(self.header) + self.values.size


class Save:
    """The files of a save, which `files` can produce any number of times, one save after the other.

    A network that has taken no optimizer step has no moments to save.
    """

    def __init__(self, ranks: CheckpointRanks, optimizer_steps: Mapping[NetworkRole, int]) -> None:
        self._ranks = ranks
        self._is_direct = ranks.reach_storage
        self._files_by_rank: list[list[_File]] = [[] for _ in range(ranks.count)]
        for role in ranks.pieces:
            self._plan(role, STATE_KINDS if optimizer_steps.get(role) else ("weights",))
        self.writer_threads = ranks.streams(self._is_direct)
        """The number of files to write at once."""

    def max_pending_bytes(self, ranks_per_node: int) -> float:
        """Returns how many bytes of staged but unwritten files the ranks may hold in total.

        However little memory is spare, the ranks can each write one file at the same time.
        """
        ranks = self._ranks
        budgets = ranks.on_all(lambda rank: ranks.call(rank, RankState.staging_budget, ranks_per_node))
        largest_file = max(file.size for files in self._files_by_rank for file in files)
        return max(min(budgets) * ranks.count, largest_file * (ranks.count - 1))

    def files(self) -> Iterator[PendingFile]:
        """Yields the files. The ranks stage one each at the same time, and only when the iterator reaches them."""
        with ThreadPoolExecutor(self._ranks.count) as pool:
            for files in plans.interleave(self._files_by_rank):
                staging = [pool.submit(self._ranks.call, rank, RankState.stage, file.values) for rank, file in files]
                for (rank, file), staged in zip(files, staging, strict=True):
                    staged.result()
                    yield PendingFile(file.values.file, file.size, partial(self._write, rank, file))

    def _plan(self, role: NetworkRole, kinds: tuple[StateKind, ...]) -> None:
        pieces_by_rank = self._ranks.pieces[role]
        if name := tensor_files.find_gap(set(itertools.chain(*pieces_by_rank))):
            raise Failure(
                Reason.WORKER_ERROR,
                f"The trainer's ranks do not hold each element of {name} once, so it cannot be saved. "
                "Remove what changes the sharding from spec.trainer.deepspeed.config.",
            )
        numbers = itertools.count(1)
        for rank, files in enumerate(plans.split_into_files(pieces_by_rank, MAX_FILE_ELEMENTS)):
            for spans in files:
                header = tensor_files.encode_header([plans.range_of(span, pieces_by_rank[rank]) for span in spans])
                suffix = f"{next(numbers):05d}.safetensors"
                for kind in kinds:
                    values = plans.Transfer(role, kind, file_prefix(role, kind) + suffix, len(header), tuple(spans))
                    self._files_by_rank[rank].append(_File(header, values))

    def _write(self, rank: int, file: _File, backend: StorageBackend, path: str) -> TensorFileChecksum:
        """Writes a staged file to `path`, and then frees it on its rank.

        A rank's write is not fenced. It goes to a folder of this attempt's own, which only the driver can publish.
        """
        call = self._ranks.call
        name = file.values.file
        if self._is_direct:
            try:
                checksum = call(rank, RankState.write, name, file.header, backend.location, path)
            except (Failure, OSError):
                self._ranks.folder.require_current()  # A later attempt removes unfinished writes, which then fail.
                raise
        else:
            chunks = (call(rank, RankState.chunk, name, start) for start in range(0, file.values.size, CHUNK_BYTES))
            checksum = backend.write(path, itertools.chain([file.header], chunks))
        crcs = Crc32s(header=zlib.crc32(file.header), values=call(rank, RankState.release, name))
        return TensorFileChecksum(bytes=checksum.bytes, sha256=checksum.sha256, crc32=crcs)
