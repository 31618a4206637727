"""The interface through which commands read and control a job, whether it is in a cluster or in a folder."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from rljob_api import redaction, spec_secrets
from rljob_api.base import ApiModel, Json
from rljob_api.status import Phase, RLJobStatus

if TYPE_CHECKING:
    from rljob_cli.jobs.runs import RunReader

# How long a command that follows a job waits for a cluster that does not respond.
MAX_OUTAGE_SECONDS = 600


class PodState(ApiModel):
    """One of a job's pods, as `rljob status` shows it."""

    name: str
    role: str
    attempt: int
    state: str
    node: str | None = None


@dataclass(frozen=True)
class JobOverview:
    """A snapshot of a job, with everything that `rljob status` and `rljob watch` show."""

    name: str
    location: Json
    """Either {"namespace": ...} or {"folder": ...}."""
    spec: Json
    status: RLJobStatus
    pods: Sequence[PodState] = ()
    caveat: str | None = None
    """A warning that the status may be out of date, with the reason."""
    settled: bool = False
    """Whether the job will stay as it is until the user acts."""

    def without_secrets(self) -> "JobOverview":
        """Returns a copy with secrets redacted. A run that an earlier release stored may contain them in plain text."""
        redaction.register_secrets(self.spec)
        status = RLJobStatus.model_validate(redaction.redact_json(self.status.to_json()))
        return replace(self, spec=spec_secrets.without_secrets(self.spec), status=status)

    @property
    def seconds_left(self) -> int | None:
        """The estimated time until the last step, or None if the job is not running or there is no estimate."""
        if self.status.phase != Phase.RUNNING or not self.status.trend or self.settled or not self.spec.get("steps"):
            return None
        return round((int(self.spec["steps"]) - self.status.step) * self.status.trend.seconds_per_step)

    def to_json(self) -> Json:
        return {
            "name": self.name,
            **self.location,
            "steps": self.spec.get("steps"),
            "secondsLeft": self.seconds_left,
            "caveat": self.caveat,
            "status": self.status.to_json(),
            "pods": [pod.to_json() for pod in self.pods],
        }


class JobView(Protocol):
    """An existing job. A method raises `Refusal` if it does not apply to the job in its current state."""

    def overview(self) -> JobOverview:
        """Returns the job's current state."""

    def open_run(self) -> AbstractContextManager["RunReader"]:
        """Opens the job's run folder for reading. In a cluster, this may start a pod, which lasts for the context."""

    def available_logs(self) -> list[tuple[int, str]]:
        """Returns the attempt and the role (preflight, download or driver) of each known log, oldest first."""

    def read_log(self, attempt: int, role: str, follow: bool, tail: int | None) -> Iterator[bytes]:
        """Yields a log's lines without their newlines. `follow` and `tail` are as in `kubectl logs`."""

    def suspend(self) -> None:
        """Asks the job to save and stop, without waiting for it."""

    def resume(self) -> None:
        """Resumes a suspended job."""
