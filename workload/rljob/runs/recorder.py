"""Keeps any run's progress and checkpoints: in its folder, in the log, and for whoever syncs."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from rljob.runs import edits, health, input_changes, input_files
from rljob.runs.trend import TrendTracker
from rljob.storage import origin
from rljob.storage.backend import File
from rljob.storage.checkpoints import MANIFEST, Checkpoint, CheckpointStore
from rljob.storage.folder import EXPORT, METRICS, RunFolder, RunRecord
from rljob.storage.full_record import FullRecord
from rljob.storage.saving import Saving
from rljob.telemetry import tracking
from rljob_api import redaction
from rljob_api.base import Json, seconds
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import FELL_BACK, SCORING_CHANGED, Alert, Phase, Progress, RLJobStatus, now

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Snapshot:
    state: Json
    files: Iterable[File]
    """Each is copied out of the job as it is asked for, and then takes memory until it is written."""
    room: float = 0
    """How many bytes of such copies there is memory for."""
    writers: int = 1


class RunRecorder:
    def __init__(
        self,
        spec: RLJobSpec,
        record: RunRecord,
        folder: RunFolder,
        publish: Callable[..., None],
        progressed: Callable[[], None] = lambda: None,
        observe: Callable[[Json], None] = lambda line: None,
    ) -> None:
        """`publish` reports progress to the operator, `progressed` postpones the phase's timeout, and `observe` gets
        each line of metrics. Nothing is read or written before `open`."""
        self._spec = spec
        self._folder = folder
        self._publish = publish
        self._progressed = progressed
        self._observe = observe
        self._record = FullRecord(**dict(record))
        self._store = CheckpointStore(folder)
        self._saver = ThreadPoolExecutor(1, "saver")
        self._saving: Future[None] | None = None
        self._lock = threading.Lock()
        self._saved_at = self._stepped_at = time.monotonic()
        self._alerts: list[Alert] = []
        self._notes: list[Alert] = []
        self._ending: tuple[Phase, Reason, str] | None = None
        self.steps = spec.steps
        self.trains = spec.mode == "train"
        self.running = False
        """Whether this attempt has finished a step."""
        self.saves_early = False
        """Whether this attempt also saves after its 1st, 2nd, 4th and so on step, as it may soon be evicted again."""

    def open(self) -> None:
        """Restores the run from its newest whole checkpoint, discards what was recorded after that, and reports it."""
        folder = self._folder
        resolved = self._record.resolved
        self._restore_progress()
        run_id = self._tracking_id()
        if self.checkpoint:
            self._take_up_edits(self.checkpoint)
        self._record = self._record.but(tracking_id=run_id)
        folder.write_record(self._record)
        last_kept_step = self.step if self.checkpoint or self.step else -1
        self._go_back_to(last_kept_step)
        self.trackers = tracking.Trackers(self._spec.tracking, self._record, run_id, folder, last_kept_step)
        self._status = _carried_on(folder.status(), folder.attempts(), self._spec.gpus).but(resolved=resolved)
        self._update(checkpoint=self._store.summary())

    def _restore_progress(self) -> None:
        self.checkpoint, damage = self._store.newest_whole(self._progressed)
        if self.checkpoint is None and self._spec.from_ and self._spec.from_.resume:
            self.checkpoint = origin.take_up(self._folder, self._progressed)
        self.progress = self.checkpoint.manifest.progress if self.checkpoint else self._without_checkpoint()
        self._saved_step = self._first_step = self.step
        if self.checkpoint:
            log.info("Resuming after step %d, from %s", self.step, self.checkpoint.path)
        if damage:
            message = f"The run went back to step {self.step}, since a newer checkpoint is damaged: {damage}."
            self._notes.append(Alert(type=FELL_BACK, reason=Reason.CHECKPOINT_DAMAGED, message=message))

    @property
    def step(self) -> int:
        return self.progress.step

    def begin_steps(self) -> None:
        self._stepped_at = time.monotonic()

    def _tracking_id(self) -> str:
        if self.checkpoint is None or self.checkpoint.is_origin:
            return tracking.first_id(self._record, self._folder)
        return self.checkpoint.manifest.tracking_id or tracking.first_id(self.checkpoint.manifest, self._folder)

    def _take_up_edits(self, checkpoint: Checkpoint) -> None:
        """Records what differs from the checkpoint. Until another is saved, the next attempt does so anew."""
        before = checkpoint.manifest
        if not checkpoint.is_origin:
            input_changes.require_none(files=input_files.changed(before.input_files, self._record.input_files))
        self._record = record = edits.carried_on(checkpoint, self._record)
        for change in record.changes:
            if change not in before.changes:
                old, new = edits.shown(change.old, 200), edits.shown(change.new, 200)
                log.info("After step %d, %s changes from %s to %s", change.step, change.field, old, new)
        scores = self.progress.evaluation
        # An origin's best checkpoint is not in this folder.
        if scores and (checkpoint.is_origin or record.scores_since != before.scores_since):
            scores = scores.but(best=None)
        self.progress = self.progress.but(changes=edits.newest(record.changes), evaluation=scores)
        if record.scores_since:
            message = (
                f"An edit after step {record.scores_since - 1} changed how the run is scored. Earlier scores do not "
                "compare with later ones, so the best is chosen anew. The checkpoint that was best until then is kept."
            )
            log.warning("%s", message)
            self._notes.append(Alert(type=SCORING_CHANGED, reason=Reason.EDITED, message=message))

    def _note_written_files(self) -> None:
        """A file that changes while the user's code first runs is that code's output, and no input."""
        before = self._record.input_files
        files = input_files.without_written(before)
        if written := [name for _, name in files.written[len(before.written) :]]:
            log.warning("The run writes to %s, which a resume therefore does not compare.", ", ".join(written))
            self._record = self._record.but(input_files=files)
            self._folder.write_record(self._record)

    def _record_step(self, line: Json, alerts: Callable[[], list[Alert]]) -> None:
        if not self.running:
            self._note_written_files()
        line["time"] = (finished := now()).isoformat()
        self._folder.add_line(METRICS, line)
        self.trackers.add(line)
        self._observe(line)
        self._course.add(line)
        self._recent.append(line)
        for alert in (raised := alerts()):
            if alert not in self._alerts:
                log.warning("%s", alert.message)
        self.running, self._alerts = True, raised
        self._update(step=line["step"], last_step_time=finished, reward=line["reward"], trend=self._course.trend())

    def _without_checkpoint(self) -> Progress:
        return Progress()

    def _go_back_to(self, step: int) -> None:
        self._recent: deque[Json] = deque(maxlen=health.TREND)
        self._course = TrendTracker()
        self._folder.rewind(step)
        for line in self._folder.lines(METRICS, up_to=step):
            self._recent.append(line)
            self._course.add(line)

    def checkpoint_due(self) -> bool:
        every, evaluation = self._spec.checkpoint.every, self.progress.evaluation
        is_best = evaluation and evaluation.best and evaluation.best.step == self.step
        if self.step == self.steps or not self.trains or is_best:
            return True
        if self.saves_early and (self.step - self._first_step).bit_count() == 1:
            return True
        if isinstance(every, int):
            return self.step % every == 0
        return (not self._saving or self._saving.done()) and time.monotonic() - self._saved_at >= seconds(every)

    @property
    def has_unsaved_steps(self) -> bool:
        return self._saved_step < self.step

    def save_unless_saved(self, take: Callable[[], Snapshot]) -> None:
        if self.has_unsaved_steps:
            self.save(take)

    def save(self, take: Callable[[], Snapshot]) -> None:
        """Returns once the job may change again. The files are written meanwhile."""
        started = time.monotonic()
        self.finish_saving()
        snapshot, progress, self._saved_at = take(), self.progress, time.monotonic()
        self._saved_step = progress.step
        saving = Saving(self._folder, self._store.path_for(progress.step), snapshot.writers)
        saving.take(snapshot.files, snapshot.room)
        paused = time.monotonic() - started

        def finish() -> None:
            self._folder.flush()  # Else a resumed run's metrics could lack steps that the checkpoint has.
            saving.finish(
                lambda files: File.of(MANIFEST, self._store.manifest(self._record, progress, snapshot.state, files))
            )
            self._store.prune(self._spec.checkpoint.keep)
            spent = time.monotonic() - started
            log.info("Saved step %d in %.1fs, of which training paused for %.1fs", progress.step, spent, paused)
            self._update(checkpoint=self._store.summary())

        self._saving = self._saver.submit(finish)

    def finish_saving(self) -> None:
        """Raises what a save has failed of."""
        if saving := self._saving:
            self._saving = None
            saving.result()

    def export(self, files: Iterable[File]) -> None:
        (saving := Saving(self._folder, EXPORT)).take(files)
        saving.finish()
        self._update(export=f"{self._folder.uri}/{EXPORT}")

    def end(self, phase: Phase, reason: Reason, message: str) -> None:
        """It takes no lock, as it may be called from a signal's handler, or because a write hangs."""
        self._ending = (phase, reason, redaction.hide(message))
        self._folder.write_status(self._status.with_gpus(0, now()).in_phase(*self._ending, now()))
        self._folder.flush()

    def _update(self, **changes: object) -> None:
        with self._lock:
            self.progress, alerts = self.progress.but(**changes), self._alerts + self._notes
            status = self._status.with_progress(self.progress, self._spec.last_step).with_alerts(alerts, now())
            status = status.with_gpus(0 if self._ending else self._spec.gpus, now())
            self._status = status.but(phase=Phase.RUNNING if self.running else Phase.STARTING)
            self._folder.write_status(self._status.in_phase(*self._ending, now()) if self._ending else self._status)
            self._publish(progress=self.progress, running=self.running, alerts=alerts)


def _carried_on(earlier: RLJobStatus | None, attempts: list[int], gpus: int) -> RLJobStatus:
    """What a new attempt keeps of the folder's status. A driver that was killed held its GPUs until its last write."""
    status = RLJobStatus(restarts=len(attempts) - 1, start_time=now())
    if earlier and len(attempts) > 1:
        reason = earlier.reason or Reason.DRIVER_LOST
        history = earlier.with_ending(sorted(attempts)[-2], reason, earlier.message or "", now()).history
        status = status.but(
            start_time=earlier.start_time or now(), history=history, usage=earlier.usage and earlier.usage.but(gpus=0)
        )
    return status.with_gpus(gpus, now())
