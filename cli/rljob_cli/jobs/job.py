"""What the commands need of a job."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from rljob_api import redaction, spec_secrets
from rljob_api.base import Json, Record
from rljob_api.status import Phase, RLJobStatus

if TYPE_CHECKING:
    from rljob_cli.jobs.runs import Run

# How long a command that follows a job waits for a cluster that does not answer.
OUTAGE_SECONDS = 600


class PodState(Record):
    name: str
    role: str
    attempt: int
    state: str
    node: str | None = None


@dataclass(frozen=True)
class Overview:
    name: str
    where: Json
    """Its namespace, or its folder."""
    spec: Json
    status: RLJobStatus
    pods: Sequence[PodState] = ()
    caveat: str | None = None
    """Why the status may not be current."""
    at_rest: bool = False
    """Whether nothing more will happen by itself."""

    def without_secrets(self) -> "Overview":
        """A run that an earlier release stored may have them in clear."""
        redaction.remember(self.spec)
        status = RLJobStatus.model_validate(redaction.hide_in_json(self.status.to_json()))
        return replace(self, spec=spec_secrets.without_secrets(self.spec), status=status)

    @property
    def seconds_left(self) -> int | None:
        if self.status.phase != Phase.RUNNING or not self.status.trend or self.at_rest or not self.spec.get("steps"):
            return None
        return round((int(self.spec["steps"]) - self.status.step) * self.status.trend.seconds_per_step)

    def to_json(self) -> Json:
        return {
            "name": self.name,
            **self.where,
            "steps": self.spec.get("steps"),
            "secondsLeft": self.seconds_left,
            "caveat": self.caveat,
            "status": self.status.to_json(),
            "pods": [pod.to_json() for pod in self.pods],
        }


class JobView(Protocol):
    def overview(self) -> Overview: ...

    def stored(self) -> AbstractContextManager["Run"]: ...

    def logged(self) -> list[tuple[int, str]]:
        """The attempt and role of each log that is known of, in the order of their writing."""

    def log(self, attempt: int, role: str, follow: bool, tail: int | None) -> Iterator[bytes]:
        """Its lines, without their ends."""

    def suspend(self) -> None: ...

    def resume(self) -> None: ...
