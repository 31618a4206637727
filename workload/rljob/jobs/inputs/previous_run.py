"""The run that a job continues, as the preflight sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from rljob.algorithms import schedules
from rljob.runs import edits, input_changes
from rljob.storage.checkpoints import Checkpoint, CheckpointStore
from rljob.storage.folder import RunFolder
from rljob.storage.full_record import FullRecord
from rljob.storage.layout import ENTRYPOINT_FOLDER
from rljob_api.spec import RLJobSpec
from rljob_api.status import Phase

MAX_NAMED_FILES = 3


@dataclass(frozen=True)
class PreviousRun:
    """The run that a job resumes in its own folder, or continues through from.resume."""

    record: FullRecord
    """The newest checkpoint's record, or run.json if there is no checkpoint.

    run.json may hold the edits of an attempt that saved nothing, and those are not yet part of the run.
    """
    checkpoint: Checkpoint | None = None

    @classmethod
    def from_folder(cls, folder: RunFolder) -> Self | None:
        """Returns the run in `folder`, or None if a job there would start from the beginning."""
        if folder.record() is None:
            return None
        store = CheckpointStore(folder)
        status = folder.status()
        if checkpoints := store.all():
            return cls(checkpoints[-1].manifest, checkpoints[-1])
        finished = status is not None and status.phase == Phase.SUCCEEDED
        # An entrypoint may keep checkpoints of its own, in its subfolder.
        return cls(FullRecord.read(folder)) if finished or store.exist() or folder.names(ENTRYPOINT_FOLDER) else None

    @property
    def is_origin(self) -> bool:
        """Whether this is another job's run, which spec.from names."""
        return self.checkpoint is not None and self.checkpoint.is_origin

    def pinned_requirements(self, spec: RLJobSpec) -> tuple[str, ...] | None:
        """Returns the package versions that the run has used, or None if `spec` has other requirements."""
        old_requirements = self.record.spec.get("code", {}).get("requirements", [])
        new_requirements = spec.code.requirements if spec.code else []
        return tuple(self.record.resolved.requirements) if old_requirements == new_requirements else None

    def paused_environments(self, spec: RLJobSpec) -> list[str]:
        """Returns the names of the environments that the run has trained on, and that have weight 0 in `spec`."""
        trained = self.record.trained if spec.mode != "evaluate" else []
        return [
            environment.name
            for environment in spec.environments
            if environment.name in trained and not environment.weight
        ]

    def warn_about_files(self, new_record: FullRecord, notice: Callable[[str], None]) -> None:
        """Gives a notice that names the input files in which a resume would not detect a change."""
        if self.is_origin:
            return
        if names := input_changes.uncompared_files(self.record.input_files, new_record.input_files):
            listed = ", ".join(names[:MAX_NAMED_FILES])
            if len(names) > MAX_NAMED_FILES:
                listed += f" and {len(names) - MAX_NAMED_FILES} more"
            notice(f"These files are new since the run started, or written by it, and are not compared: {listed}.")

    def warn_about_training(self, spec: RLJobSpec, new_record: FullRecord, notice: Callable[[str], None]) -> None:
        """Points out what may surprise the user about the resumed run's steps, learning rate and best checkpoint."""
        if self.checkpoint is None or spec.mode != "train":
            return
        step = self.checkpoint.step
        if step == spec.steps and edits.differences_between(self.record, new_record):
            notice(f"The run has done its {step} steps, so the edit takes effect only once spec.steps is raised.")
        is_extended = spec.steps > self.record.spec["steps"]
        scale = edits.learning_rate_scale(self.checkpoint, spec) if is_extended else 1.0
        if scale < 1:
            schedule = spec.algorithm.schedule
            fraction = scale * schedules.rate_fraction(schedule.name, schedule.warmup_steps, step + 1, spec.steps)
            notice(
                f"The learning rate has decayed to {100 * fraction:.2g}% of spec.algorithm.learningRate, and continues "
                "from there. For a higher one, raise that or change spec.algorithm.schedule."
            )
        evaluation = self.checkpoint.manifest.progress.evaluation
        if self.is_origin and evaluation and evaluation.best:
            notice(f"The best checkpoint so far, of step {evaluation.best.step}, stays with the run in spec.from.")
