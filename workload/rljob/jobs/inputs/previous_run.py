"""What the preflight takes from the run that a job goes on with, in its own folder or through from.resume."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from rljob.algorithms import schedules
from rljob.runs import edits, input_files
from rljob.storage.checkpoints import Checkpoint, CheckpointStore
from rljob.storage.folder import PROGRAM, RunFolder
from rljob.storage.full_record import FullRecord
from rljob_api.spec import RLJobSpec
from rljob_api.status import Phase


@dataclass(frozen=True)
class PreviousRun:
    record: FullRecord
    """The newest checkpoint's, where there is one: an attempt that saved nothing has changed nothing."""
    checkpoint: Checkpoint | None = None

    @classmethod
    def in_folder(cls, folder: RunFolder) -> Self | None:
        """None if the job would start afresh there."""
        if folder.record() is None:
            return None
        store, status = CheckpointStore(folder), folder.status()
        if saved := store.all():
            return cls(saved[-1].manifest, saved[-1])
        finished = status is not None and status.phase == Phase.SUCCEEDED
        # An entrypoint may keep checkpoints of its own.
        return cls(FullRecord.read(folder)) if finished or store.exist() or folder.names(PROGRAM) else None

    @property
    def is_origin(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.is_origin

    def pins(self, spec: RLJobSpec) -> tuple[str, ...] | None:
        """The packages' versions, unless the job asks for other requirements."""
        before = self.record.spec.get("code", {}).get("requirements", [])
        same = before == (spec.code.requirements if spec.code else [])
        return tuple(self.record.resolved.requirements) if same else None

    def paused(self, spec: RLJobSpec) -> list[str]:
        """The environments of weight 0 that were trained on."""
        trained = self.record.trained if spec.mode != "evaluate" else []
        return [item.name for item in spec.environments if item.name in trained and not item.weight]

    def warn_about_files(self, now: FullRecord, notice: Callable[[str], None]) -> None:
        """Names the input files that a resume does not compare."""
        if not self.is_origin and (names := input_files.not_compared(self.record.input_files, now.input_files)):
            listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
            notice(f"These files are new since the run started, or written by it, and are not compared: {listed}.")

    def warn_about_training(self, spec: RLJobSpec, now: FullRecord, notice: Callable[[str], None]) -> None:
        """Points out what the user may not expect of resumed training: its steps, learning rate and best checkpoint."""
        if self.checkpoint is None or spec.mode != "train":
            return
        step, schedule = self.checkpoint.step, spec.algorithm.schedule
        if step == spec.steps and edits.since(self.record, now):
            notice(f"The run has done its {step} steps, so the edit takes effect only once spec.steps is raised.")
        if spec.steps > self.record.spec["steps"] and (scale := edits.rate_scale(self.checkpoint, spec)) < 1:
            share = scale * schedules.share(schedule.name, schedule.warmup_steps, step + 1, spec.steps)
            notice(
                f"The learning rate has decayed to {100 * share:.2g}% of spec.algorithm.learningRate, and goes on "
                "from there. For a higher one, raise that or change spec.algorithm.schedule."
            )
        scores = self.checkpoint.manifest.progress.evaluation
        if self.is_origin and scores and scores.best:
            notice(f"The best checkpoint so far, of step {scores.best.step}, stays with the run in spec.from.")
