"""Builds the pod template that all of a job's pods except sandboxes start from, with the user's settings merged in."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rljob_api import launch as names
from rljob_api.base import Json
from rljob_api.launch import Launch, ModelCacheOffer
from rljob_api.ports import Ports
from rljob_api.spec import RLJobSpec, RoleSpec
from rljob_api.status import Resolved
from rljob_api.worker_groups import WORKER_ROLES, PodSize
from rljob_operator.names import EDITION_LABEL, JobRef
from rljob_operator.reconcile.observed import ObservedCluster
from rljob_operator.resources import grace
from rljob_operator.resources.limits import NamespaceLimits, with_defaults
from rljob_operator.resources.merge import merge, without_nulls

DEFAULT_USER_ID = 1000
MIB = 2**20
# The fields of spec.pod that apply to the main container rather than to the pod.
CONTAINER_FIELDS = ("image", "env", "envFrom", "volumeMounts")
# A service mesh's sidecar would break Ray's connections, and keep a finished pod running.
NO_MESH = {
    "labels": {"sidecar.istio.io/inject": "false", "istio.io/dataplane-mode": "none"},
    "annotations": {"linkerd.io/inject": "disabled"},
}
# Without these annotations, autoscalers would evict the pods to consolidate nodes.
DO_NOT_EVICT = {
    "annotations": {"karpenter.sh/do-not-disrupt": "true", "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
}
# torch looks up the user's name, and a user ID that OpenShift assigns is in no passwd file.
USER_NAME_ENV = {"USER": "rljob"}
# These fields are removed from the metadata of a user's pod template.
RESERVED_METADATA_FIELDS = ("name", "generateName", "namespace", "ownerReferences")
RESTRICTED_SECURITY_CONTEXT = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


@dataclass(frozen=True)
class BuildContext:
    """The inputs from which the objects of one attempt are built."""

    job: JobRef
    spec: RLJobSpec
    launch: Launch
    attempt: int
    resolved: Resolved | None = None
    origin_copied: bool = False
    """Whether a preflight has already copied the checkpoint that spec.from names."""
    queue_labels: Mapping[str, str] = field(default_factory=dict)
    cluster: ObservedCluster | None = None
    """The attempt's RayCluster, once it exists. After a preemption, it is one that an earlier attempt created."""
    limits: NamespaceLimits = field(default_factory=NamespaceLimits)
    queues_driver: bool = False
    """Whether the driver pod must be queued by itself, because Kueue has not counted it with the cluster."""
    claim_may_grow: bool = False
    """Whether the job's claim is still empty, and may be replaced by one of the size that the preflight asks for."""
    claim_is_shared: bool = False
    """Whether pods on several nodes can mount the job's claim. It is set only where the RayCluster is built."""
    saves_early: bool = False
    """Whether the driver should save its first checkpoint early, because an eviction has cost steps."""
    model_cache_offer: ModelCacheOffer | None = None
    """The model cache that a preflight is offered."""
    bad_nodes: tuple[str, ...] = ()
    """The nodes that trainer and engine pods must keep off."""

    @property
    def edition(self) -> str | None:
        """The edition of the launch ConfigMap that the pods mount, or None for the job's first launch.

        Any edit ends the first attempt, so that attempt always mounts the first launch.
        """
        return self.spec.edition if self.attempt > 1 else None

    @property
    def model_cache_claim(self) -> str | None:
        """The claim of the model cache that the preflight has settled on."""
        return self.resolved.model_cache.claim if self.resolved and self.resolved.model_cache else None

    def ports(self, role: str, settings: RoleSpec) -> Ports:
        """Returns the ports of a role's pods. On the host network they are moved, to avoid those of other pods."""
        movable = role != "driver" or (self.resolved and self.resolved.movable_ports)
        return Ports.on_host(self.job.uid, role) if movable and uses_host_network(self.spec, settings) else Ports()


