"""Makes a job's own claim, and sees that a stored run outlives its job while an empty claim does not."""

import logging
from collections.abc import Sequence

from rljob_api.base import Json
from rljob_api.kept import RUN_ANNOTATION, RUN_LABEL, KeptRun
from rljob_api.launch import JOB_UID_LABEL
from rljob_api.quantities import amount
from rljob_api.reasons import Reason
from rljob_api.status import RLJobStatus, now
from rljob_operator.kube import ApiError, Kube
from rljob_operator.reconcile import contents
from rljob_operator.reconcile.observed import Cause, ObservedPod
from rljob_operator.resources import launch as launches
from rljob_operator.resources import storage
from rljob_operator.resources.template import BuildContext

log = logging.getLogger(__name__)
CLAIM = "PersistentVolumeClaim"


class Retention:
    """Of one job. It asks the API server only when what it would write has changed."""

    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._written: object = None
        self._holder: Json | None = None
        """What this job last wrote its record on."""
        self.resize_refusal: str | None = None

    async def provide(
        self, plan: BuildContext, job: Json, status: RLJobStatus, pods: Sequence[ObservedPod]
    ) -> Cause | None:
        """Has the job's own claim ready for a preflight or a driver, or says why it is not. Raises ApiError."""
        ref, launch = plan.job, plan.launch
        if not (launch.claim and launches.owns_claim(ref, launch)):
            return None
        wanted = storage.claim(ref, launch, job, status)
        live = await self._kube.get(CLAIM, ref.namespace, launch.claim)
        is_leaving = live is not None and "deletionTimestamp" in live["metadata"]
        if (live is None or is_leaving) and (status.checkpoint or status.export):
            message = f"The claim {launch.claim}, which held the run, was deleted. Restore it, or start a new job."
            return Cause(Reason.CLAIM_LOST, message)
        if live is None:
            await self._kube.ensure(wanted)
            return None
        is_empty = _is_unused(live) and not contents.may_hold_a_run(status, pods)
        if is_leaving or (is_empty and not status.restarts and _size(live) < _size(wanted)):
            for pod in pods:  # Even one that has ended keeps its claim from going.
                await self._kube.delete("Pod", ref.namespace, pod.name, pod.uid)
            metadata = live["metadata"]
            await self._kube.delete(CLAIM, ref.namespace, launch.claim, metadata["uid"], metadata["resourceVersion"])
            return Cause(Reason.WAITING_FOR_VOLUME, f"The claim {launch.claim} is being replaced.")
        if is_empty and live["metadata"]["labels"].get(JOB_UID_LABEL) != ref.uid:
            taken_over = {name: wanted["metadata"][name] for name in ("labels", "ownerReferences")}
            await self._kube.patch(live, {"metadata": taken_over})
        if size := launches.claim_settings(launch, job).get("size"):
            await self._expand(live, size)
        return None

    async def record(
        self,
        plan: BuildContext,
        job: Json,
        status: RLJobStatus,
        pods: Sequence[ObservedPod],
        starts_driver: bool = False,
    ) -> None:
        """Frees the run from its job once a driver may write. Raises ApiError if its own claim may yet be lost."""
        ref, launch = plan.job, plan.launch
        if not launch.durable or not (starts_driver or contents.may_hold_a_run(status, pods)):
            return
        is_empty = contents.ended_empty(plan.spec, status, pods, now())
        settings = launches.claim_settings(launch, job)
        saved_step = status.checkpoint and status.checkpoint.latest.step
        state = (is_empty, status.phase, saved_step, status.export, status.resolved, settings, starts_driver)
        if state == self._written:
            return
        kind, name = storage.holder_of(ref, launch)
        try:
            live = await self._kube.get(kind, ref.namespace, name)
            # A fixed folder's record is that of the last job to start a driver there.
            labels = live["metadata"].get("labels", {}) if live else {}
            if starts_driver or labels.get(JOB_UID_LABEL, ref.uid) == ref.uid:
                goes_with_job = is_empty or (kind == CLAIM and settings.get("retain") is False)
                run = storage.record(plan, job, status, KeptRun.on(live) if live else None)
                await self._write(plan, live, run, goes_with_job)
            if kind == CLAIM and live and "size" in settings:
                await self._expand(live, settings["size"])
        except ApiError as error:
            if kind == CLAIM:  # Whatever the API server says, it is no fault of the job's.
                raise ApiError(kind, 500, f"it cannot be marked to outlive the job: {error.message}") from error
            log.warning("%s/%s: rljob runs will not list this run: %s", ref.namespace, ref.name, error)
        self._written = state

    async def discard(self) -> None:
        """For a job that was deleted while its storage was known to hold nothing."""
        if self._holder:
            metadata = self._holder["metadata"]
            await self._kube.delete(self._holder["kind"], metadata["namespace"], metadata["name"], metadata["uid"])

    async def _write(self, plan: BuildContext, live: Json | None, run: KeptRun, goes_with_job: bool) -> None:
        ref = plan.job
        kind, name = storage.holder_of(ref, plan.launch)
        metadata = storage.marks(ref, run)
        owners = ref.metadata("storage")["ownerReferences"] if goes_with_job else []
        if live:
            metadata["ownerReferences"] = storage.without_jobs(live) + owners
            present = (
                live["metadata"].get("annotations", {}).get(RUN_ANNOTATION),
                live["metadata"].get("ownerReferences", []),
            )
            if present != (metadata["annotations"][RUN_ANNOTATION], metadata["ownerReferences"]):
                await self._kube.patch(live, {"metadata": metadata})
        elif kind != CLAIM:
            metadata |= {
                "name": name,
                "namespace": ref.namespace,
                "ownerReferences": await self._named_claim(plan) + owners,
            }
            live = await self._kube.ensure({"apiVersion": "v1", "kind": kind, "metadata": metadata})
        self._holder = live

    async def _named_claim(self, plan: BuildContext) -> list[Json]:
        """As an owner, so that the record goes when the claim does."""
        name = plan.launch.claim
        if name is None or (live := await self._kube.get(CLAIM, plan.job.namespace, name)) is None:
            return []
        return [{"apiVersion": "v1", "kind": CLAIM, "name": name, "uid": live["metadata"]["uid"]}]

    async def _expand(self, live: Json, size: int | str) -> None:
        self.resize_refusal = None
        if _size(live) < amount(size):
            try:
                await self._kube.patch(live, {"spec": {"resources": {"requests": {"storage": size}}}})
            except ApiError as error:
                self.resize_refusal = error.message


def _is_unused(claim: Json) -> bool:
    """Whether a job still owns it, and no run was ever recorded on it."""
    metadata = claim["metadata"]
    has_job = storage.without_jobs(claim) != metadata.get("ownerReferences", [])
    return has_job and RUN_LABEL not in metadata.get("labels", {})


def _size(claim: Json) -> float:
    return amount(claim["spec"]["resources"]["requests"]["storage"])
