"""Makes what a decision asks for: a preflight pod, a RayCluster or a driver, each after all that it needs."""

from dataclasses import replace

from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.launch import JOB_UID_LABEL, ROLE_LABEL
from rljob_api.reasons import Reason
from rljob_operator.installation import Installation
from rljob_operator.kube import ApiError, Kube
from rljob_operator.lookups import Lookups
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.observed import Cause, ObservedCluster, ObservedPod
from rljob_operator.reconcile.queueing import NOT_COUNTED
from rljob_operator.resources import cluster, keys, launch, network, pods
from rljob_operator.resources.limits import NamespaceLimits
from rljob_operator.resources.names import KUEUE, QUEUE_LABEL
from rljob_operator.resources.template import BuildContext

# The API server's words for what a LimitRange refuses. It does not name the range.
OUT_OF_RANGE = ("must be less than or equal to", "usage per ", "limit to request ratio")


class Children:
    """Of one job. A quota is charged even for a create that finds its object there, so none is sent for such a one."""

    def __init__(self, kube: Kube, lookups: Lookups, installation: Installation, key: str, is_new: bool) -> None:
        """`is_new` says that the job has no child yet."""
        self._kube, self._lookups, self._installation, self._key = kube, lookups, installation, key
        self._is_new = is_new
        self._tried: set[tuple[str, str]] = set()
        self._extended_for: str | None = None
        self._swept: set[int] = set()

    async def make(self, plan: BuildContext, decision: Decision) -> Cause | None:
        """Raises ApiError and Refusal. Returns why not, if the name is another's."""
        await self._sweep(plan, decision)
        return await self._create(plan, await self._objects(plan, decision))

    async def make_trial(self, plan: BuildContext, generation: int, driver: ObservedPod | None) -> Cause | None:
        """The preflight that tries an edit. It goes to the driver's node, if only one node can mount the claim."""
        claim = plan.launch.claim and await self._kube.get(
            "PersistentVolumeClaim", plan.job.namespace, plan.launch.claim
        )
        beside = driver if claim and "ReadWriteMany" not in claim["spec"]["accessModes"] else None
        settings = launch.config_map(plan.job, plan.launch, plan.spec.edition)
        return await self._create(plan, [settings, *await self._policies(plan), pods.trial(plan, generation, beside)])

    async def extend_policies(self, plan: BuildContext, driver: ObservedPod) -> None:
        """Makes the driver an owner of the job's NetworkPolicies, so that it can still save once the job is deleted."""
        if self._extended_for == driver.uid:
            return
        job = plan.job
        owners = [
            *job.metadata("")["ownerReferences"],
            {"apiVersion": "v1", "kind": "Pod", "name": driver.name, "uid": driver.uid},
        ]
        for policy in await self._kube.list("NetworkPolicy", job.namespace, f"{JOB_UID_LABEL}={job.uid}"):
            if job.edition_in(policy["metadata"]["name"]) and policy["metadata"].get("ownerReferences") != owners:
                await self._kube.patch(policy | {"kind": "NetworkPolicy"}, {"metadata": {"ownerReferences": owners}})
        self._extended_for = driver.uid

    async def rehearse(self, plan: BuildContext) -> None:
        """Has the API server judge each pod of an edited job, and make none. Raises ApiError."""
        for pod in pods.each_kind(plan):
            try:
                await self._kube.ensure(pod, dry_run=True)
            except ApiError as error:
                if "exceeded quota" not in error.message:  # The running attempt will make room.
                    raise

    async def _create(self, plan: BuildContext, objects: list[Json]) -> Cause | None:
        *needed, child = objects
        for body in needed:
            await self._ensure(body)
        if await self._ensure(child):
            return None
        kind, name = child["kind"], child["metadata"]["name"]
        for live in await self._kube.list(kind, plan.job.namespace, fields=f"metadata.name={name}"):
            labelled = live["metadata"].get("labels", {}).get(JOB_UID_LABEL) == plan.job.uid
            if not labelled or (ObservedPod if kind == "Pod" else ObservedCluster).of(live).owner != plan.job.uid:
                return Cause(Reason.NAME_TAKEN, f"The {kind} {name} is not this job's. Delete it, and the job goes on.")
        return None

    async def _ensure(self, body: Json) -> bool:
        """Whether it was made now. Any pod's name may be another's."""
        kind, metadata = body["kind"], body["metadata"]
        known_absent = self._is_new and (kind, metadata["name"]) not in self._tried
        self._tried.add((kind, metadata["name"]))
        if not known_absent and await self._kube.exists(kind, metadata["namespace"], metadata["name"]):
            return False
        return await self._kube.ensure(body) is not None

    async def _objects(self, plan: BuildContext, decision: Decision) -> list[Json]:
        job, secret = plan.job, keys.secret(plan, self._key)
        settings = [launch.config_map(job, plan.launch, edition) for edition in dict.fromkeys((None, plan.edition))]
        if decision.head and decision.head.address:
            driver = await self._driver(plan, decision.head.address)
            # These are made with a cluster, and one that was kept through a preemption is an earlier attempt's.
            is_kept = plan.cluster is not None and plan.cluster.attempt != plan.attempt
            return [*settings, secret, driver] if is_kept else [driver]
        if decision.create == "cluster":
            ray = cluster.ray_cluster(await self._in_its_queue(plan), self._installation.limits.total)
            return [*settings, secret, *await self._policies(plan), ray]
        for_sandboxes = [secret, *await self._policies(plan)] if plan.spec.has_sandboxes else []
        return [*settings, *for_sandboxes, pods.preflight(plan)]

    async def _driver(self, plan: BuildContext, head_address: str) -> Json:
        pod = pods.driver(plan, head_address)
        if plan.queues_driver:
            admitted = await self._kube.ensure(pod, dry_run=True)
            if admitted and f"{KUEUE}managed" not in admitted["metadata"]["labels"]:
                message = "This Kueue does not count the driver with its RayCluster. Turn on its integration for pods."
                raise Refusal(NOT_COUNTED, message)
        return pod

    async def _sweep(self, plan: BuildContext, decision: Decision) -> None:
        """Removes the Secrets of earlier attempts, and the ConfigMaps and NetworkPolicies of earlier editions."""
        job, edit = plan.job, decision.status.edit
        in_use = {plan.cluster.attempt} if plan.cluster else set()  # A cluster may be kept through a preemption.
        if not (past := set(range(1, plan.attempt)) - in_use - self._swept):
            return
        for attempt in sorted(past):
            await self._kube.delete("Secret", job.namespace, job.name_of("keys", attempt), uid=None)
        editions = {plan.spec.edition, edit and edit.edition, edit and edit.fallback and edit.fallback.edition}
        for kind in ("ConfigMap", "NetworkPolicy"):
            for live in await self._kube.list(kind, job.namespace, f"{JOB_UID_LABEL}={job.uid},{ROLE_LABEL}"):
                metadata = live["metadata"]
                if (edition := job.edition_in(metadata["name"])) and edition not in editions:
                    await self._kube.delete(kind, job.namespace, metadata["name"], metadata["uid"])
        self._swept |= past

    async def _in_its_queue(self, plan: BuildContext) -> BuildContext:
        if QUEUE_LABEL in plan.queue_labels:
            return plan
        # Kueue would put the cluster into this queue itself, but without its driver and sandboxes.
        if await self._kube.get("LocalQueue", plan.job.namespace, "default"):
            return replace(plan, queue_labels={**plan.queue_labels, QUEUE_LABEL: "default"})
        return replace(plan, queue_labels={})

    async def _policies(self, plan: BuildContext) -> list[Json]:
        installation = self._installation
        if not installation.network_policies:
            return []
        others = await self._lookups.policies(plan.job.namespace)
        return list(network.policies(plan, installation.namespace, others, installation.nameservers))


def is_final(error: ApiError, limits: NamespaceLimits) -> bool:
    """Admission policies may deny with any status."""
    return error.status in (400, 422) and "denied" not in error.message and not _is_out_of_range(error, limits)


def cause_of(error: ApiError, limits: NamespaceLimits) -> Cause:
    if _is_out_of_range(error, limits):
        return Cause(
            Reason.FORBIDDEN, f"The LimitRange {', '.join(limits.names)} does not admit the job: {error.message}"
        )
    if is_final(error, limits):
        return Cause(Reason.INVALID_SPEC, f"The job's pod settings make an invalid {error.kind}: {error.message}")
    if error.status == 404 and error.kind == "RayCluster":
        return Cause(Reason.KUBERAY_MISSING, "This cluster has no KubeRay. Install its operator, and the job goes on.")
    if error.status == 403 or "denied" in error.message:
        return Cause(Reason.FORBIDDEN, error.message)
    return Cause(Reason.API_ERROR, f"The API server cannot take the job's {error.kind}: {error.message}")


def _is_out_of_range(error: ApiError, limits: NamespaceLimits) -> bool:
    return bool(limits.names) and any(words in error.message for words in OUT_OF_RANGE)
