"""The driver's side of a restore. Each rank gets exactly the bytes that it holds, whichever ranks wrote them.

Several ranks may read parts of one file. Each reports the CRC-32 of what it has read, and the driver combines those
into the file's. So every byte is verified, and none is read twice.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from rljob.storage import crc32, tensor_files
from rljob.storage.backend import CHUNK_BYTES
from rljob.storage.checkpoints import Checkpoint, DamagedCheckpoint
from rljob.storage.tensor_files import StoredTensors
from rljob.training import parameters
from rljob.training.checkpoints import plans
from rljob.training.checkpoints.plans import Transfer
from rljob.training.checkpoints.rank_state import RankState
from rljob.training.checkpoints.ranks import CheckpointRanks
from rljob.training.messages import STATE_KINDS, NetworkRole, StateKind, file_prefix
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

MAX_READ_ELEMENTS = CHUNK_BYTES // tensor_files.ELEMENT_BYTES
# How much a rank reads in one call. A call is what is retried, and each one that ends counts as progress.
BATCH_BYTES = 256 * 2**20
# A range of a file that was read: its position, its length in bytes and its CRC-32.
_ReadRange = tuple[int, int, int]


def load(ranks: CheckpointRanks, checkpoint: Checkpoint, roles: Iterable[NetworkRole]) -> None:
    """Loads whatever state the checkpoint has of those networks. Call its `find_damage_before_load` first.

    Raises:
        DamagedCheckpoint: A file does not match its checksum. The ranks' state is then unusable until the next load.
    """
    for role in roles:
        for kind in STATE_KINDS:
            _load_kind(ranks, checkpoint, role, kind)


def _load_kind(ranks: CheckpointRanks, checkpoint: Checkpoint, role: NetworkRole, kind: StateKind) -> None:
    stored = StoredTensors(checkpoint, file_prefix(role, kind))
    if not stored.ranges:
        return
    _require_same_tensors(ranks, checkpoint, role, stored)
    reads_by_rank = [
        list(plans.reads_of_rank(role, kind, pieces, stored.ranges, MAX_READ_ELEMENTS)) for pieces in ranks.pieces[role]
    ]
    ranges_by_file: dict[str, set[_ReadRange]] = defaultdict(set)
    for read, crcs in _run_reads(ranks, checkpoint, reads_by_rank):
        position = read.position
        for span, crc in zip(read.spans, crcs, strict=True):
            ranges_by_file[read.file].add((position, span.size, crc))
            position += span.size
    for file, header_bytes in stored.header_bytes.items():
        expected = checkpoint.manifest.crc32_of(file)
        if expected and _crc_of_values(checkpoint, file, header_bytes, ranges_by_file[file]) != expected.values:
            raise DamagedCheckpoint(checkpoint, file)


def _require_same_tensors(
    ranks: CheckpointRanks, checkpoint: Checkpoint, role: NetworkRole, stored: StoredTensors
) -> None:
    """Fails unless the checkpoint has the whole of every trained tensor, and no other tensor that matters."""
    trained = {piece.name: piece.shape for pieces in ranks.pieces[role] for piece in pieces}
    towers = ranks.call(0, RankState.tower_prefixes, role)
    found = {name: stored.shape(name) for name in stored.ranges if name in trained or not name.startswith(towers)}
    differing = [name for name, _ in trained.items() ^ found.items()]
    incomplete = tensor_files.find_gap(part.range for parts in stored.ranges.values() for part in parts)
    if name := incomplete or min(differing, default=None):
        raise Failure(
            Reason.INPUT_CHANGED,
            f"{checkpoint.saved.uri} and the job's {role} differ in {name}. Use the model that the run started from.",
        )


def _run_reads(
    ranks: CheckpointRanks, checkpoint: Checkpoint, reads_by_rank: Sequence[Sequence[Transfer]]
) -> Iterator[tuple[Transfer, list[int]]]:
    """Runs the reads of all ranks at once. Yields each read with the CRC-32 of each of its spans."""
    location = checkpoint.folder.backend.location
    is_direct = location == ranks.folder.backend.location and ranks.reach_storage

    def run_batch(rank: int, reads: list[Transfer]) -> list[list[int]]:
        if is_direct:
            with_retries = checkpoint.folder.with_retries
            return with_retries(lambda: ranks.call(rank, RankState.load_from_storage, reads, location, checkpoint.path))
        return [
            ranks.call(rank, RankState.load, read, checkpoint.read_range(read.file, read.position, read.size))
            for read in reads
        ]

    batch_bytes = BATCH_BYTES if is_direct else CHUNK_BYTES
    batches_by_rank = [parameters.buckets({read: read.size for read in reads}, batch_bytes) for reads in reads_by_rank]
    batches = [batch for one_round in plans.interleave(batches_by_rank) for batch in one_round]
    with ThreadPoolExecutor(ranks.streams(is_direct)) as pool:
        for (_, reads), crcs in zip(batches, pool.map(lambda batch: run_batch(*batch), batches), strict=True):
            yield from zip(reads, crcs, strict=True)


def _crc_of_values(checkpoint: Checkpoint, file: str, header_bytes: int, ranges: Iterable[_ReadRange]) -> int | None:
    """Returns the CRC-32 of all of a file's values, or None if two ranks have read different bytes at one position.

    The driver itself reads any bytes that no rank wanted.
    """
    end_of_file = (checkpoint.manifest.files[file].bytes, 0, 0)
    crcs_and_lengths = []
    end = header_bytes
    for position, length, crc in [*sorted(ranges), end_of_file]:
        if position < end:
            return None
        for start in range(end, position, CHUNK_BYTES):
            unwanted = checkpoint.read_range(file, start, min(CHUNK_BYTES, position - start))
            crcs_and_lengths.append((zlib.crc32(unwanted), len(unwanted)))
        crcs_and_lengths.append((crc, length))
        end = position + length
    return crc32.combine(crcs_and_lengths)
