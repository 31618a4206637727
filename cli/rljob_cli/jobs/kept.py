"""The runs that are stored in a namespace, and a job that is gone as its run shows it."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from rljob_api import kept
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.kept import KeptRun
from rljob_api.reasons import Reason
from rljob_api.status import RLJobStatus
from rljob_cli import terminal
from rljob_cli.cluster import Denied, KubeClient
from rljob_cli.jobs.job import Overview
from rljob_operator.resources.names import SWEEP_LABEL

if TYPE_CHECKING:
    from rljob.storage.folder import RunFolder
    from rljob_cli.jobs.runs import Run


def in_namespace(cluster: KubeClient, selector: str = "") -> list[tuple[KeptRun, Json]]:
    """Newest first, each with the claim or ConfigMap that holds its record."""
    selector = ",".join(filter(None, [kept.RUN_LABEL, selector]))
    holders = [
        holder | {"kind": kind}
        for kind in kept.HOLDER_KINDS
        for holder in cluster.items(cluster.path(f"{kind.lower()}s"), selector)
    ]
    return kept.newest_first(holders)


def named(cluster: KubeClient, name: str) -> list[tuple[KeptRun, Json]]:
    """By the name of their job, or by the id that `rljob runs` shows."""
    return [(run, holder) for run, holder in in_namespace(cluster) if name in (run.name, run.id)]


def trials_of(cluster: KubeClient, sweep: str) -> list[tuple[KeptRun, Json]]:
    return in_namespace(cluster, f"{SWEEP_LABEL}={sweep[:63].rstrip('-.')}")


def mention_earlier(cluster: KubeClient, name: str) -> None:
    """For a job that has just been created."""
    with contextlib.suppress(Denied):
        job = cluster.job(name)
        goes_on = not job or "from" in job["spec"] or "folder" in job["spec"].get("storage", {})
        for run, _ in [] if goes_on else named(cluster, name)[:1]:
            terminal.notice(run.offer())


class KeptJob:
    def __init__(self, cluster: KubeClient, run: KeptRun) -> None:
        self._cluster, self._run = cluster, run

    def overview(self) -> Overview:
        with self._folder() as folder:
            record, status = folder.record(), folder.status() or RLJobStatus(phase=self._run.phase)
        where = {"namespace": self._cluster.namespace}
        seen = Overview(self._run.name, where, record.spec if record else {}, status, at_rest=True)
        return replace(seen, caveat=f"Its job is gone. The run is kept in {self._run.launch.uri}.")

    @contextlib.contextmanager
    def stored(self) -> Iterator["Run"]:
        from rljob_cli.jobs.runs import Run

        with self._folder() as folder:
            yield Run.in_folder(folder)

    def logged(self) -> list[tuple[int, str]]:
        with self._folder() as folder:
            return [(attempt, "driver") for attempt in sorted(folder.attempts())]

    def log(self, attempt: int, role: str, follow: bool, tail: int | None) -> Iterator[bytes]:
        from rljob_cli.jobs import runs

        with self._folder() as folder:
            yield from runs.log_in(folder, attempt, tail)

    def suspend(self) -> None:
        raise Refusal(Reason.WRONG_PHASE, f"rljob/{self._run.name} is gone, so there is nothing to stop.")

    def resume(self) -> None:
        way = f"Apply a job with spec.from: {{job: {self._run.id}, resume: true}}"
        raise Refusal(Reason.WRONG_PHASE, f"rljob/{self._run.name} is gone, and only its run is kept. {way}")

    def _folder(self) -> contextlib.AbstractContextManager["RunFolder"]:
        from rljob_cli.jobs import reader

        return reader.folder_through(self._cluster, self._run.reader, self._run.launch.uri)
