"""Decides when a run saves a checkpoint, writes it in the background, and prunes older ones."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from rljob.storage.backend import Checksum, PendingFile
from rljob.storage.checkpoints import CheckpointStore
from rljob.storage.folder import RunFolder
from rljob.storage.folder_writer import FolderWriter
from rljob.storage.full_record import FullRecord
from rljob.storage.layout import MANIFEST_FILE
from rljob_api.base import Json, parse_duration
from rljob_api.spec import RLJobSpec
from rljob_api.status import Progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Snapshot:
    """The contents of a checkpoint, as a job provides them."""

    state: Json
    """What the job needs besides its files in order to resume. It is stored in the manifest."""
    files: Iterable[PendingFile]
    """Each file is copied out of the job when the iterator reaches it, and takes memory until it is written."""
    max_pending_bytes: float = 0
    """How many bytes of copied but unwritten files fit in memory."""
    writer_threads: int = 1
    """How many threads write the files."""


class CheckpointManager:
    """Saves the checkpoints of one attempt, one at a time, on a background thread.

    `get_record` returns the run's current record, for a checkpoint's manifest. `on_saved` is called on the background
    thread after each completed save.
    """

    def __init__(
        self, spec: RLJobSpec, folder: RunFolder, get_record: Callable[[], FullRecord], on_saved: Callable[[], None]
    ) -> None:
        self._spec = spec
        self._folder = folder
        self._get_record = get_record
        self._on_saved = on_saved
        self._executor = ThreadPoolExecutor(1, "saver")
        self._pending_save: Future[None] | None = None
        self._last_save_time = time.monotonic()
        self._start_step = 0
        self.store = CheckpointStore(folder)
        self.saved_step = 0
        """The step of the last save that was started, or else the step that the attempt started from."""
        self.saves_early = False
        """Whether to also save after this attempt's 1st, 2nd, 4th, ... step.

        The operator asks for that if the previous attempt lost steps to an eviction, since another may follow soon.
        """

    def start_from(self, step: int) -> None:
        """Sets the step at which this attempt resumes the run."""
        self._start_step = step
        self.saved_step = step

    def is_due(self, progress: Progress) -> bool:
        """Returns whether the step that has just finished should be saved."""
        step = progress.step
        evaluation = progress.evaluation
        is_best = evaluation and evaluation.best and evaluation.best.step == step
        if step == self._spec.steps or self._spec.mode != "train" or is_best:
            return True
        is_power_of_two = (step - self._start_step).bit_count() == 1
        if self.saves_early and is_power_of_two:
            return True
        interval = self._spec.checkpoint.every
        if isinstance(interval, int):
            return step % interval == 0
        if self._pending_save and not self._pending_save.done():
            return False
        return time.monotonic() - self._last_save_time >= parse_duration(interval)

    def save(self, progress: Progress, take_snapshot: Callable[[], Snapshot]) -> None:
        """Waits for the previous save, and starts a checkpoint of `progress.step`.

        Returns once all files have been copied out of the job, so training can continue while they are written.
        """
        start_time = time.monotonic()
        self.wait_for_save()
        snapshot = take_snapshot()
        self._last_save_time = time.monotonic()
        self.saved_step = progress.step
        writer = FolderWriter(self._folder, self.store.path_for(progress.step), snapshot.writer_threads)
        writer.submit(snapshot.files, snapshot.max_pending_bytes)
        paused_seconds = time.monotonic() - start_time

        def make_manifest(checksums: Mapping[str, Checksum]) -> PendingFile:
            return PendingFile.of(
                MANIFEST_FILE, self.store.manifest(self._get_record(), progress, snapshot.state, checksums)
            )

        def finish() -> None:
            self._folder.flush()  # Otherwise a resumed run's metrics could lack steps that the checkpoint includes.
            writer.finish(make_manifest)
            self.store.prune(self._spec.checkpoint.keep)
            total_seconds = time.monotonic() - start_time
            log.info(
                "Saved step %d in %.1fs, of which training paused for %.1fs",
                progress.step,
                total_seconds,
                paused_seconds,
            )
            self._on_saved()

        self._pending_save = self._executor.submit(finish)

    def wait_for_save(self) -> None:
        """Waits for the background save, if there is one, and raises its error if it failed."""
        if pending_save := self._pending_save:
            self._pending_save = None
            pending_save.result()

    def raise_if_save_failed(self) -> None:
        """Raises the error of a background save that has already failed. It does not wait."""
        if self._pending_save and self._pending_save.done():
            self.wait_for_save()
