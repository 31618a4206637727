"""The view of a job that was deleted from a cluster, but whose run is still stored there."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.status import RLJobStatus
from rljob_api.stored_runs import StoredRun
from rljob_cli.cluster import KubeClient
from rljob_cli.jobs.view import JobOverview

if TYPE_CHECKING:
    from rljob.storage.folder import RunFolder
    from rljob_cli.jobs.runs import RunReader


class DeletedJob:
    """A `JobView` that reads everything from the run folder, starting a reader pod for each call."""

    def __init__(self, cluster: KubeClient, run: StoredRun) -> None:
        self._cluster = cluster
        self._run = run

    def overview(self) -> JobOverview:
        with self._open_folder() as folder:
            record = folder.record()
            status = folder.status() or RLJobStatus(phase=self._run.phase)
        return JobOverview(
            name=self._run.name,
            location={"namespace": self._cluster.namespace},
            spec=record.spec if record else {},
            status=status,
            caveat=f"Its job was deleted. The run is kept in {self._run.launch.uri}.",
            settled=True,
        )

    @contextlib.contextmanager
    def open_run(self) -> Iterator["RunReader"]:
        from rljob_cli.jobs.runs import RunReader

        with self._open_folder() as folder:
            yield RunReader.from_folder(folder)

    def available_logs(self) -> list[tuple[int, str]]:
        with self._open_folder() as folder:
            return [(attempt, "driver") for attempt in sorted(folder.attempts())]

    def read_log(self, attempt: int, role: str, follow: bool, tail: int | None) -> Iterator[bytes]:
        from rljob_cli.jobs import runs

        with self._open_folder() as folder:
            yield from runs.read_driver_log(folder, attempt, tail)

    def suspend(self) -> None:
        raise Refusal(Reason.WRONG_PHASE, f"rljob/{self._run.name} was deleted, so there is nothing to stop.")

    def resume(self) -> None:
        advice = f"Apply a job with spec.from: {{job: {self._run.id}, resume: true}}"
        raise Refusal(Reason.WRONG_PHASE, f"rljob/{self._run.name} was deleted, and only its run is kept. {advice}")

    def _open_folder(self) -> contextlib.AbstractContextManager["RunFolder"]:
        from rljob_cli.jobs import reader_pod

        return reader_pod.open_through_new_pod(self._cluster, self._run.reader, self._run.launch.uri)
