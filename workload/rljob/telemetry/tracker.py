"""What every tracker does."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol, Self

from rljob.storage.folder import RunFolder, RunRecord
from rljob.telemetry.flatten import numbers
from rljob_api.base import Json
from rljob_api.spec_secrets import without_secrets
from rljob_api.status import Phase, now


@dataclass(frozen=True)
class TrackedRun:
    """The run."""

    id: str
    """The same in all its attempts."""
    record: RunRecord
    folder: RunFolder

    @property
    def spec(self) -> Json:
        """The spec as a tracker gets it. An earlier release's record may hold secrets."""
        return without_secrets(self.record.spec)


@dataclass(frozen=True)
class TrackedStep:
    number: int
    time: datetime
    figures: dict[str, float]

    @classmethod
    def of(cls, line: Json) -> Self:
        """From a line of metrics.jsonl, under names that every tracker takes."""
        found = numbers({"train": line | {"step": None, "evaluation": None}, "eval": line.get("evaluation")})
        figures = {re.sub(r"[^-\w./]", "_", name.replace("@", "_at_")): value for name, value in found.items()}
        return cls(line["step"], datetime.fromisoformat(line["time"]) if "time" in line else now(), figures)


class Tracker(Protocol):
    """After any error, `open` is called again."""

    def open(self) -> int:
        """The last step that it has of this run, or -1."""

    def log(self, step: TrackedStep) -> None: ...

    def close(self, phase: Phase) -> None: ...


class TrackerError(Exception):
    """Its text is known to hold no secret."""
