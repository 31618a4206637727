"""Moves the export's weights from the trainer to storage. The driver holds only a few chunks at a time."""

from collections import deque
from collections.abc import Iterator
from functools import partial

from rljob.actors.base import Future, Handle
from rljob.actors.supervisor import ActorSupervisor
from rljob.jobs.language.actors import LanguageActors
from rljob.jobs.language.trainer_actor import TrainerActor
from rljob.storage.backend import CHUNK_BYTES, Checksum, PendingFile, StorageBackend
from rljob.storage.export import Shard

# The number of chunks that the driver requests from a rank ahead of the one that it is writing.
PREFETCHED_CHUNKS = 2


class TrainerExport:
    """The driver's side of exporting the trainer's weights.

    Each file is gathered into the memory of one rank, its holder. The driver reads it from there in chunks and writes
    those, because only its writes check that no later attempt has claimed the run folder.
    """

    def __init__(self, actors: LanguageActors, supervisor: ActorSupervisor) -> None:
        self._actors = actors
        self._supervisor = supervisor

    def shards(self) -> Iterator[Shard]:
        """Yields each part as a file, gathered only when the iterator reaches it. The ranks take turns as holder."""
        ranks = self._actors.ranks
        parts = self._supervisor.wait(self._actors.call_ranks(TrainerActor.export_parts))[0]
        for number, part in enumerate(parts):
            holder = 0 if part.copied else number % len(ranks)
            results = self._supervisor.wait(self._actors.call_ranks(TrainerActor.gather_file, part, holder))
            size, shapes = results[holder]
            yield PendingFile(part.file, size, partial(self._write, ranks[holder], part.file, size)), shapes

    def _write(
        self, holder: Handle[TrainerActor], name: str, size: int, backend: StorageBackend, path: str
    ) -> Checksum:
        """Writes a gathered file to `path`, and then frees it on its holder."""
        checksum = backend.write(path, self._read_chunks(holder, name, size))
        self._supervisor.get(holder.call(TrainerActor.release_file, name))
        return checksum

    def _read_chunks(self, holder: Handle[TrainerActor], name: str, size: int) -> Iterator[bytes]:
        requested: deque[Future[bytes]] = deque()
        for offset in range(0, size, CHUNK_BYTES):
            requested.append(holder.call(TrainerActor.read_chunk, name, offset))
            if len(requested) > PREFETCHED_CHUNKS:
                yield self._supervisor.get(requested.popleft())
        yield from self._supervisor.wait(list(requested))
