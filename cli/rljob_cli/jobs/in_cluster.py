"""A job as its resource and its pods show it."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rljob_api import PLURAL
from rljob_api.base import Json
from rljob_api.errors import Failure, Refusal
from rljob_api.launch import CONTAINER, JOB_UID_LABEL, OUTCOME_START
from rljob_api.reasons import Reason
from rljob_api.status import KEPT_ENDINGS, Phase, RLJobStatus, now
from rljob_cli import terminal
from rljob_cli.cluster import Denied, KubeClient
from rljob_cli.jobs import staleness
from rljob_cli.jobs.job import OUTAGE_SECONDS, JobView, Overview, PodState
from rljob_operator.reconcile.observed import OWN_ROLES, ObservedPod

if TYPE_CHECKING:
    from rljob_cli.jobs.runs import Run


def named(name: str, kubeconfig: Path | None, context: str | None, namespace: str | None) -> JobView:
    """The job of that name, else the newest run that one has left."""
    try:
        cluster = KubeClient(kubeconfig, context, namespace)
    except Refusal as refusal:
        raise Refusal(refusal.reason, f"There is no run's folder called {name} here. {refusal}") from None
    if job := cluster.job(name):
        return ClusterJob(cluster, job)
    from rljob_cli.jobs import kept

    runs = []
    with contextlib.suppress(Denied):
        runs = [run for run, _ in kept.named(cluster, name)]
    jobs = cluster.items(cluster.path(PLURAL))
    if runs:
        if len(runs) > 1:
            terminal.notice(f"{len(runs)} stored runs are called {name}. This is the newest, {runs[0].id}.")
        job = next((job for job in jobs if job["metadata"]["uid"] == runs[0].uid), None)
        return ClusterJob(cluster, job) if job else kept.KeptJob(cluster, runs[0])
    others = [job["metadata"]["name"] for job in jobs]
    known = f"It has {', '.join(others[:10])}{', ...' * (len(others) > 10)}" if others else "It has none; see -n"
    raise Refusal(Reason.JOB_NOT_FOUND, f"The namespace {cluster.namespace} has no RLJob {name}. {known}.")


class ClusterJob:
    def __init__(self, cluster: KubeClient, job: Json) -> None:
        self._cluster, self._job, self._fresh = cluster, job, True
        self._name, self._uid = job["metadata"]["name"], job["metadata"]["uid"]

    def overview(self) -> Overview:
        job, pods = self._read(), []
        status = RLJobStatus.model_validate(job.get("status", {}))
        caveat = staleness.warning(self._cluster, status)
        if not caveat and status.observed_generation != job["metadata"]["generation"]:
            caveat = "The operator has not yet seen the job as it is now. If that lasts, run: rljob doctor"
        with contextlib.suppress(Denied):
            pods = [_state(each) for each in self._pods()]
        status = status.with_gpus(status.usage.gpus, now()) if status.usage else status
        where = {"namespace": self._cluster.namespace}
        return Overview(self._name, where, job["spec"], status, pods, caveat, status.finished and not caveat)

    @contextlib.contextmanager
    def stored(self) -> Iterator["Run"]:
        from rljob_cli.jobs import reader
        from rljob_cli.jobs.runs import Run

        with reader.folder_of(self._cluster, self._job, self._pods()) as folder:
            yield Run.in_folder(folder)

    def logged(self) -> list[tuple[int, str]]:
        status = RLJobStatus.model_validate(self._read().get("status", {}))
        found = {(pod.attempt, pod.role) for pod in self._with_logs()}
        # A driver's log outlasts its pod.
        found |= {(each.attempt, "driver") for each in status.history if each.stage == "training"}
        if len(status.history) == KEPT_ENDINGS:  # The status forgets old attempts sooner than the folder does.
            found |= {(attempt, "driver") for attempt, _ in found if attempt < status.history[0].attempt}
        if status.finished and status.resolved and status.attempt and status.attempt.pod_uid:
            found.add((status.attempt.number, "driver"))
        return sorted(found, key=lambda each: (each[0], OWN_ROLES.index(each[1])))

    def log(self, attempt: int, role: str, follow: bool, tail: int | None) -> Iterator[bytes]:
        """Without the outcome that ends a pod's log, which is for the operator."""
        return (line for line in self._log(attempt, role, follow, tail) if not line.startswith(OUTCOME_START.encode()))

    def _log(self, attempt: int, role: str, follow: bool, tail: int | None) -> Iterator[bytes]:
        pod = next((pod for pod in self._with_logs() if (pod.attempt, pod.role) == (attempt, role)), None)
        if pod and pod.exit and pod.outcome and tail is not None:
            yield from deque(self.log(attempt, role, False, None), tail)
            return
        if pod and follow and pod.running_since:
            yield from self._following(pod, tail)
            return
        if pod:
            # The kubelet removes an evicted pod's log, and a lost node does not answer.
            with contextlib.suppress(*[Failure] * (role == "driver" and bool(pod.exit or pod.deleted))):
                yield from self._cluster.lines(
                    self._cluster.path("pods", pod.name, "log"), container=CONTAINER, tailLines=tail
                )
                return
        if role != "driver":
            raise Refusal(Reason.NO_LOG, f"No preflight pod of attempt {attempt} is left.")
        from rljob_cli.jobs import reader, runs

        with reader.folder_of(self._cluster, self._job, self._pods()) as folder:
            yield from runs.log_in(folder, attempt, tail)

    def suspend(self) -> None:
        status = RLJobStatus.model_validate(self._job.get("status", {}))
        if status.finished:
            raise Refusal(
                Reason.WRONG_PHASE, f"rljob/{self._name} has {status.phase.lower()}, so there is nothing to stop."
            )
        self._fresh = False
        self._cluster.edit(self._job, "/spec/suspend", True)

    def resume(self) -> None:
        status = RLJobStatus.model_validate(self._job.get("status", {}))
        if self._job["spec"].get("suspend"):
            self._cluster.edit(self._job, "/spec/suspend", False)
        elif not status.finished:
            terminal.say(f"rljob/{self._name} is not suspended.")
            return
        if status.finished:
            way = "Raise spec.steps to extend it" if status.phase == Phase.SUCCEEDED else "Edit the cause to try again"
            raise Refusal(Reason.WRONG_PHASE, f"rljob/{self._name} has {status.phase.lower()}. {way}.")
        terminal.say(f"rljob/{self._name} resumed")

    def _following(self, pod: ObservedPod, tail: int | None) -> Iterator[bytes]:
        """A stream may break while its pod runs on. Kubernetes' timestamps say where to take it up."""
        path, shown, answered = self._cluster.path("pods", pod.name, "log"), b"", time.monotonic()
        while time.monotonic() - answered < OUTAGE_SECONDS:
            try:
                start: Json = {"sinceTime": f"{shown[:19].decode()}Z"} if shown else {"tailLines": tail}
                before = shown
                with contextlib.suppress(Failure):
                    for line in self._cluster.lines(path, container=CONTAINER, follow=True, timestamps=True, **start):
                        moment, _, text = line.partition(b" ")
                        if moment > before and moment[:1].isdigit():
                            shown, answered = moment, time.monotonic()
                            yield text
                time.sleep(1)
                status = RLJobStatus.model_validate(self._read().get("status", {}))
                running = any(each.uid == pod.uid and each.running_since for each in self._with_logs())
                if not running or (status.attempt and status.attempt.number > pod.attempt):
                    return
                answered = time.monotonic()
            except Failure as failure:
                if failure.reason != Reason.CLUSTER_UNREACHABLE:
                    raise
        raise Failure(Reason.CLUSTER_UNREACHABLE, "The cluster has stopped answering.")

    def _read(self) -> Json:
        job = self._job if self._fresh else self._cluster.job(self._name)
        if job is None or job["metadata"]["uid"] != self._uid:
            raise Failure(Reason.DELETED, f"rljob/{self._name} was deleted.")
        self._job, self._fresh = job, False
        return job

    def _pods(self) -> list[Json]:
        return self._cluster.items(self._cluster.path("pods"), f"{JOB_UID_LABEL}={self._uid}")

    def _with_logs(self) -> list[ObservedPod]:
        pods = (ObservedPod.of(each) for each in self._pods())
        return [pod for pod in pods if pod.role in OWN_ROLES and (pod.running_since or pod.exit)]


def _state(body: Json) -> PodState:
    pod = ObservedPod.of(body)
    if pod.deleted:
        state = "Terminating"
    elif pod.exit:
        state = pod.exit.reason or "Ended"
    else:
        state = "Running" if pod.running_since else pod.trouble.reason if pod.trouble else "Pending"
    return PodState(name=pod.name, role=pod.role, attempt=pod.attempt, state=state, node=body["spec"].get("nodeName"))
