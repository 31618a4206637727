"""Weights & Biases, through its own client."""

import fnmatch
import os
import tempfile
from typing import Any

from rljob.telemetry.tracker import TrackedRun, TrackedStep, TrackerError
from rljob_api.spec.tracking import WeightsAndBiases
from rljob_api.status import Phase

FOLDER = "wandb"
# The driver's machine, output and command say nothing of the training.
ONLY_METRICS = {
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
    def __init__(self, run: TrackedRun, settings: WeightsAndBiases) -> None:
        self._run, self._settings = run, settings
        self._client: Any = None

    def open(self) -> int:
        """Offline, nothing can say what an earlier attempt has logged. So each writes the whole run anew."""
        import wandb

        folder = self._run.folder
        if self._client:
            self._client, old = None, self._client
            old.finish(1)
        if is_offline():
            for name in fnmatch.filter(folder.names(FOLDER), f"offline-run-*-{self._run.id}"):
                folder.recorder.remove(f"{FOLDER}/{name}")
        try:
            self._client = wandb.init(
                id=self._run.id,
                name=self._run.record.name,
                config=self._run.spec,
                resume=None if is_offline() else "allow",
                dir=folder.place.location if is_offline() else tempfile.gettempdir(),
                settings=wandb.Settings(**ONLY_METRICS),
                **self._settings.to_json(),
            )
        except wandb.errors.UsageError as error:
            raise TrackerError("it will not start; check WANDB_API_KEY, and the project's name") from error
        return int(self._client.step) - 1

    def log(self, step: TrackedStep) -> None:
        self._client.log(step.figures, step=step.number, commit=True)

    def close(self, phase: Phase) -> None:
        self._client.finish(int(phase == Phase.FAILED))
