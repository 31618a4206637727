"""A job as its folder shows it, on this machine or in S3."""

import contextlib
import shlex
import time
from collections.abc import Iterator
from pathlib import Path

from rljob.storage import kept_log, ownership
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.status import Phase, RLJobStatus
from rljob_cli import folder_lock
from rljob_cli.jobs import runs
from rljob_cli.jobs.job import Overview


class FolderJob:
    def __init__(self, location: str) -> None:
        self._folder = runs.folder_at(location)
        self._path = Path(self._folder.uri)
        if not (self._folder.status() or self._folder.record() or self._held()):
            inner = [name for name in self._folder.names()[:200] if "run.json" in self._folder.names(name)]
            hint = f" Name one of those in it, such as {location.rstrip('/')}/{inner[-1]}" if inner else ""
            raise Refusal(Reason.NOT_A_RUN_FOLDER, f"{location} is not a run's folder: it has no run.json.{hint}")

    def overview(self) -> Overview:
        held = self._held()  # First, or a run that ends just now would seem to have been killed.
        record, status = self._folder.record(), self._folder.status() or RLJobStatus(phase=Phase.STARTING)
        ended = status.finished or status.phase == Phase.SUSPENDED
        caveat = None
        if held is False and not ended:
            caveat = f"No process is running it any more. {self._way_on()}"
        elif held and ended:
            caveat = "A process still has the folder, and may go on with it."
        elif held is None and status.phase != Phase.SUCCEEDED:
            caveat = "This is what its driver last wrote here. Only the job itself shows whether it goes on."
        if record and not held and not self._folder.status():
            caveat = "Its status.json is missing or damaged."
        name = runs.Run(self._folder, record).name if record else self._path.name
        # In a cluster, another attempt may follow one that has failed.
        at_rest = status.phase == Phase.SUCCEEDED if self._folder.uri.startswith("s3://") else not held
        return Overview(name, {"folder": self._folder.uri}, record.spec if record else {}, status, (), caveat, at_rest)

    @contextlib.contextmanager
    def stored(self) -> Iterator[runs.Run]:
        yield runs.Run.in_folder(self._folder)

    def logged(self) -> list[tuple[int, str]]:
        attempts = map(ownership.logged_attempt, self._folder.names(kept_log.FOLDER))
        return sorted((attempt, "driver") for attempt in attempts if attempt is not None)

    def log(self, attempt: int, role: str, follow: bool, tail: int | None) -> Iterator[bytes]:
        if role != "driver":
            raise Refusal(Reason.NO_LOG, "A run's folder has no log of the preflight.")
        if not (follow and self._held() and (attempt, role) in self.logged()):
            yield from runs.log_in(self._folder, attempt, tail)
            return
        with (self._path / kept_log.name_of(attempt)).open("rb") as file:
            *lines, rest = file.read().split(b"\n")
            yield from runs.last(lines, tail)
            going = True
            while going:
                time.sleep(0.2)
                going = bool(self._held()) and self.logged()[-1][0] == attempt
                *lines, rest = (rest + file.read()).split(b"\n")
                yield from lines

    def suspend(self) -> None:
        if not self._held():
            raise Refusal(
                Reason.WRONG_PHASE, f"No rljob run is using {self._folder.uri}. For a job in a cluster, give its name."
            )
        folder_lock.ask_to_stop(self._path)

    def resume(self) -> None:
        raise Refusal(Reason.WRONG_PHASE, f"A folder does not hold the job's manifest and data. {self._way_on()}")

    def _held(self) -> bool | None:
        return folder_lock.is_held(self._path)

    def _way_on(self) -> str:
        return f"To go on: rljob run FILE --output {shlex.quote(self._folder.uri)}"
