"""What every pod of a job has in common, with the user's settings merged in."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rljob_api import launch as names
from rljob_api.base import Json
from rljob_api.groups import ROLES, Size
from rljob_api.launch import Launch
from rljob_api.ports import Ports
from rljob_api.spec import Driver, RLJobSpec
from rljob_api.status import Resolved
from rljob_operator.reconcile.observed import ObservedCluster
from rljob_operator.resources import grace
from rljob_operator.resources.limits import NamespaceLimits, with_defaults
from rljob_operator.resources.merge import merge, without_nulls
from rljob_operator.resources.names import EDITION_LABEL, JobRef

USER = 1000
MIB = 2**20
CONTAINER_FIELDS = ("image", "env", "envFrom", "volumeMounts")
# A mesh's sidecar would break Ray's connections, and keep a finished pod running.
NO_MESH = {
    "labels": {"sidecar.istio.io/inject": "false", "istio.io/dataplane-mode": "none"},
    "annotations": {"linkerd.io/inject": "disabled"},
}
# Autoscalers would else move the pods to pack their nodes.
STAY = {
    "annotations": {"karpenter.sh/do-not-disrupt": "true", "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
}
# torch asks for the user's name, and a user whom OpenShift picks is in no passwd file.
USER_NAME = {"USER": "rljob"}
NOT_FOR_USERS = ("name", "generateName", "namespace", "ownerReferences")
RESTRICTED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


@dataclass(frozen=True)
class BuildContext:
    """All that the objects of one attempt are built from."""

    job: JobRef
    spec: RLJobSpec
    launch: Launch
    attempt: int
    resolved: Resolved | None = None
    origin_copied: bool = False
    queue_labels: Mapping[str, str] = field(default_factory=dict)
    cluster: ObservedCluster | None = None
    """Once it exists. After a preemption it is an earlier attempt's."""
    limits: NamespaceLimits = field(default_factory=NamespaceLimits)
    queues_driver: bool = False
    """Whether the driver must wait in the queue by itself, as Kueue has not counted it with the cluster."""
    claim_may_grow: bool = False
    saves_early: bool = False

    @property
    def edition(self) -> str | None:
        """Of the launch that its pods read. Any edit ends the first attempt, so that one reads the first launch."""
        return self.spec.edition if self.attempt > 1 else None

    def on_host(self, settings: Driver) -> bool:
        match _users(self.spec, settings):
            case {"spec": {"hostNetwork": True}}:
                return True
        return False

    def ports(self, role: str, settings: Driver) -> Ports:
        movable = role != "driver" or (self.resolved and self.resolved.movable_ports)
        return Ports.on_host(self.job.uid, role) if movable and self.on_host(settings) else Ports()


def template(plan: BuildContext, role: str, settings: Driver, size: Size, container: Json, volumes: list[Json]) -> Json:
    # Ray's object store is in /dev/shm, and so are the buffers of NCCL and of vLLM's processes.
    shared_mib = 2 * size.store_mib + 2048 * size.gpus
    main = {
        "name": names.CONTAINER,
        "resources": _resources(plan, role, settings, size),
        "env": [
            *variables(names.NO_USAGE_REPORTS | names.RAY_SETTINGS | USER_NAME),
            {"name": names.POD_IP, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            {"name": names.POD_NAME, "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        ],
        "volumeMounts": [{"name": "rljob-shm", "mountPath": "/dev/shm"}, {"name": "rljob-tmp", "mountPath": "/tmp"}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": RESTRICTED,
    }
    pod = {
        "metadata": merge(merge(STAY, plan.job.inherited()), NO_MESH),
        "spec": {
            "terminationGracePeriodSeconds": grace.seconds_for(role, plan.spec),
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "dnsPolicy": "ClusterFirstWithHostNet" if plan.on_host(settings) else None,
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": USER,
                "runAsGroup": USER,
                "fsGroup": USER,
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
    labels = plan.job.labels(role, plan.attempt) | {EDITION_LABEL: plan.spec.edition}
    fixed: Json = {
        # With KubeRay's label or another's owner, a pod would count as part of another job.
        "metadata": {"labels": labels | {"ray.io/cluster": None}} | dict.fromkeys(NOT_FOR_USERS),
        # A container that came back in the same pod would hide that its Ray state is gone.
        "spec": {"restartPolicy": "Never"},
    }
    if plan.resolved and plan.resolved.image and _image(plan.spec, settings) == _image(plan.spec, plan.spec.driver):
        fixed["spec"]["containers"] = [{"name": names.CONTAINER, "image": plan.resolved.image}]
    merged: Json = without_nulls(merge(merge(pod, _users(plan.spec, settings)), fixed))
    return merged


def _resources(plan: BuildContext, role: str, settings: Driver, size: Size) -> Json:
    given = {*settings.resources.requests, *settings.resources.limits}
    defaults = plan.launch.resource_defaults.get(role if role in ROLES else "driver", {})
    return plan.limits.fit(with_defaults(size.resources(settings.resources), given, defaults))


def _users(spec: RLJobSpec, settings: Driver) -> Json:
    """The user's settings for one role, as a piece of a pod."""
    given = merge(spec.pod.as_written(), settings.pod.as_written())
    last = given.pop("template", {})
    own = {name: given.pop(name) for name in CONTAINER_FIELDS if name in given}
    piece: Json = merge({"spec": {**given, "containers": [{"name": names.CONTAINER, **own}]}}, last)
    return piece


def _image(spec: RLJobSpec, settings: Driver) -> object:
    match _users(spec, settings):
        case {"spec": {"containers": [{"image": image}, *_]}}:
            return image
    return None


def variables(values: dict[str, str]) -> list[Json]:
    # Kubernetes expands $(NAME) in a value, and $$ stands for $.
    return [{"name": name, "value": value.replace("$", "$$")} for name, value in values.items()]


def declared(**ports: int) -> list[Json]:
    """On the host's network, the scheduler keeps pods that declare the same port on different nodes."""
    return [{"name": name.replace("_", "-"), "containerPort": port} for name, port in ports.items()]
