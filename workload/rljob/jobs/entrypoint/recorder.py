"""Records the steps and checkpoints that an entrypoint reports through `rljob.client`."""

import logging
import time
from collections.abc import Iterator
from functools import partial
from typing import IO

from rljob.runs.checkpoint_manager import Snapshot
from rljob.runs.recorder import RunRecorder
from rljob.storage.backend import CHUNK_BYTES, Checksum, PendingFile, StorageBackend
from rljob_api.base import Json, parse_duration
from rljob_api.client_protocol import ClientReport
from rljob_api.status import Progress

log = logging.getLogger(__name__)
# The one file of an entrypoint's checkpoint. It holds whatever the entrypoint's `save` function wrote.
ARCHIVE_NAME = "program.tar.gz"


class ClientApiError(Exception):
    """A misuse of `rljob.client`. The entrypoint's call raises an error with this message."""


class EntrypointRecorder(RunRecorder):
    """The `RunRecorder` of a job with spec.entrypoint."""

    # Whether, in this attempt, the entrypoint has called client.restore, reported a step, and offered to save.
    _has_restored = False
    _has_reported = False
    _can_save = False

    @property
    def reached_last_step(self) -> bool:
        """Whether the job has a spec.steps, and the entrypoint has reported that many."""
        return 0 < self.total_steps <= self.step

    @property
    def seconds_to_save_at_exit(self) -> float:
        """The time limit for a save at exit. It is half of spec.timeouts.step, so it expires before the job stalls."""
        return parse_duration(self._spec.timeouts.step) / 2

    def record_report(self, report: ClientReport) -> None:
        """Records a reported step. If that step was recorded before, the records from it onwards are discarded first.

        Raises:
            ClientApiError: The step is already in a checkpoint, or the entrypoint offers to save but has not restored.
        """
        saved_step = self.checkpoints.saved_step if self.progress.checkpoint else 0
        if report.can_save and not self._has_restored:
            raise ClientApiError(
                "call client.restore before the first report with save, or a restart would lose all progress."
            )
        step = self._next_step(saved_step) if report.step is None else report.step
        if saved_step and step <= saved_step:
            raise ClientApiError(
                f"step {step} was reported, and step {saved_step} is saved. "
                "Continue from the step that client.restore returns."
            )
        if step <= self.step:
            self._rewind_to(step - 1)
        self._can_save |= report.can_save
        self._has_reported = True
        start_time = self._step_start_time
        self._step_start_time = time.monotonic()
        line: Json = {"step": step, "reward": report.reward, "seconds": round(self._step_start_time - start_time, 3)}
        reward = "none" if report.reward is None else f"{report.reward:.3f}"
        log.info("Step %d: reward %s", step, reward, extra={"fields": line})
        self._commit_step(line | {"figures": report.figures}, self.trackers.alerts)

    def describe_unsaved_steps(self) -> str:
        """Returns a sentence that names the steps which no checkpoint has.

        It is empty if there are none, or if the entrypoint does not save through the client.
        """
        first = self.progress.checkpoint.latest.step + 1 if self.progress.checkpoint else 1
        if first > self.step or not self._can_save:
            return ""
        return f"Step {first} was not saved." if first == self.step else f"Steps {first} to {self.step} were not saved."

    def save_archive(self, step: int, archive_file: IO[bytes], size: int) -> None:
        """Stores the entrypoint's archive as the checkpoint of `step`, and waits until it is written."""

        def write(backend: StorageBackend, path: str) -> Checksum:
            archive_file.seek(0)
            return backend.write(path, iter(partial(archive_file.read, CHUNK_BYTES), b""))

        if step != self.step:
            raise ClientApiError(
                f"step {self.step} was reported while step {step} was being saved. Report from one place."
            )
        self.save(lambda: Snapshot({}, [PendingFile(ARCHIVE_NAME, size, write)]))
        self.checkpoints.wait_for_save()

    def restore_archive(self) -> tuple[int, int, Iterator[bytes]]:
        """Returns the step, size and content of the newest checkpoint's archive. Without one, the step is 0."""
        self._has_restored = True
        checkpoints = self.checkpoints.store.all()
        if not checkpoints:
            return 0, 0, iter(())
        newest = checkpoints[-1]
        return newest.step, newest.manifest.files[ARCHIVE_NAME].bytes, newest.read(ARCHIVE_NAME)

    def _progress_without_checkpoint(self) -> Progress:
        """Returns the stored status's progress, because the entrypoint may keep checkpoints of its own.

        Its first report then shows which step it has resumed from.
        """
        status = self._folder.status()
        return Progress.model_validate(status.to_json()) if status else Progress()

    def _next_step(self, saved_step: int) -> int:
        """Returns the step that a report without a step number stands for."""
        if self._has_reported:
            return self.step + 1
        return saved_step + 1 if self._has_restored else 1