def build_pod_template(
    context: BuildContext, role: str, settings: RoleSpec, size: PodSize, container: Json, volumes: list[Json]
) -> Json:
    """Builds the pod template for one role.

    `container` is merged into the main container, and `volumes` are added. The user's settings are merged over the
    result, and last come the fields that users may not change.
    """
    # Ray's object store is in /dev/shm, and so are the buffers of NCCL and of vLLM's processes.
    shared_mib = 2 * size.store_mib + 2048 * size.gpus
    main = {
        "name": names.CONTAINER,
        "resources": _resources(context, role, settings, size),
        "env": [
            *env_vars(names.NO_USAGE_REPORTS | names.RAY_SETTINGS | USER_NAME_ENV),
            {"name": names.POD_IP, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            {"name": names.POD_NAME, "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        ],
        "volumeMounts": [{"name": "rljob-shm", "mountPath": "/dev/shm"}, {"name": "rljob-tmp", "mountPath": "/tmp"}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": RESTRICTED_SECURITY_CONTEXT,
    }
    pod = {
        "metadata": merge(merge(DO_NOT_EVICT, context.job.inherited_metadata()), NO_MESH),
        "spec": {
            "terminationGracePeriodSeconds": grace.grace_period_seconds(role, context.spec),
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "dnsPolicy": "ClusterFirstWithHostNet" if uses_host_network(context.spec, settings) else None,
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": DEFAULT_USER_ID,
                "runAsGroup": DEFAULT_USER_ID,
                "fsGroup": DEFAULT_USER_ID,
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [merge(main, container)],
            "volumes": [
                {"name": "rljob-shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{shared_mib}Mi"}},
                {"name": "rljob-tmp", "emptyDir": {}},
                *volumes,
            ],
        },
    }
    labels = context.job.labels(role, context.attempt) | {EDITION_LABEL: context.spec.edition}
    enforced: Json = {
        # With KubeRay's label or a foreign owner, a pod would count as part of another job.
        "metadata": {"labels": labels | {"ray.io/cluster": None}} | dict.fromkeys(RESERVED_METADATA_FIELDS),
        # A container that restarted in the same pod would hide that its Ray state is gone.
        "spec": {"restartPolicy": "Never"},
    }
    if (
        context.resolved
        and context.resolved.image
        and _image(context.spec, settings) == _image(context.spec, context.spec.driver)
    ):
        # Pins the digest that the preflight ran, so that a tag that moves cannot change the image during the run.
        enforced["spec"]["containers"] = [{"name": names.CONTAINER, "image": context.resolved.image}]
    merged: Json = without_nulls(merge(merge(pod, _user_pod_patch(context.spec, settings)), enforced))
    return merged


def _resources(context: BuildContext, role: str, settings: RoleSpec, size: PodSize) -> Json:
    """Returns a role's resources: its size and the chart's defaults, fitted to the namespace's limits."""
    set_by_job = {*settings.resources.requests, *settings.resources.limits}
    defaults = context.launch.resource_defaults.get(role if role in WORKER_ROLES else "driver", {})
    return context.limits.fit(with_defaults(size.resources(settings.resources), set_by_job, defaults))


def uses_host_network(spec: RLJobSpec, settings: RoleSpec) -> bool:
    """Returns whether the pods of the role with these settings are on their node's network."""
    match _user_pod_patch(spec, settings):
        case {"spec": {"hostNetwork": True}}:
            return True
    return False


def _user_pod_patch(spec: RLJobSpec, settings: RoleSpec) -> Json:
    """Returns the user's pod settings for one role, as a partial pod to merge."""
    pod_fields = merge(spec.pod.as_written(), settings.pod.as_written())
    user_template = pod_fields.pop("template", {})
    container_fields = {name: pod_fields.pop(name) for name in CONTAINER_FIELDS if name in pod_fields}
    main = {"name": names.CONTAINER, **container_fields}
    patch: Json = merge({"spec": {**pod_fields, "containers": [main]}}, user_template)
    return patch


def _image(spec: RLJobSpec, settings: RoleSpec) -> object:
    match _user_pod_patch(spec, settings):
        case {"spec": {"containers": [{"image": image}, *_]}}:
            return image
    return None


def env_vars(values: dict[str, str]) -> list[Json]:
    """Returns `env` entries with these literal values. Each $ is doubled, because Kubernetes expands $(NAME)."""
    return [{"name": name, "value": value.replace("$", "$$")} for name, value in values.items()]


def container_ports(**ports: int) -> list[Json]:
    """Returns `ports` entries. The scheduler puts host-network pods that declare the same port on different nodes."""
    return [{"name": name.replace("_", "-"), "containerPort": port} for name, port in ports.items()]
