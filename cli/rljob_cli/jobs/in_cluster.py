"""The view of a job in a cluster, through its RLJob resource and its pods."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rljob_api import PLURAL
from rljob_api.base import Json
from rljob_api.errors import Failure, Refusal
from rljob_api.launch import CONTAINER, JOB_UID_LABEL
from rljob_api.outcome import OUTCOME_PREFIX
from rljob_api.reasons import Reason
from rljob_api.status import MAX_HISTORY, Phase, RLJobStatus, now
from rljob_cli import terminal
from rljob_cli.cluster import Forbidden, KubeClient
from rljob_cli.jobs import outdated_status
from rljob_cli.jobs.view import MAX_OUTAGE_SECONDS, JobOverview, JobView, PodState
from rljob_operator.reconcile.observed import JOB_OWNED_ROLES, ObservedPod

if TYPE_CHECKING:
    from rljob_cli.jobs.runs import RunReader

MAX_LISTED_JOBS = 10


def find_by_name(name: str, kubeconfig: Path | None, context: str | None, namespace: str | None) -> JobView:
    """Returns the job of that name, or else the newest stored run with that name or id."""
    try:
        cluster = KubeClient(kubeconfig, context, namespace)
    except Refusal as refusal:
        raise Refusal(refusal.reason, f"There is no run's folder called {name} here. {refusal}") from None
    if job := cluster.job(name):
        return ClusterJob(cluster, job)
    from rljob_cli.jobs import deleted_job, stored_runs

    runs = []
    with contextlib.suppress(Forbidden):
        runs = [run for run, _ in stored_runs.find_by_name(cluster, name)]
    jobs = cluster.items(cluster.path(PLURAL))
    if runs:
        if len(runs) > 1:
            terminal.notice(f"{len(runs)} stored runs are called {name}. This is the newest, {runs[0].id}.")
        job = next((job for job in jobs if job["metadata"]["uid"] == runs[0].uid), None)
        return ClusterJob(cluster, job) if job else deleted_job.DeletedJob(cluster, runs[0])
    job_names = [job["metadata"]["name"] for job in jobs]
    if len(job_names) > MAX_LISTED_JOBS:
        job_names = [*job_names[:MAX_LISTED_JOBS], "..."]
    hint = f"It has {', '.join(job_names)}" if job_names else "It has none; see -n"
    raise Refusal(Reason.JOB_NOT_FOUND, f"The namespace {cluster.namespace} has no RLJob {name}. {hint}.")


class ClusterJob:
    """A `JobView` of an RLJob that exists."""

    def __init__(self, cluster: KubeClient, job: Json) -> None:
        self._cluster = cluster
        self._job = job
        self._job_is_fresh = True
        self._name = job["metadata"]["name"]
        self._uid = job["metadata"]["uid"]

    def overview(self) -> JobOverview:
        job = self._current_job()
        status = _status_of(job)
        caveat = outdated_status.warning(self._cluster, status)
        if not caveat and status.observed_generation != job["metadata"]["generation"]:
            caveat = "The operator has not yet seen the job's current spec. If this persists, run: rljob doctor"
        pods = []
        with contextlib.suppress(Forbidden):
            pods = [_pod_state(pod) for pod in self._list_pods()]
        if status.usage:
            status = status.with_gpus(status.usage.gpus, now())  # Brings the GPU-hours up to the present.
        return JobOverview(
            name=self._name,
            location={"namespace": self._cluster.namespace},
            spec=job["spec"],
            status=status,
            pods=pods,
            caveat=caveat,
            settled=status.finished and not caveat,
        )

    @contextlib.contextmanager
    def open_run(self) -> Iterator["RunReader"]:
        from rljob_cli.jobs import reader_pod
        from rljob_cli.jobs.runs import RunReader

        with reader_pod.open_job_folder(self._cluster, self._job, self._list_pods()) as folder:
            yield RunReader.from_folder(folder)

    def available_logs(self) -> list[tuple[int, str]]:
        status = _status_of(self._current_job())
        logs = {(pod.attempt, pod.role) for pod in self._pods_with_logs()}
        # A driver's log is also stored in the run folder, so it outlasts its pod.
        logs |= {(ended.attempt, "driver") for ended in status.history if ended.stage == "training"}
        if len(status.history) == MAX_HISTORY:  # The history drops old attempts whose logs the folder still has.
            logs |= {(attempt, "driver") for attempt, _ in logs if attempt < status.history[0].attempt}
        if status.finished and status.resolved and status.attempt and status.attempt.pod_uid:
            logs.add((status.attempt.number, "driver"))
        return sorted(logs, key=lambda log: (log[0], JOB_OWNED_ROLES.index(log[1])))

    def read_log(self, attempt: int, role: str, follow: bool, tail: int | None) -> Iterator[bytes]:
        """Yields a log's lines, except for the outcome at the end of a pod's log, which is meant for the operator."""
        lines = self._read_raw_log(attempt, role, follow, tail)
        return (line for line in lines if not line.startswith(OUTCOME_PREFIX.encode()))

    def _read_raw_log(self, attempt: int, role: str, follow: bool, tail: int | None) -> Iterator[bytes]:
        """Yields a log's lines from its pod if possible, or else from the run folder."""
        pod = next((pod for pod in self._pods_with_logs() if (pod.attempt, pod.role) == (attempt, role)), None)
        if pod and pod.exit and pod.outcome and tail is not None:  # The outcome must not count as one of the lines.
            yield from deque(self.read_log(attempt, role, follow=False, tail=None), maxlen=tail)
            return
        if pod and follow and pod.running_since:
            yield from self._follow_pod_log(pod, tail)
            return
        if pod:
            log_path = self._cluster.path("pods", pod.name, "log")
            try:
                yield from self._cluster.stream_lines(log_path, container=CONTAINER, tailLines=tail)
                return
            except Failure:
                # The kubelet removes an evicted pod's log, and a lost node does not respond. Use the stored log then.
                is_ended_driver = role == "driver" and bool(pod.exit or pod.deleted)
                if not is_ended_driver:
                    raise
        if role != "driver":
            raise Refusal(Reason.NO_LOG, f"No {role} pod of attempt {attempt} is left.")
        from rljob_cli.jobs import reader_pod, runs

        with reader_pod.open_job_folder(self._cluster, self._job, self._list_pods()) as folder:
            yield from runs.read_driver_log(folder, attempt, tail)

    def suspend(self) -> None:
        status = _status_of(self._job)
        if status.finished:
            raise Refusal(
                Reason.WRONG_PHASE, f"rljob/{self._name} has {status.phase.lower()}, so there is nothing to stop."
            )
        self._job_is_fresh = False
        self._cluster.edit(self._job, {"/spec/suspend": True})

    def resume(self) -> None:
        status = _status_of(self._job)
        if self._job["spec"].get("suspend"):
            self._cluster.edit(self._job, {"/spec/suspend": False})
        elif not status.finished:
            terminal.echo(f"rljob/{self._name} is not suspended.")
            return
        if status.finished:
            succeeded = status.phase == Phase.SUCCEEDED
            advice = (
                "Raise spec.steps to extend it" if succeeded else "Edit the job to fix the cause, and it runs again"
            )
            raise Refusal(Reason.WRONG_PHASE, f"rljob/{self._name} has {status.phase.lower()}. {advice}.")
        terminal.echo(f"rljob/{self._name} resumed")

    def _follow_pod_log(self, pod: ObservedPod, tail: int | None) -> Iterator[bytes]:
        """Yields a running pod's log lines until the pod ends or a later attempt starts.

        The stream can break while the pod is running. It is then reopened at the timestamp of the last line yielded.
        """
        log_path = self._cluster.path("pods", pod.name, "log")
        last_timestamp = b""
        last_response_time = time.monotonic()
        while time.monotonic() - last_response_time < MAX_OUTAGE_SECONDS:
            try:
                # sinceTime has a resolution of one second, so the new stream repeats some lines.
                start: Json = (
                    {"sinceTime": f"{last_timestamp[:19].decode()}Z"} if last_timestamp else {"tailLines": tail}
                )
                resume_after = last_timestamp
                with contextlib.suppress(Failure):
                    lines = self._cluster.stream_lines(
                        log_path, container=CONTAINER, follow=True, timestamps=True, **start
                    )
                    for line in lines:
                        timestamp, _, text = line.partition(b" ")
                        if timestamp > resume_after and timestamp[:1].isdigit():
                            last_timestamp = timestamp
                            last_response_time = time.monotonic()
                            yield text
                time.sleep(1)
                status = _status_of(self._current_job())
                running = any(current.uid == pod.uid and current.running_since for current in self._pods_with_logs())
                if not running or (status.attempt and status.attempt.number > pod.attempt):
                    return
                last_response_time = time.monotonic()
            except Failure as failure:
                if failure.reason != Reason.CLUSTER_UNREACHABLE:
                    raise
        raise Failure(Reason.CLUSTER_UNREACHABLE, "The cluster has stopped answering.")

    def _current_job(self) -> Json:
        """Fetches the RLJob, except on the first call, which reuses the constructor's. Raises if it was deleted."""
        job = self._job if self._job_is_fresh else self._cluster.job(self._name)
        if job is None or job["metadata"]["uid"] != self._uid:
            raise Failure(Reason.DELETED, f"rljob/{self._name} was deleted.")
        self._job = job
        self._job_is_fresh = False
        return job

    def _list_pods(self) -> list[Json]:
        return self._cluster.items(self._cluster.path("pods"), f"{JOB_UID_LABEL}={self._uid}")

    def _pods_with_logs(self) -> list[ObservedPod]:
        """Returns the job's preflight, download and driver pods that have started."""
        pods = (ObservedPod.of(body) for body in self._list_pods())
        return [pod for pod in pods if pod.role in JOB_OWNED_ROLES and (pod.running_since or pod.exit)]


def _status_of(job: Json) -> RLJobStatus:
    return RLJobStatus.model_validate(job.get("status", {}))


def _pod_state(body: Json) -> PodState:
    pod = ObservedPod.of(body)
    if pod.deleted:
        state = "Terminating"
    elif pod.exit:
        state = pod.exit.reason or "Ended"
    elif pod.running_since:
        state = "Running"
    elif pod.start_problem:
        state = pod.start_problem.reason
    else:
        state = "Pending"
    return PodState(name=pod.name, role=pod.role, attempt=pod.attempt, state=state, node=body["spec"].get("nodeName"))
