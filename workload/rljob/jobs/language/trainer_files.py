"""Moves the trainer's state to and from storage. The driver and Ray's object store hold only a few chunks at a time."""

import logging
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from functools import cached_property, partial
from typing import Any

from rljob.actors.base import Future, Handle
from rljob.actors.supervisor import ActorSupervisor
from rljob.jobs.language.actors import LanguageActors
from rljob.jobs.language.trainer_actor import TrainerActor
from rljob.storage.backend import CHUNK_BYTES, PARTIAL_PREFIX, Checksum, PendingFile, StorageBackend, StorageError
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.export import Shard
from rljob.storage.folder import RunFolder
from rljob.training.messages import NetworkRole, StateKind, StatePart, file_prefix

log = logging.getLogger(__name__)
# The number of chunks that the driver requests from a rank ahead of the one that it is writing.
PREFETCHED_CHUNKS = 2
MAX_WRITER_THREADS = 32


class TrainerFiles:
    """The driver's side of saving, exporting and restoring the trainer's tensors.

    Each file is gathered into the memory of one rank, its holder. The holder uploads it directly if the storage is a
    bucket that it can access. Otherwise the driver reads the file from the holder in chunks, and writes those.
    """

    def __init__(self, actors: LanguageActors, supervisor: ActorSupervisor, folder: RunFolder) -> None:
        self._actors = actors
        self._supervisor = supervisor
        self._folder = folder

    @property
    def writer_threads(self) -> int:
        """The number of a checkpoint's files to write at once."""
        return min(len(self._actors.ranks), MAX_WRITER_THREADS) if self._ranks_can_upload else 1

    def max_pending_bytes(self) -> float:
        """Returns how many bytes of gathered but unwritten files the ranks may hold in total.

        That is half of their spare memory. The other half is a margin for longer episodes than any so far.
        """
        calls = self._actors.call_ranks(TrainerActor.spare_memory, self._actors.ranks_per_node)
        spare_bytes = self._supervisor.wait(calls)
        return float(min(spare_bytes) * len(spare_bytes) / 2)

    def list_parts(self, method: Callable[[TrainerActor], Coroutine[Any, Any, list[StatePart]]]) -> list[StatePart]:
        """Returns the result of `TrainerActor.checkpoint_parts` or `export_parts`, which is the same on all ranks."""
        return self._supervisor.wait(self._actors.call_ranks(method))[0]

    def gather(self, parts: list[StatePart], fenced: bool = False) -> Iterator[Shard]:
        """Yields each part as a file, gathered only when the iterator reaches it. The ranks take turns as holder.

        Set `fenced` for files that an attempt must not overwrite once a later attempt has claimed the run folder. They
        always pass through the driver, because only its writes check for that.
        """
        ranks = self._actors.ranks
        holder_uploads = not fenced and self._ranks_can_upload
        for number, part in enumerate(parts):
            holder = 0 if part.copied else number % len(ranks)
            results = self._supervisor.wait(self._actors.call_ranks(TrainerActor.gather_file, part, holder))
            size, shapes = results[holder]
            write = partial(self._write, ranks[holder], part.file, size, holder_uploads)
            yield PendingFile(part.file, size, write), shapes

    def load(self, checkpoint: Checkpoint, role: NetworkRole, kind: StateKind) -> None:
        """Streams the checkpoint's files for one network and one kind of state to all ranks, which load them."""

        def send_file(name: str) -> None:
            offset = 0
            for chunk in checkpoint.read(name):
                shared_chunk = self._supervisor.runtime.put(chunk)
                self._supervisor.wait(self._actors.call_ranks(TrainerActor.receive_chunk, offset, shared_chunk))
                offset += len(chunk)

        for name in checkpoint.manifest.files:
            if name.startswith(file_prefix(role, kind)):
                checkpoint.folder.with_retries(send_file, name)
                self._supervisor.wait(self._actors.call_ranks(TrainerActor.load_received_file, role, kind))

    @cached_property
    def _ranks_can_upload(self) -> bool:
        """Whether the ranks can write to the run's storage themselves, as probed on the first and the last rank.

        Only the driver mounts a volume, whereas any rank that has the credentials can write to a bucket.
        """
        backend = self._folder.backend
        is_volume = backend.supports_rename
        if is_volume:
            return False
        self._folder.flush()  # This waits out an outage of the bucket, which would otherwise look like lack of access.
        ranks = self._actors.ranks
        probed_ranks = [ranks[0], ranks[-1]] if len(ranks) > 1 else ranks
        probe_path = f"{PARTIAL_PREFIX}probe"
        try:
            for rank in probed_ranks:
                self._supervisor.get(rank.call(TrainerActor.upload_file, None, backend.location, probe_path))
        except StorageError as error:
            log.warning("Checkpoints pass through the driver, which is slower. For the trainer, %s", error.message)
            return False
        self._folder.with_retries(backend.remove, probe_path)
        return True

    def _write(
        self,
        holder: Handle[TrainerActor],
        name: str,
        size: int,
        holder_uploads: bool,
        backend: StorageBackend,
        path: str,
    ) -> Checksum:
        """Writes a gathered file to `path`, and then frees it on its holder."""
        if holder_uploads:
            checksum = self._supervisor.get(holder.call(TrainerActor.upload_file, name, backend.location, path))
        else:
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
