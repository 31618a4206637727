"""Logs a run to Weights & Biases through the `wandb` client."""

import fnmatch
import os
import tempfile
from typing import Any

from rljob.telemetry.tracker import TrackedRun, TrackedStep, TrackerError
from rljob_api.spec.tracking import WandbSpec
from rljob_api.status import Phase

FOLDER = "wandb"
# Turns off wandb's capture of the driver's system metrics, output and command, which say nothing about the training.
METRICS_ONLY_SETTINGS = {
    "console": "off",
    "silent": True,
    "symlink": False,
    "save_code": False,
    "disable_git": True,
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_save_requirements": False,
}


def is_offline() -> bool:
    return os.environ.get("WANDB_MODE") in ("offline", "dryrun")


class WandbTracker:
    """A `Tracker` that logs to a Weights & Biases server, or with WANDB_MODE=offline to the run folder."""

    def __init__(self, run: TrackedRun, settings: WandbSpec) -> None:
        self._run = run
        self._settings = settings
        self._wandb_run: Any = None

    def open(self) -> int:
        """Resumes the run on the server. Offline, earlier attempts' steps are unknown, so it starts the run afresh."""
        import wandb

        folder = self._run.folder
        if self._wandb_run:
            failed_run = self._wandb_run
            self._wandb_run = None
            failed_run.finish(1)
        if is_offline():
            for name in fnmatch.filter(folder.names(FOLDER), f"offline-run-*-{self._run.id}"):
                folder.writer.remove(f"{FOLDER}/{name}")
        try:
            self._wandb_run = wandb.init(
                id=self._run.id,
                name=self._run.record.name,
                config=self._run.spec,
                resume=None if is_offline() else "allow",
                dir=folder.backend.location if is_offline() else tempfile.gettempdir(),
                settings=wandb.Settings(**METRICS_ONLY_SETTINGS),
                **self._settings.to_json(),
            )
        except wandb.errors.UsageError as error:
            raise TrackerError("it will not start; check WANDB_API_KEY, and the project's name") from error
        return int(self._wandb_run.step) - 1

    def log(self, step: TrackedStep) -> None:
        self._wandb_run.log(step.metrics, step=step.number, commit=True)

    def close(self, phase: Phase) -> None:
        exit_code = 1 if phase == Phase.FAILED else 0
        self._wandb_run.finish(exit_code)
