"""A program's steps, as it reports them."""

import logging
import time
from collections.abc import Iterator
from functools import partial
from typing import IO

from rljob.runs.recorder import RunRecorder, Snapshot
from rljob.storage.backend import PIECE_BYTES, Checksum, File, StorageBackend
from rljob_api.base import Json, seconds
from rljob_api.reports import ClientReport
from rljob_api.status import Progress

log = logging.getLogger(__name__)
ARCHIVE = "program.tar.gz"


class ClientApiError(Exception):
    """Of the client. The program is told, as an error of its call."""


class EntrypointRecorder(RunRecorder):
    restored = False
    _reported = False
    _can_save = False

    def _without_checkpoint(self) -> Progress:
        """The program may keep checkpoints of its own. Its first report says where it goes on."""
        earlier = self._folder.status()
        return Progress.model_validate(earlier.to_json()) if earlier else Progress()

    def add(self, told: ClientReport) -> None:
        saved = self._saved_step if self.progress.checkpoint else 0
        if told.can_save and not self.restored:
            raise ClientApiError(
                "call client.restore before the first report with save, or a restart would begin afresh."
            )
        step = (self.step if self._reported else saved * self.restored) + 1 if told.step is None else told.step
        if saved and step <= saved:
            raise ClientApiError(
                f"step {step} was reported, and step {saved} is saved. Go on from what client.restore gives."
            )
        if step <= self.step:
            self._go_back_to(step - 1)
        self._can_save |= told.can_save
        began, self._stepped_at, self._reported = self._stepped_at, time.monotonic(), True
        line: Json = {"step": step, "reward": told.reward, "seconds": round(self._stepped_at - began, 3)}
        log.info(
            "Step %d: reward %s", step, "none" if told.reward is None else f"{told.reward:.3f}", extra={"fields": line}
        )
        self._record_step(line | {"figures": told.figures}, self.trackers.alerts)

    @property
    def seconds_to_save_at_exit(self) -> float:
        """Short enough that a save which hangs is given up before the job counts as stalled."""
        return seconds(self._spec.timeouts.step) / 2

    def unsaved(self) -> str:
        """A sentence on the steps that no checkpoint has. It is empty for a program that saves by other means."""
        first = self.progress.checkpoint.latest.step + 1 if self.progress.checkpoint else 1
        if first > self.step or not self._can_save:
            return ""
        return f"Step {first} was not saved." if first == self.step else f"Steps {first} to {self.step} were not saved."

    def keep(self, step: int, packed: IO[bytes], size: int) -> None:
        def write(place: StorageBackend, path: str) -> Checksum:
            packed.seek(0)
            return place.write(path, iter(partial(packed.read, PIECE_BYTES), b""))

        if step != self.step:
            raise ClientApiError(
                f"step {self.step} was reported while step {step} was being saved. Report from one place."
            )
        self.save(lambda: Snapshot({}, [File(ARCHIVE, size, write)]))
        self.finish_saving()

    def newest(self) -> tuple[int, int, Iterator[bytes]]:
        """The step, the size and the content of the newest checkpoint."""
        self.restored = True
        if not (found := self._store.all()):
            return 0, 0, iter(())
        return found[-1].step, found[-1].manifest.files[ARCHIVE].bytes, found[-1].read(ARCHIVE)
