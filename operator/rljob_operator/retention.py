"""Manages a job's PersistentVolumeClaim, so that a stored run outlives its job while an empty claim does not.

Each stored run has a record, which `rljob runs` lists. The record is an annotation on its holder: the job's own claim,
or a ConfigMap if the run is in a bucket or on a claim that the user provides.
"""

import logging
from collections.abc import Sequence

from rljob_api.base import Json
from rljob_api.launch import JOB_UID_LABEL
from rljob_api.quantities import parse_quantity
from rljob_api.reasons import Reason
from rljob_api.status import RLJobStatus, now
from rljob_api.stored_runs import RUN_ANNOTATION, RUN_LABEL, StoredRun
from rljob_operator.kube import ApiError, KubeApi
from rljob_operator.reconcile import contents
from rljob_operator.reconcile.cause import Cause
from rljob_operator.reconcile.observed import ObservedPod
from rljob_operator.resources import storage
from rljob_operator.resources.launch import claim_settings, owns_claim
from rljob_operator.resources.template import BuildContext

log = logging.getLogger(__name__)
CLAIM_KIND = "PersistentVolumeClaim"


class RunRetention:
    """Provisions one job's claim, and keeps the record of its run up to date."""

    def __init__(self, kube: KubeApi) -> None:
        self._kube = kube
        self._recorded_state: object = None
        """The inputs of the last record. `record` calls the API server only when they have changed."""
        self._holder: Json | None = None
        """The claim or ConfigMap on which this job last wrote its record."""
        self.resize_error: str | None = None
        """Why the claim could not be expanded."""

    async def provision_claim(
        self, context: BuildContext, job: Json, status: RLJobStatus, pods: Sequence[ObservedPod]
    ) -> Cause | None:
        """Creates, replaces, adopts or expands the job's own claim, so that a preflight or driver can mount it.

        Returns a cause if the claim is not ready. Raises ApiError.
        """
        ref = context.job
        launch = context.launch
        if not (launch.claim and owns_claim(ref, launch)):
            return None
        desired = storage.claim(ref, launch, job, status)
        live = await self._kube.get(CLAIM_KIND, ref.namespace, launch.claim)
        is_terminating = live is not None and "deletionTimestamp" in live["metadata"]
        if (live is None or is_terminating) and (status.checkpoint or status.export):
            message = f"The claim {launch.claim}, which held the run, was deleted. Restore it, or start a new job."
            return Cause(Reason.CLAIM_LOST, message)
        if live is None:
            await self._kube.ensure(desired)
            return None
        is_empty = _is_unused(live) and not contents.may_hold_a_run(status, pods)
        if is_terminating or (is_empty and not status.restarts and _requested_size(live) < _requested_size(desired)):
            for pod in pods:  # Even a pod that has exited blocks the deletion of its claim.
                await self._kube.delete("Pod", ref.namespace, pod.name, pod.uid)
            metadata = live["metadata"]
            await self._kube.delete(
                CLAIM_KIND, ref.namespace, launch.claim, metadata["uid"], metadata["resourceVersion"]
            )
            return Cause(Reason.WAITING_FOR_VOLUME, f"The claim {launch.claim} is being replaced.")
        if is_empty and live["metadata"]["labels"].get(JOB_UID_LABEL) != ref.uid:
            ownership = {name: desired["metadata"][name] for name in ("labels", "ownerReferences")}
            await self._kube.patch(live, {"metadata": ownership})
        if size := claim_settings(launch, job).get("size"):
            await self._expand_claim(live, size)
        return None

    async def record(
        self,
        context: BuildContext,
        job: Json,
        status: RLJobStatus,
        pods: Sequence[ObservedPod],
        *,
        starts_driver: bool = False,
    ) -> None:
        """Writes the run's record, as soon as a driver may store anything.

        It also removes the job as the holder's owner, so that the holder outlives the job. The job stays the owner if
        it has ended with nothing stored, or if `storage.retain` is false for its own claim.

        Raises ApiError if the job's own claim could not be updated, and so might still be deleted with the job.
        """
        ref = context.job
        launch = context.launch
        if not launch.durable or not (starts_driver or contents.may_hold_a_run(status, pods)):
            return
        is_empty = contents.ended_empty(context.spec, status, pods, now())
        settings = claim_settings(launch, job)
        saved_step = status.checkpoint.latest.step if status.checkpoint else None
        state = (is_empty, status.phase, saved_step, status.export, status.resolved, settings, starts_driver)
        if state == self._recorded_state:
            return
        kind, name = storage.record_holder(ref, launch)
        try:
            live = await self._kube.get(kind, ref.namespace, name)
            # The record of a shared, fixed folder belongs to the last job that started a driver there.
            labels = live["metadata"].get("labels", {}) if live else {}
            if starts_driver or labels.get(JOB_UID_LABEL, ref.uid) == ref.uid:
                delete_with_job = is_empty or (kind == CLAIM_KIND and settings.get("retain") is False)
                run = storage.run_record(context, job, status, StoredRun.from_holder(live) if live else None)
                await self._write_record(context, live, run, delete_with_job=delete_with_job)
            if kind == CLAIM_KIND and live and "size" in settings:
                await self._expand_claim(live, settings["size"])
        except ApiError as error:
            if kind == CLAIM_KIND:  # The job is not at fault, so the status 500 makes it wait instead of fail.
                raise ApiError(kind, 500, f"it cannot be marked to outlive the job: {error.message}") from error
            log.warning("%s/%s: rljob runs will not list this run: %s", ref.namespace, ref.name, error)
        self._recorded_state = state

    async def discard(self) -> None:
        """Deletes the record's holder. Call it only for a deleted job whose storage is known to be empty."""
        if self._holder:
            metadata = self._holder["metadata"]
            await self._kube.delete(self._holder["kind"], metadata["namespace"], metadata["name"], metadata["uid"])

    async def _write_record(
        self, context: BuildContext, live: Json | None, run: StoredRun, *, delete_with_job: bool
    ) -> None:
        """Patches the record onto the `live` holder. A missing holder is created if it is a ConfigMap."""
        ref = context.job
        kind, name = storage.record_holder(ref, context.launch)
        metadata = storage.record_metadata(ref, run)
        job_owners = ref.metadata("storage")["ownerReferences"] if delete_with_job else []
        if live:
            metadata["ownerReferences"] = storage.non_job_owners(live) + job_owners
            live_record = live["metadata"].get("annotations", {}).get(RUN_ANNOTATION)
            live_owners = live["metadata"].get("ownerReferences", [])
            if live_record != metadata["annotations"][RUN_ANNOTATION] or live_owners != metadata["ownerReferences"]:
                await self._kube.patch(live, {"metadata": metadata})
        elif kind != CLAIM_KIND:
            metadata |= {
                "name": name,
                "namespace": ref.namespace,
                "ownerReferences": await self._claim_as_owner(context) + job_owners,
            }
            live = await self._kube.ensure({"apiVersion": "v1", "kind": kind, "metadata": metadata})
        self._holder = live

    async def _claim_as_owner(self, context: BuildContext) -> list[Json]:
        """Returns an owner reference to the user's claim, if any, so that the record is deleted with that claim."""
        name = context.launch.claim
        if name is None:
            return []
        live = await self._kube.get(CLAIM_KIND, context.job.namespace, name)
        if live is None:
            return []
        return [{"apiVersion": "v1", "kind": CLAIM_KIND, "name": name, "uid": live["metadata"]["uid"]}]

    async def _expand_claim(self, live: Json, size: int | str) -> None:
        """Raises the claim's request to `size` if it is smaller. A failure is stored in `resize_error`."""
        self.resize_error = None
        if _requested_size(live) < parse_quantity(size):
            try:
                await self._kube.patch(live, {"spec": {"resources": {"requests": {"storage": size}}}})
            except ApiError as error:
                self.resize_error = error.message


def _is_unused(claim: Json) -> bool:
    """Returns whether a job still owns the claim, and no run was ever recorded on it."""
    metadata = claim["metadata"]
    is_owned_by_job = storage.non_job_owners(claim) != metadata.get("ownerReferences", [])
    return is_owned_by_job and RUN_LABEL not in metadata.get("labels", {})


def _requested_size(claim: Json) -> float:
    return parse_quantity(claim["spec"]["resources"]["requests"]["storage"])
