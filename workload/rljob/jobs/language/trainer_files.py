"""Moves the trainer's state to and from storage. Neither the driver nor Ray's object store ever holds a whole file."""

import logging
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from functools import cached_property, partial
from typing import Any

from rljob.actors.base import Future, Handle
from rljob.actors.supervisor import ActorSupervisor
from rljob.jobs.language.actor_set import LanguageActors
from rljob.jobs.language.actors import TrainerActor
from rljob.storage.backend import CHUNK_BYTES, PARTIAL_PREFIX, Checksum, PendingFile, StorageBackend, StorageError
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.export import Shard
from rljob.storage.folder import RunFolder
from rljob.training.messages import NetworkRole, StateKind, StatePart, file_prefix

log = logging.getLogger(__name__)
PIECES_AHEAD = 2
MOST_WRITERS = 32


class TrainerFiles:
    def __init__(self, crew: LanguageActors, supervisor: ActorSupervisor, folder: RunFolder) -> None:
        self._crew = crew
        self._supervisor = supervisor
        self._wait = supervisor.wait
        self._folder = folder

    @property
    def writers(self) -> int:
        return min(len(self._crew.ranks), MOST_WRITERS) if self._ranks_write else 1

    def room(self) -> float:
        """How much the ranks may hold in all. The other half is a margin for longer episodes than any so far."""
        spare = self._wait(self._crew.call_ranks(TrainerActor.spare_memory, self._crew.ranks_on_a_node))
        return float(min(spare) * len(spare) / 2)

    def parts(self, listing: Callable[[TrainerActor], Coroutine[Any, Any, list[StatePart]]]) -> list[StatePart]:
        return self._wait(self._crew.call_ranks(listing))[0]

    def shards(self, parts: list[StatePart], fenced: bool = False) -> Iterator[Shard]:
        """The ranks hold them in turn. What an old attempt must not write over is `fenced`, and passes the driver."""
        ranks, direct = self._crew.ranks, not fenced and self._ranks_write
        for number, part in enumerate(parts):
            holder = number % len(ranks)
            size, names = self._wait(self._crew.call_ranks(TrainerActor.hold, part, holder))[holder]
            yield PendingFile(part.file, size, partial(self._write, ranks[holder], part.file, size, direct)), names

    def load(self, checkpoint: Checkpoint, role: NetworkRole, kind: StateKind) -> None:
        def send(name: str) -> None:
            start = 0
            for piece in checkpoint.read(name):
                shared = self._supervisor.runtime.put(piece)
                self._wait(self._crew.call_ranks(TrainerActor.add_piece, start, shared))
                start += len(piece)

        for name in checkpoint.manifest.files:
            if name.startswith(file_prefix(role, kind)):
                checkpoint.folder.with_retries(send, name)
                self._wait(self._crew.call_ranks(TrainerActor.load_pieces, role, kind))

    @cached_property
    def _ranks_write(self) -> bool:
        """Only the driver mounts a volume. A bucket is open to every rank that has the keys."""
        place, probe = self._folder.backend, f"{PARTIAL_PREFIX}probe"
        if place.supports_rename:
            return False
        self._folder.flush()  # It waits for a bucket that is down for everyone.
        try:
            for rank in self._crew.ranks[:1] + self._crew.ranks[1:][-1:]:
                self._supervisor.get(rank.call(TrainerActor.upload, None, place.location, probe))
        except StorageError as trouble:
            log.warning("Checkpoints pass through the driver, which is slower. For the trainer, %s", trouble.message)
            return False
        self._folder.with_retries(place.remove, probe)
        return True

    def _write(
        self, holder: Handle[TrainerActor], name: str, size: int, direct: bool, place: StorageBackend, path: str
    ) -> Checksum:
        if direct:
            checksum = self._supervisor.get(holder.call(TrainerActor.upload, name, place.location, path))
        else:
            checksum = place.write(path, self._pieces(holder, name, size))
        self._supervisor.get(holder.call(TrainerActor.release, name))
        return checksum

    def _pieces(self, holder: Handle[TrainerActor], name: str, size: int) -> Iterator[bytes]:
        coming: deque[Future[bytes]] = deque()
        for start in range(0, size, CHUNK_BYTES):
            coming.append(holder.call(TrainerActor.piece, name, start))
            if len(coming) > PIECES_AHEAD:
                yield self._supervisor.get(coming.popleft())
        yield from self._wait(list(coming))
