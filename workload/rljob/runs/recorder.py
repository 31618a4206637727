"""Records the progress of any kind of run: in its folder, in the log, in trackers, and for the operator."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from rljob.runs import edits, health, input_changes, input_files
from rljob.runs.checkpoint_manager import CheckpointManager, Snapshot
from rljob.runs.trend import TrendTracker
from rljob.storage import origin
from rljob.storage.backend import PendingFile
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.folder import RunFolder, RunRecord
from rljob.storage.folder_writer import FolderWriter
from rljob.storage.full_record import FullRecord
from rljob.storage.layout import EXPORT_FOLDER, METRICS_FILE
from rljob.telemetry import tracking
from rljob_api import redaction
from rljob_api.base import Json
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import FELL_BACK, SCORING_CHANGED, Alert, Phase, Progress, RLJobStatus, now

log = logging.getLogger(__name__)
MAX_LOGGED_VALUE_LENGTH = 200
TRACKER_RESTART_SECONDS = 30


class RunRecorder:
    """Holds a run's progress during one attempt, and writes its record, metrics and status to the run folder.

    Subclasses add the methods by which a kind of job records its steps. Nothing is read or written before `open`.

    Args:
        publish: Updates fields of the report that the operator or the command line follows.
        on_progress: Restarts the driver's stall timeout, during slow work such as verifying a checkpoint.
        observe: Receives each new line of metrics.
    """

    def __init__(
        self,
        spec: RLJobSpec,
        record: RunRecord,
        folder: RunFolder,
        publish: Callable[..., None],
        on_progress: Callable[[], None] = lambda: None,
        observe: Callable[[Json], None] = lambda line: None,
    ) -> None:
        self._spec = spec
        self._folder = folder
        self._publish = publish
        self._on_progress = on_progress
        self._observe = observe
        self._job_record = FullRecord(**dict(record))
        self._record = self._job_record
        """The job's record, with the history of the checkpoint that it resumes."""
        self._lock = threading.Lock()
        self._step_start_time = time.monotonic()
        self._step_alerts: list[Alert] = []  # These are recomputed after every step.
        self._attempt_alerts: list[Alert] = []  # These are raised by `open`, and last for the whole attempt.
        self._final_state: tuple[Phase, Reason, str] | None = None
        self.checkpoints = CheckpointManager(spec, folder, lambda: self._record, self._report_checkpoints)
        self.total_steps = spec.steps
        self.is_training = spec.mode == "train"
        self.reports_loss = False
        """Whether the status shows each step's loss, because the job does not train on rewards."""
        self.running = False
        """Whether this attempt has finished a step."""

    def open(self) -> None:
        """Restores the progress from the newest intact checkpoint, and discards what was recorded after its step.

        Afterwards `checkpoint` is the checkpoint to resume from, or None if the run starts from the beginning.
        """
        self._resume(*self.checkpoints.store.newest_intact(self._on_progress))
        folder = self._folder
        status = _initial_status(folder.status(), folder.attempts(), self._spec.gpus)
        self._status = status.updated(resolved=self._job_record.resolved)
        self._report_checkpoints()

    def fall_back(self, damage: str) -> None:
        """Goes back to the newest intact checkpoint, after loading `checkpoint` has found that damage in it.

        Raises:
            Failure: No checkpoint is intact. Nothing has been discarded then.
        """
        assert self.checkpoint
        older = self.checkpoints.store.newest_intact(self._on_progress, {self.checkpoint.path: damage})
        self.trackers.close(Phase.RESTARTING, TRACKER_RESTART_SECONDS)
        self._resume(*older)
        self._report_checkpoints()

    @property
    def step(self) -> int:
        """The last finished step."""
        return self.progress.step

    @property
    def has_unsaved_steps(self) -> bool:
        return self.checkpoints.saved_step < self.step

    def start_step_timer(self) -> None:
        """Starts timing the attempt's first step, so that its duration excludes the startup."""
        self._step_start_time = time.monotonic()

    def checkpoint_due(self) -> bool:
        """Returns whether the last finished step should be saved."""
        return self.checkpoints.is_due(self.progress)

    def save(self, take_snapshot: Callable[[], Snapshot]) -> None:
        """Starts a checkpoint of the last finished step. See `CheckpointManager.save`."""
        self.checkpoints.save(self.progress, take_snapshot)

    def save_if_needed(self, take_snapshot: Callable[[], Snapshot]) -> None:
        """Starts a checkpoint of the last finished step, unless that step already has one."""
        if self.has_unsaved_steps:
            self.save(take_snapshot)

    def export(self, files: Iterable[PendingFile]) -> None:
        """Writes the files of the trained model, and puts their location in the status."""
        writer = FolderWriter(self._folder, EXPORT_FOLDER)
        writer.submit(files)
        writer.finish()
        self._update_status(export=f"{self._folder.uri}/{EXPORT_FOLDER}")

    def write_final_status(self, phase: Phase, reason: Reason, message: str) -> None:
        """Stores how the attempt ended.

        It takes no lock, because it may be called from a signal handler, or while a write that holds the lock hangs.
        """
        self._final_state = (phase, reason, redaction.redact(message))
        self._folder.write_status(self._status.with_gpus(0, now()).in_phase(*self._final_state, now()))
        self._folder.flush()

    def _resume(self, checkpoint: Checkpoint | None, damage: str | None) -> None:
        """Sets the progress, the record, the folder and the trackers to a checkpoint. `damage` is a newer one's."""
        self._record = self._job_record
        self._attempt_alerts = []
        self._restore_progress(checkpoint, damage)
        tracking_id = self._tracking_id()
        if self.checkpoint:
            self._record_edits(self.checkpoint)
        self._record = self._record.updated(tracking_id=tracking_id)
        self._folder.write_record(self._record)
        last_kept_step = self.step if self.checkpoint or self.step else -1
        self._rewind_to(last_kept_step)
        self.trackers = tracking.Trackers(self._spec.tracking, self._record, tracking_id, self._folder, last_kept_step)

    def _restore_progress(self, checkpoint: Checkpoint | None, damage: str | None) -> None:
        self.checkpoint = checkpoint
        if self.checkpoint is None and self._spec.from_ and self._spec.from_.resume:
            self.checkpoint = origin.resume_from_copy(self._folder, self._on_progress)
        self.progress = self.checkpoint.manifest.progress if self.checkpoint else self._progress_without_checkpoint()
        self.checkpoints.start_from(self.step)
        if self.checkpoint:
            log.info("Resuming after step %d, from %s", self.step, self.checkpoint.path)
        if damage:
            message = f"The run went back to step {self.step}, since a newer checkpoint is damaged: {damage}."
            self._attempt_alerts.append(Alert(type=FELL_BACK, reason=Reason.CHECKPOINT_DAMAGED, message=message))

    def _progress_without_checkpoint(self) -> Progress:
        """Returns the progress that a run without a checkpoint starts from."""
        return Progress()

    def _tracking_id(self) -> str:
        """Returns the run's ID in experiment trackers. Later attempts keep it, and a fork never takes its origin's."""
        if self.checkpoint is None or self.checkpoint.is_origin:
            return tracking.derive_run_id(self._record, self._folder)
        return self.checkpoint.manifest.tracking_id or tracking.derive_run_id(self.checkpoint.manifest, self._folder)

    def _record_edits(self, checkpoint: Checkpoint) -> None:
        """Adds the differences between the job and `checkpoint` to the run's record and progress.

        Every attempt computes them again, until a new checkpoint has stored them. It raises a `Refusal` if an input
        file has changed since the run's own checkpoint.
        """
        before = checkpoint.manifest
        if not checkpoint.is_origin:
            changed_files = input_changes.changed_files(before.input_files, self._record.input_files)
            input_changes.require_none(files=changed_files)
        record = edits.resumed_record(checkpoint, self._record)
        self._record = record
        for change in record.changes:
            if change not in before.changes:
                old = edits.format_value(change.old, MAX_LOGGED_VALUE_LENGTH)
                new = edits.format_value(change.new, MAX_LOGGED_VALUE_LENGTH)
                log.info("After step %d, %s changes from %s to %s", change.step, change.field, old, new)
        evaluation = self.progress.evaluation
        # Forget the best checkpoint if it is in the folder of spec.from's run, or was scored in another way.
        if evaluation and (checkpoint.is_origin or record.scores_since != before.scores_since):
            evaluation = evaluation.updated(best=None)
        self.progress = self.progress.updated(changes=edits.summarise_changes(record.changes), evaluation=evaluation)
        if record.scores_since:
            message = (
                f"An edit after step {record.scores_since - 1} changed how the run is scored. Earlier scores are not "
                "comparable with later ones, so the best checkpoint is chosen from the later ones. "
                "The checkpoint that was best until then is kept."
            )
            log.warning("%s", message)
            self._attempt_alerts.append(Alert(type=SCORING_CHANGED, reason=Reason.EDITED, message=message))

    def _rewind_to(self, step: int) -> None:
        """Discards what was recorded after `step`, and rebuilds the recent metrics and the trend from the rest."""
        self._recent_metrics: deque[Json] = deque(maxlen=health.TREND_STEPS)
        self._trend_tracker = TrendTracker(self.reports_loss)
        self._folder.rewind(step)
        for line in self._folder.lines(METRICS_FILE, up_to=step):
            self._recent_metrics.append(line)
            self._trend_tracker.add(line)

    def _exclude_written_files(self) -> None:
        """Stops treating as inputs the files that changed while the user's code first ran: they are its output."""
        before = self._record.input_files
        after = input_files.exclude_written(before)
        if new_names := [name for _, name in after.written[len(before.written) :]]:
            log.warning("The run writes to %s, which a resume therefore does not compare.", ", ".join(new_names))
            self._record = self._record.updated(input_files=after)
            self._folder.write_record(self._record)

    def _commit_step(self, line: Json, find_alerts: Callable[[], list[Alert]]) -> None:
        """Stores a finished step's line of metrics, and advances the run's progress to that step.

        `find_alerts` is called once the line has been added, and its result replaces the previous step's alerts.
        """
        if not self.running:
            self._exclude_written_files()
        finish_time = now()
        line["time"] = finish_time.isoformat()
        self._folder.add_line(METRICS_FILE, line)
        self.trackers.add(line)
        self._observe(line)
        self._trend_tracker.add(line)
        self._recent_metrics.append(line)
        alerts = find_alerts()
        for alert in alerts:
            if alert not in self._step_alerts:
                log.warning("%s", alert.message)
        self.running = True
        self._step_alerts = alerts
        trend = self._trend_tracker.trend()
        loss = line["loss"] if self.reports_loss else None
        self._update_status(
            step=line["step"], last_step_time=finish_time, reward=line["reward"], loss=loss, trend=trend
        )

    def _report_checkpoints(self) -> None:
        self._update_status(checkpoint=self.checkpoints.store.summary())

    def _update_status(self, **progress_changes: object) -> None:
        """Changes fields of the progress, writes the status to the folder, and publishes it. Any thread may call it."""
        with self._lock:
            self.progress = self.progress.updated(**progress_changes)
            alerts = self._step_alerts + self._attempt_alerts
            if self.progress.suspect_tasks:
                alerts.append(self.progress.suspect_tasks.alert())
            status = self._status.with_progress(self.progress, self._spec.last_step).with_alerts(alerts, now())
            status = status.with_gpus(0 if self._final_state else self._spec.gpus, now())
            status = status.updated(phase=Phase.RUNNING if self.running else Phase.STARTING)
            self._status = status
            if self._final_state:  # A background save may finish after the attempt has ended.
                status = status.in_phase(*self._final_state, now())
            self._folder.write_status(status)
            self._publish(progress=self.progress, running=self.running, alerts=alerts)


def _initial_status(stored: RLJobStatus | None, attempts: list[int], gpus: int) -> RLJobStatus:
    """Returns a new attempt's status, which keeps the start time, history and GPU usage of the `stored` one.

    A driver that was killed is counted as having held its GPUs until it last wrote its status.
    """
    status = RLJobStatus(restarts=len(attempts) - 1, start_time=now())
    if stored and len(attempts) > 1:
        previous_attempt = sorted(attempts)[-2]
        reason = stored.reason or Reason.DRIVER_LOST
        history = stored.with_ended_attempt(previous_attempt, reason, stored.message or "", now()).history
        usage = stored.usage.updated(gpus=0) if stored.usage else None
        status = status.updated(start_time=stored.start_time or now(), history=history, usage=usage)
    return status.with_gpus(gpus, now())
