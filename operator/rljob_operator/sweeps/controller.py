"""The RLSweep controller."""

import asyncio

from rljob_api import API_VERSION, KIND, SWEEP_KIND
from rljob_api.base import Json
from rljob_api.errors import Refusal, validate
from rljob_api.launch import FILES_ANNOTATION
from rljob_api.reasons import Reason
from rljob_api.status import Phase, RLJobStatus, now
from rljob_api.sweep import RLSweepSpec, RLSweepStatus, TrialState
from rljob_operator.kube import ApiError, KubeApi
from rljob_operator.names import SWEEP_LABEL, inheritable, queue_labels
from rljob_operator.sweeps.decide import decide, in_sweep_phase
from rljob_operator.watch.queue import WorkQueue
from rljob_operator.watch.store import ObjectKey, WatchCache

RECHECK_SECONDS = 30


def owning_sweep(job: Json) -> ObjectKey | None:
    """Returns the key of the sweep that the job is a trial of, if any."""
    for owner in job["metadata"].get("ownerReferences", []):
        if owner["kind"] == SWEEP_KIND:
            return job["metadata"]["namespace"], owner["uid"]
    return None


class SweepController:
    """Reconciles RLSweeps. It writes the status before it creates or suspends jobs, so a restart repeats no trial."""

    def __init__(self, kube: KubeApi, store: WatchCache, queue: WorkQueue) -> None:
        self._kube = kube
        self._store = store
        self._queue = queue
        self._trial_errors: dict[ObjectKey, ApiError] = {}
        """For each sweep, the error from creating or suspending a job in its last reconcile."""

    async def reconcile(self, key: ObjectKey) -> None:
        """Brings one sweep's status and jobs up to date."""
        sweep = self._store.sweeps.get(key)
        if sweep is None or "deletionTimestamp" in sweep["metadata"]:
            self._trial_errors.pop(key, None)
            return
        namespace, _ = key
        metadata = sweep["metadata"]
        old = RLSweepStatus.model_validate(sweep.get("status", {}))
        try:
            spec = validate(RLSweepSpec, sweep["spec"], "spec")
            spec.check()
        except Refusal as refusal:
            failed = in_sweep_phase(old, Phase.FAILED, refusal.reason, refusal.message, now())
            await self._write_status(sweep, old, failed)
            return
        jobs = await self._trial_jobs(key, old)
        statuses = {name: RLJobStatus.model_validate(job.get("status", {})) for name, job in jobs.items()}
        job_prefix = f"{metadata['name'][:200].rstrip('-.')}-{metadata['uid'][:5]}"
        new = await asyncio.to_thread(decide, spec, old, statuses, job_prefix, now())
        last_error = self._trial_errors.get(key)
        if last_error and new.phase == Phase.RUNNING:
            message = f"A trial cannot be made or stopped: {last_error.message}"
            new = in_sweep_phase(new, Phase.RUNNING, Reason.API_ERROR, message, now())
        if not await self._write_status(sweep, old, new):
            self._queue.add_after(key, 1)
            return
        self._trial_errors.pop(key, None)
        for trial in new.trials:
            try:
                if trial.state == TrialState.RUNNING and not trial.seen:
                    if not await self._kube.exists(KIND, namespace, trial.job):
                        await self._kube.ensure(_build_trial_job(sweep, trial.job, spec.trial(trial.parameters)))
                elif trial.state == TrialState.STOPPING and not jobs[trial.job]["spec"].get("suspend"):
                    await self._kube.suspend_job(jobs[trial.job])
            except ApiError as error:
                self._trial_errors[key] = error
        if new.phase == Phase.RUNNING:
            # If an error has just appeared or cleared, the status should show that soon.
            status_is_outdated = (key in self._trial_errors) != bool(last_error)
            self._queue.add_after(key, 1 if status_is_outdated else RECHECK_SECONDS)

    async def _trial_jobs(self, key: ObjectKey, status: RLSweepStatus) -> dict[str, Json]:
        """Returns the sweep's jobs by name. An active job that the cache lacks is read live, in case the cache lags."""
        namespace, _ = key
        jobs = {job["metadata"]["name"]: job for job in self._store.jobs.values() if owning_sweep(job) == key}
        for trial in status.trials:
            if trial.active and trial.seen and trial.job not in jobs:
                live = await self._kube.get(KIND, namespace, trial.job)
                if live and owning_sweep(live) == key:
                    jobs[trial.job] = live
        return jobs

    async def _write_status(self, sweep: Json, old: RLSweepStatus, new: RLSweepStatus) -> bool:
        """Writes the status if it has changed. Returns False if the sweep was modified since it was read."""
        new = new.updated(observed_generation=sweep["metadata"]["generation"])
        if new == old:
            return True
        written = await self._kube.write_status(sweep, new.to_json())
        if written:
            self._store.update_sweep(written)
        return written is not None


def _build_trial_job(sweep: Json, name: str, spec: Json) -> Json:
    """Returns the RLJob for one trial, owned by the sweep."""
    metadata = sweep["metadata"]
    owner = {"apiVersion": API_VERSION, "kind": SWEEP_KIND, "name": metadata["name"], "uid": metadata["uid"]}
    labels = inheritable(sweep, "labels") | queue_labels(sweep) | {SWEEP_LABEL: metadata["name"][:63].rstrip("-.")}
    annotations = inheritable(sweep, "annotations")
    if FILES_ANNOTATION in metadata.get("annotations", {}):
        annotations[FILES_ANNOTATION] = metadata["annotations"][FILES_ANNOTATION]
    return {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": {
            "name": name,
            "namespace": metadata["namespace"],
            "labels": labels,
            "annotations": annotations,
            "ownerReferences": [owner | {"controller": True}],
        },
        "spec": spec,
    }
