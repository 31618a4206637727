"""Creates a job's preflight, download and driver pods and its RayClusters, each after the objects that it needs."""

from dataclasses import replace

from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.launch import JOB_UID_LABEL, ROLE_LABEL
from rljob_api.reasons import Reason
from rljob_operator.installation import Installation
from rljob_operator.kube import ApiError, KubeApi
from rljob_operator.list_cache import ListCache
from rljob_operator.names import KUEUE_PREFIX, QUEUE_LABEL
from rljob_operator.reconcile.cause import Cause
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.observed import ObservedCluster, ObservedPod
from rljob_operator.resources import cluster, keys, launch, model_cache, network, pods
from rljob_operator.resources.template import BuildContext


class ChildCreator:
    """Creates the child objects of one job.

    Kubernetes charges a ResourceQuota even for a create that fails because the object exists. So this class first
    checks for each object, unless it is known to be absent.
    """

    def __init__(
        self, kube: KubeApi, lookups: ListCache, installation: Installation, operator_key: str, *, is_new: bool
    ) -> None:
        """`is_new` says that the job has no children yet."""
        self._kube = kube
        self._lookups = lookups
        self._installation = installation
        self._operator_key = operator_key
        self._is_new = is_new
        self._requested: set[tuple[str, str]] = set()
        """The kind and name of every object that this instance has tried to create."""
        self._policy_owner_uid: str | None = None
        self._cleaned_attempts: set[int] = set()

    async def create_child(self, context: BuildContext, decision: Decision) -> Cause | None:
        """Creates the child that the decision asks for.

        Returns a cause if an object that is not this job's has the child's name, or if the claim of its model cache
        cannot be used. Raises ApiError or Refusal.
        """
        if decision.create == "preflight" or context.model_cache_claim:
            context, problem = await self._with_model_cache(context)
            if problem:
                return problem
        await self._delete_obsolete_objects(context, decision)
        return await self._create_in_order(context, await self._build_objects(context, decision))

    async def create_edit_check(
        self, context: BuildContext, generation: int, driver: ObservedPod | None
    ) -> Cause | None:
        """Creates the preflight pod that checks an edit, on the driver's node if only one node can mount the claim."""
        context, problem = await self._with_model_cache(context)
        if problem:
            return problem
        claim = await self._get_claim(context)
        colocate_with = driver if claim and not _is_shared(claim) else None
        config_map = launch.config_map(context.job, context.launch, context.spec.edition)
        policies = await self._build_policies(context)
        pod = pods.edit_check_pod(context, generation, colocate_with)
        return await self._create_in_order(context, [config_map, *policies, pod])

    async def add_driver_as_policy_owner(self, context: BuildContext, driver: ObservedPod) -> None:
        """Makes the driver pod an owner of the job's NetworkPolicies.

        The policies then outlast a deleted job, so its driver can still reach the other pods for its last save.
        """
        if self._policy_owner_uid == driver.uid:
            return
        job = context.job
        owners = [
            *job.metadata("")["ownerReferences"],
            {"apiVersion": "v1", "kind": "Pod", "name": driver.name, "uid": driver.uid},
        ]
        for policy in await self._kube.list("NetworkPolicy", job.namespace, f"{JOB_UID_LABEL}={job.uid}"):
            if job.edition_in(policy["metadata"]["name"]) and policy["metadata"].get("ownerReferences") != owners:
                await self._kube.patch(policy | {"kind": "NetworkPolicy"}, {"metadata": {"ownerReferences": owners}})
        self._policy_owner_uid = driver.uid

    async def dry_run_pods(self, context: BuildContext) -> None:
        """Has the API server validate the job's pods without creating them. Raises ApiError if one is rejected."""
        for pod in pods.dry_run_pods(context):
            try:
                await self._kube.ensure(pod, dry_run=True)
            except ApiError as error:
                if "exceeded quota" not in error.message:  # Ending the running attempt will free quota.
                    raise

    async def _with_model_cache(self, context: BuildContext) -> tuple[BuildContext, Cause | None]:
        """Returns the context with the model cache that a preflight is offered, or else why the job must wait for it.

        The cache's claim is created if the settings name a StorageClass.
        """
        if (offer := model_cache.candidate(context.spec, context.launch)) is None:
            return context, None
        namespace = context.job.namespace
        live = await self._kube.get("PersistentVolumeClaim", namespace, offer.claim)
        settings = model_cache.settings_of(context.spec, context.launch)
        if live is None and settings.storage_class_name:
            live = model_cache.new_claim(offer, settings, namespace)
            await self._kube.ensure(live)
        if problem := model_cache.claim_problem(offer, live):
            return context, None if offer.source == "storage" else problem
        return replace(context, model_cache_offer=offer), None

    async def _create_in_order(self, context: BuildContext, objects: list[Json]) -> Cause | None:
        """Creates the missing objects. The last is the child. Returns a cause if a foreign object has its name."""
        *dependencies, child = objects
        for body in dependencies:
            await self._create_if_absent(body)
        if await self._create_if_absent(child):
            return None
        kind = child["kind"]
        name = child["metadata"]["name"]
        observed_type = ObservedPod if kind == "Pod" else ObservedCluster
        for live in await self._kube.list(kind, context.job.namespace, fields=f"metadata.name={name}"):
            labelled = live["metadata"].get("labels", {}).get(JOB_UID_LABEL) == context.job.uid
            if not labelled or observed_type.of(live).owner != context.job.uid:
                message = f"The {kind} {name} is not this job's. Delete it, and the job will continue."
                return Cause(Reason.NAME_TAKEN, message)
        return None

    async def _create_if_absent(self, body: Json) -> bool:
        """Returns whether this call created the object. If not, the existing one may belong to someone else."""
        kind = body["kind"]
        name = body["metadata"]["name"]
        known_absent = self._is_new and (kind, name) not in self._requested
        self._requested.add((kind, name))
        if not known_absent and await self._kube.exists(kind, body["metadata"]["namespace"], name):
            return False
        return await self._kube.ensure(body) is not None

    async def _build_objects(self, context: BuildContext, decision: Decision) -> list[Json]:
        """Returns the ConfigMaps, Secret and NetworkPolicies that the requested child needs, and then the child."""
        secret = keys.attempt_secret(context, self._operator_key)
        editions = [None] if context.edition is None else [None, context.edition]
        config_maps = [launch.config_map(context.job, context.launch, edition) for edition in editions]
        if decision.head and decision.head.address:
            driver = await self._build_driver(context, decision.head.address)
            # The ConfigMaps and the Secret are created with the attempt's RayCluster, but a preempted one is reused.
            reuses_cluster = context.cluster is not None and context.cluster.attempt != context.attempt
            return [*config_maps, secret, driver] if reuses_cluster else [driver]
        if decision.create == "cluster":
            claim = await self._get_claim(context)
            context = replace(context, claim_is_shared=claim is not None and _is_shared(claim))
            queued_context = await self._with_effective_queue(context)
            ray_cluster = cluster.ray_cluster(queued_context, self._installation.sandbox_limits.total)
            return [*config_maps, secret, *await self._build_policies(context), ray_cluster]
        if decision.create == "download":
            return [*config_maps, secret, *await self._build_policies(context), pods.download_pod(context)]
        for_sandboxes = [secret, *await self._build_policies(context)] if context.spec.has_sandboxes else []
        return [*config_maps, *for_sandboxes, pods.preflight_pod(context)]

    async def _get_claim(self, context: BuildContext) -> Json | None:
        """Returns the claim that holds the run, or None if the run has none or it does not exist."""
        name = context.launch.claim
        return await self._kube.get("PersistentVolumeClaim", context.job.namespace, name) if name else None

    async def _build_driver(self, context: BuildContext, head_address: str) -> Json:
        """Returns the driver pod. Raises Refusal if it must be queued by itself and Kueue does not manage pods."""
        pod = pods.driver_pod(context, head_address)
        if context.queues_driver:
            admitted = await self._kube.ensure(pod, dry_run=True)
            if admitted and f"{KUEUE_PREFIX}managed" not in admitted["metadata"]["labels"]:
                message = "This Kueue does not count the driver with its RayCluster. Turn on its integration for pods."
                raise Refusal(Reason.QUOTA_NOT_COUNTED, message)
        return pod

    async def _delete_obsolete_objects(self, context: BuildContext, decision: Decision) -> None:
        """Deletes the Secrets of earlier attempts, and the ConfigMaps and NetworkPolicies of earlier editions."""
        job = context.job
        # A RayCluster that is kept through a preemption still uses the Secret of the attempt that created it.
        attempts_in_use = {context.cluster.attempt} if context.cluster else set()
        past_attempts = set(range(1, context.attempt)) - attempts_in_use - self._cleaned_attempts
        if not past_attempts:
            return
        for attempt in sorted(past_attempts):
            await self._kube.delete("Secret", job.namespace, job.name_of("keys", attempt), uid=None)
        editions_in_use = {context.spec.edition}
        if edit := decision.status.edit:
            editions_in_use.add(edit.edition)
            if edit.fallback:
                editions_in_use.add(edit.fallback.edition)
        for kind in ("ConfigMap", "NetworkPolicy"):
            for live in await self._kube.list(kind, job.namespace, f"{JOB_UID_LABEL}={job.uid},{ROLE_LABEL}"):
                metadata = live["metadata"]
                edition = job.edition_in(metadata["name"])
                if edition and edition not in editions_in_use:
                    await self._kube.delete(kind, job.namespace, metadata["name"], metadata["uid"])
        self._cleaned_attempts |= past_attempts

    async def _with_effective_queue(self, context: BuildContext) -> BuildContext:
        """Returns the context with the job's own queue, else the namespace's default queue, else no Kueue labels."""
        if QUEUE_LABEL in context.queue_labels:
            return context
        # Kueue would put the cluster into this queue by itself, but without counting the driver and the sandboxes.
        if await self._kube.get("LocalQueue", context.job.namespace, "default"):
            return replace(context, queue_labels={**context.queue_labels, QUEUE_LABEL: "default"})
        return replace(context, queue_labels={})

    async def _build_policies(self, context: BuildContext) -> list[Json]:
        """Returns the job's NetworkPolicies, or none if the chart disables them."""
        installation = self._installation
        if not installation.network_policies:
            return []
        foreign_policies = await self._lookups.foreign_policies(context.job.namespace)
        return list(network.job_policies(context, installation.namespace, foreign_policies, installation.nameservers))


def _is_shared(claim: Json) -> bool:
    return "ReadWriteMany" in claim["spec"]["accessModes"]
