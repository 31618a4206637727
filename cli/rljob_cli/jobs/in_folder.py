"""The view of a job through its run folder, on this machine or in S3."""

import contextlib
import shlex
import time
from collections.abc import Iterator
from pathlib import Path

from rljob.storage import driver_log, ownership
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.status import Phase, RLJobStatus
from rljob_cli import folder_lock
from rljob_cli.jobs import runs
from rljob_cli.jobs.view import JobOverview


class FolderJob:
    """A `JobView` that reads a run folder. The folder's lock tells whether an `rljob run` is using it."""

    def __init__(self, location: str) -> None:
        self._folder = runs.open_folder(location)
        self._path = Path(self._folder.uri)
        if not (self._folder.status() or self._folder.record() or self._is_locked()):
            nested_runs = [name for name in self._folder.names()[:200] if "run.json" in self._folder.names(name)]
            hint = (
                f" Name one of the runs in it, such as {location.rstrip('/')}/{nested_runs[-1]}" if nested_runs else ""
            )
            raise Refusal(Reason.NOT_A_RUN_FOLDER, f"{location} is not a run's folder: it has no run.json.{hint}")

    def overview(self) -> JobOverview:
        # Check the lock before the status. Otherwise a run that ends in between would seem to have been killed.
        locked = self._is_locked()
        record = self._folder.record()
        status = self._folder.status() or RLJobStatus(phase=Phase.STARTING)
        ended = status.finished or status.phase == Phase.SUSPENDED
        caveat = None
        if locked is False and not ended:
            caveat = f"No process is running it any more. {self._resume_hint()}"
        elif locked and ended:
            caveat = "A process is still using the folder, and may continue the run."
        elif locked is None and status.phase != Phase.SUCCEEDED:
            caveat = "This is what its driver last wrote here. Only the job itself shows whether it is still running."
        if record and not locked and not self._folder.status():
            caveat = "Its status.json is missing or damaged."
        # A folder in S3 may belong to a job in a cluster, where another attempt can follow one that has failed.
        settled = status.phase == Phase.SUCCEEDED if self._folder.uri.startswith("s3://") else not locked
        return JobOverview(
            name=runs.RunReader(self._folder, record).name if record else self._path.name,
            location={"folder": self._folder.uri},
            spec=record.spec if record else {},
            status=status,
            caveat=caveat,
            settled=settled,
        )

    @contextlib.contextmanager
    def open_run(self) -> Iterator[runs.RunReader]:
        yield runs.RunReader.from_folder(self._folder)

    def available_logs(self) -> list[tuple[int, str]]:
        attempts = map(ownership.logged_attempt, self._folder.names(driver_log.FOLDER))
        return sorted((attempt, "driver") for attempt in attempts if attempt is not None)

    def read_log(self, attempt: int, role: str, follow: bool, tail: int | None) -> Iterator[bytes]:
        if role != "driver":
            raise Refusal(Reason.NO_LOG, "A run's folder has no log of the preflight.")
        if not (follow and self._is_locked() and (attempt, role) in self.available_logs()):
            yield from runs.read_driver_log(self._folder, attempt, tail)
            return
        with (self._path / driver_log.path_of(attempt)).open("rb") as file:
            *lines, partial_line = file.read().split(b"\n")
            yield from runs.last_lines(lines, tail)
            attempt_is_running = True
            while attempt_is_running:
                time.sleep(0.2)
                attempt_is_running = bool(self._is_locked()) and self.available_logs()[-1][0] == attempt
                *lines, partial_line = (partial_line + file.read()).split(b"\n")
                yield from lines

    def suspend(self) -> None:
        if not self._is_locked():
            raise Refusal(
                Reason.WRONG_PHASE, f"No rljob run is using {self._folder.uri}. For a job in a cluster, give its name."
            )
        folder_lock.request_stop(self._path)

    def resume(self) -> None:
        raise Refusal(Reason.WRONG_PHASE, f"A folder does not hold the job's manifest and data. {self._resume_hint()}")

    def _is_locked(self) -> bool | None:
        """Returns whether an `rljob run` is using the folder, or None if none ever has."""
        return folder_lock.is_held(self._path)

    def _resume_hint(self) -> str:
        return f"To resume: rljob run FILE --output {shlex.quote(self._folder.uri)}"
