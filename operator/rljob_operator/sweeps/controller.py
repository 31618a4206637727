"""Writes a sweep's next status, and only then makes and stops its jobs. So a restart repeats no trial."""

import asyncio

from rljob_api import API_VERSION, KIND, SWEEP_KIND
from rljob_api.base import Json
from rljob_api.errors import Refusal, validate
from rljob_api.launch import FILES_ANNOTATION
from rljob_api.reasons import Reason
from rljob_api.status import Phase, RLJobStatus, now
from rljob_api.sweep import RLSweepSpec, RLSweepStatus, TrialState
from rljob_operator.kube import ApiError, Kube
from rljob_operator.resources.names import SWEEP_LABEL, inheritable, queue_labels
from rljob_operator.sweeps.decide import decide, in_sweep_phase
from rljob_operator.watch.queue import WorkQueue
from rljob_operator.watch.store import Key, Store

RECHECK_SECONDS = 30


def owner_of(job: Json) -> Key | None:
    owners = (each for each in job["metadata"].get("ownerReferences", []) if each["kind"] == SWEEP_KIND)
    return next(((job["metadata"]["namespace"], each["uid"]) for each in owners), None)


class SweepController:
    def __init__(self, kube: Kube, store: Store, queue: WorkQueue) -> None:
        self._kube, self._store, self._queue = kube, store, queue
        self._obstacles: dict[Key, ApiError] = {}

    async def reconcile(self, key: Key) -> None:
        sweep = self._store.sweeps.get(key)
        if sweep is None or "deletionTimestamp" in sweep["metadata"]:
            self._obstacles.pop(key, None)
            return
        metadata, old = sweep["metadata"], RLSweepStatus.model_validate(sweep.get("status", {}))
        try:
            (spec := validate(RLSweepSpec, sweep["spec"], "spec")).check()
        except Refusal as refusal:
            await self._write(sweep, old, in_sweep_phase(old, Phase.FAILED, refusal.reason, refusal.message, now()))
            return
        jobs = await self._jobs(key, old)
        statuses = {name: RLJobStatus.model_validate(job.get("status", {})) for name, job in jobs.items()}
        prefix = f"{metadata['name'][:200].rstrip('-.')}-{metadata['uid'][:5]}"
        new = await asyncio.to_thread(decide, spec, old, statuses, prefix, now())
        if (error := self._obstacles.get(key)) and new.phase == Phase.RUNNING:
            new = in_sweep_phase(
                new, Phase.RUNNING, Reason.API_ERROR, f"A trial cannot be made or stopped: {error.message}", now()
            )
        if not await self._write(sweep, old, new):
            self._queue.add_after(key, 1)
            return
        self._obstacles.pop(key, None)
        for trial in new.trials:
            try:
                if trial.state == TrialState.RUNNING and not trial.seen:
                    if not await self._kube.exists(KIND, key[0], trial.job):
                        await self._kube.ensure(_job(sweep, trial.job, spec.trial(trial.parameters)))
                elif trial.state == TrialState.STOPPING and not jobs[trial.job]["spec"].get("suspend"):
                    await self._kube.suspend_job(jobs[trial.job])
            except ApiError as refused:
                self._obstacles[key] = refused
        if new.phase == Phase.RUNNING:
            self._queue.add_after(key, RECHECK_SECONDS if (key in self._obstacles) == bool(error) else 1)

    async def _jobs(self, key: Key, status: RLSweepStatus) -> dict[str, Json]:
        """One that the watch has not shown is looked for, since a cache may only be late."""
        found = {job["metadata"]["name"]: job for job in self._store.jobs.values() if owner_of(job) == key}
        for trial in status.trials:
            if trial.active and trial.seen and trial.job not in found:
                live = await self._kube.get(KIND, key[0], trial.job)
                found |= {trial.job: live} if live and owner_of(live) == key else {}
        return found

    async def _write(self, sweep: Json, old: RLSweepStatus, new: RLSweepStatus) -> bool:
        """False if the sweep had changed."""
        if (new := new.but(observed_generation=sweep["metadata"]["generation"])) == old:
            return True
        if written := await self._kube.write_status(sweep, new.to_json()):
            self._store.note_sweep(written)
        return written is not None


def _job(sweep: Json, name: str, spec: Json) -> Json:
    metadata = sweep["metadata"]
    owner = {"apiVersion": API_VERSION, "kind": SWEEP_KIND, "name": metadata["name"], "uid": metadata["uid"]}
    return {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": {
            "name": name,
            "namespace": metadata["namespace"],
            "labels": inheritable(sweep, "labels")
            | queue_labels(sweep)
            | {SWEEP_LABEL: metadata["name"][:63].rstrip("-.")},
            "annotations": inheritable(sweep, "annotations")
            | {key: text for key, text in metadata.get("annotations", {}).items() if key == FILES_ANNOTATION},
            "ownerReferences": [owner | {"controller": True}],
        },
        "spec": spec,
    }
