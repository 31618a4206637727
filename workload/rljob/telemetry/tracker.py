"""The interface of an experiment tracker, and the data that it receives."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol, Self

from rljob.storage.folder import RunFolder, RunRecord
from rljob.telemetry.flatten import finite_numbers
from rljob_api.base import Json
from rljob_api.spec_secrets import without_secrets
from rljob_api.status import Phase, now


@dataclass(frozen=True)
class TrackedRun:
    """The run that a tracker logs."""

    id: str
    """The run's ID in the tracker, which is the same in every attempt."""
    record: RunRecord
    folder: RunFolder

    @property
    def spec(self) -> Json:
        """The spec without secrets, which a record written by an older release may still hold."""
        return without_secrets(self.record.spec)


@dataclass(frozen=True)
class TrackedStep:
    """The metrics of one step, as a flat mapping."""

    number: int
    time: datetime
    metrics: dict[str, float]

    @classmethod
    def of(cls, line: Json) -> Self:
        """Flattens a line of metrics.jsonl. Characters that any tracker rejects in a name are replaced."""
        values = finite_numbers({"train": line | {"step": None, "evaluation": None}, "eval": line.get("evaluation")})
        metrics = {re.sub(r"[^-\w./]", "_", name.replace("@", "_at_")): value for name, value in values.items()}
        time = datetime.fromisoformat(line["time"]) if "time" in line else now()
        return cls(line["step"], time, metrics)


class Tracker(Protocol):
    """An experiment tracker. After any method raises, `open` is called again before the next `log`."""

    def open(self) -> int:
        """Creates or resumes the run in the tracker, and returns the last step that the tracker has, or -1."""

    def log(self, step: TrackedStep) -> None: ...

    def close(self, phase: Phase) -> None:
        """Ends the run in the tracker. `phase` is the job's status.phase at the end of the attempt."""


class TrackerError(Exception):
    """A tracker's error whose message holds no secret, and so may be shown in the status."""
