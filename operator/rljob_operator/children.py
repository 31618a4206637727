"""Makes what a decision asks for: a preflight pod, a RayCluster or a driver, each after all that it needs."""

from dataclasses import replace

from rljob_api.base import Json
from rljob_api.launch import JOB_UID_LABEL
from rljob_operator.installation import Installation
from rljob_operator.kube import ApiError, Kube
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.observed import Cause, Cluster, Pod
from rljob_operator.resources import cluster, keys, launch, network, pods
from rljob_operator.resources.names import QUEUE_LABEL
from rljob_operator.resources.template import Blueprint


class Children:
    def __init__(self, kube: Kube, installation: Installation, key: str) -> None:
        self._kube, self._installation, self._key = kube, installation, key

    async def make(self, plan: Blueprint, decision: Decision) -> Cause | None:
        """Raises ApiError. Returns why not, if the name is another's."""
        *needed, child = await self._objects(plan, decision)
        for body in needed:
            await self._kube.ensure(body)
        if await self._kube.ensure(child):
            return None
        kind, name = child["kind"], child["metadata"]["name"]
        for live in await self._kube.list(kind, plan.job.namespace, fields=f"metadata.name={name}"):
            labelled = live["metadata"].get("labels", {}).get(JOB_UID_LABEL) == plan.job.uid
            if not labelled or (Pod if kind == "Pod" else Cluster).of(live).owner != plan.job.uid:
                return Cause("NameTaken", f"The {kind} {name} is not this job's. Delete it, and the job goes on.")
        return None

    async def _objects(self, plan: Blueprint, decision: Decision) -> list[Json]:
        job, secret = plan.job, keys.secret(plan, self._key)
        if decision.head and decision.head.address:
            kept = plan.cluster is not None and plan.cluster.attempt != plan.attempt
            return [*[secret] * kept, pods.driver(plan, decision.head.address)]
        settings = [launch.config_map(job, plan.launch, edition) for edition in dict.fromkeys((None, plan.edition))]
        if decision.create == "cluster":
            ray = cluster.ray_cluster(await self._in_its_queue(plan), self._installation.limits.total)
            return [*settings, secret, *await self._policies(plan), ray]
        owns_claim = plan.launch.claim == job.name_of("storage")
        claims = [launch.owned_claim(job, self._installation.defaults.claim_size)] * owns_claim
        for_sandboxes = [secret, *await self._policies(plan)] if plan.spec.has_sandboxes else []
        return [*settings, *claims, *for_sandboxes, pods.preflight(plan)]

    async def _in_its_queue(self, plan: Blueprint) -> Blueprint:
        if QUEUE_LABEL in plan.queue_labels:
            return plan
        # Kueue would put the cluster into this queue itself, but without its driver and sandboxes.
        if await self._kube.get("LocalQueue", plan.job.namespace, "default"):
            return replace(plan, queue_labels={**plan.queue_labels, QUEUE_LABEL: "default"})
        return replace(plan, queue_labels={})

    async def _policies(self, plan: Blueprint) -> list[Json]:
        if not self._installation.network_policies:
            return []
        others = await self._kube.list("NetworkPolicy", plan.job.namespace, f"!{JOB_UID_LABEL}")
        return list(network.policies(plan, self._installation.namespace, others))


def is_final(error: ApiError) -> bool:
    """Admission policies may deny with any status."""
    return error.status in (400, 422) and "denied" not in error.message


def cause_of(error: ApiError) -> Cause:
    if is_final(error):
        return Cause("InvalidSpec", f"The job's pod settings make an invalid {error.kind}: {error.message}")
    if error.status == 404 and error.kind == "RayCluster":
        return Cause("KubeRayMissing", "This cluster has no KubeRay. Install its operator, and the job goes on.")
    if error.status == 403 or "denied" in error.message:
        return Cause("Forbidden", error.message)
    return Cause("ApiError", f"The API server cannot take the job's {error.kind}: {error.message}")
