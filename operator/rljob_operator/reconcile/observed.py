"""The inputs of `decide`: immutable summaries of a job's pods, RayClusters and driver."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Self

from rljob_api import KIND, sync
from rljob_api.base import Json
from rljob_api.launch import CONTAINER, EDIT_LABEL, ROLE_LABEL
from rljob_api.outcome import OUTCOME_PREFIX, Outcome
from rljob_api.ports import Ports
from rljob_api.quantities import GPU, parse_quantity
from rljob_api.reasons import Reason
from rljob_api.sync import DriverReport
from rljob_operator.names import ATTEMPT_LABEL, AVOIDED_NODES_ANNOTATION, QUEUE_LABEL
from rljob_operator.reconcile.cause import Cause

if TYPE_CHECKING:  # `rljob status` imports this module, and starts faster without the spec's models.
    from rljob_api.spec import RLJobSpec

# The kubelet's reasons for a waiting container.
IMAGE_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
CONTAINER_START_ERRORS = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
# The roles of the pods that the operator creates for an attempt. KubeRay creates the head and worker pods.
JOB_OWNED_ROLES = ("preflight", "download", "driver")
# The role of a preflight pod that checks an edited spec. Such a pod's `attempt` holds the job's generation.
EDIT_CHECK_ROLE = "edit"


@dataclass(frozen=True)
class ContainerExit:
    """How a pod's main container, or else the pod itself, terminated."""

    code: int | None
    reason: str
    """Kubernetes' own reason, such as OOMKilled."""
    message: str = ""


@dataclass(frozen=True)
class ObservedPod:
    """The facts about a pod that decisions depend on."""

    name: str
    uid: str
    role: str
    attempt: int
    owner: str | None = None
    """The UID of the RLJob that owns the pod, or else of the pod's controller."""
    deleted: bool = False
    """Whether the pod is terminating or gone."""
    scheduled: bool = True
    creating_since: datetime | None = None
    """When the pod was scheduled, if none of its containers has started yet."""
    address: str | None = None
    running_since: datetime | None = None
    start_problem: Cause | None = None
    """Why the pod cannot start."""
    exit: ContainerExit | None = None
    disruption: str | None = None
    """The message of the DisruptionTarget condition, if the pod was evicted or preempted."""
    ended_at: datetime | None = None
    """When the main container terminated, or else when the pod was disrupted."""
    ends_by: datetime | None = None
    """The end of the grace period, while the pod is terminating and still runs."""
    lingers: bool = False
    """Whether the main container has terminated and sidecars keep the pod running."""
    stopping: bool = False
    """Whether the operator has already stopped the pod with `KubeApi.stop_pod`."""
    image_digest: str | None = None
    gpus: int = 0
    created: datetime | None = None
    scheduled_since: datetime | None = None
    sync_port: int = sync.PORT
    node: str | None = None
    avoided_nodes: tuple[str, ...] = ()
    """The nodes of status.badNodes when the pod's RayCluster was created, if the pod keeps off them."""

    @property
    def outcome(self) -> Outcome | None:
        """The outcome that a preflight or driver wrote to its termination message, if there is a valid one."""
        try:
            return Outcome.model_validate_json(self.exit.message) if self.exit else None
        except ValueError:
            return None

    @property
    def outcome_is_truncated(self) -> bool:
        """Whether the kubelet cut the outcome short. It divides 12 KiB of termination message among the containers."""
        return bool(self.exit and self.exit.message.startswith(OUTCOME_PREFIX) and self.outcome is None)

    @classmethod
    def of(cls, pod: Json, gone: bool = False) -> Self:
        """Summarizes a Pod object. `gone` says that the watch reported its deletion."""
        metadata = pod["metadata"]
        status = pod.get("status", {})
        role = EDIT_CHECK_ROLE if EDIT_LABEL in metadata["labels"] else metadata["labels"].get(ROLE_LABEL, "")
        conditions = {condition["type"]: condition for condition in status.get("conditions", [])}
        containers = status.get("containerStatuses", [])
        main: Json = next((container for container in containers if container["name"] == CONTAINER), {})
        started_at = main.get("state", {}).get("running", {}).get("startedAt")
        disruption = conditions.get("DisruptionTarget", {})
        scheduled_since = _true_since(conditions.get("PodScheduled", {}))
        avoided_nodes = metadata.get("annotations", {}).get(AVOIDED_NODES_ANNOTATION)
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            role=role,
            attempt=_attempt_number(metadata),
            owner=_owner_uid(metadata),
            deleted=gone or "deletionTimestamp" in metadata,
            scheduled=bool(pod["spec"].get("nodeName")),
            creating_since=None if _has_pulled_an_image(status) else scheduled_since,
            address=status.get("podIP"),
            running_since=_parse_time(started_at),
            start_problem=_start_problem(role, pod, conditions),
            exit=_container_exit(status, main),
            disruption=disruption.get("message", "") if disruption.get("status") == "True" else None,
            ended_at=_ended_at(disruption, main),
            ends_by=_grace_period_end(pod, disruption) if started_at and not gone else None,
            lingers=_only_sidecars_run(status, main),
            stopping=pod["spec"].get("activeDeadlineSeconds") == 1,
            image_digest=_image_digest(main),
            gpus=_gpu_count(pod),
            created=_parse_time(metadata.get("creationTimestamp")),
            scheduled_since=scheduled_since,
            sync_port=_ports(pod).sync,
            node=pod["spec"].get("nodeName"),
            avoided_nodes=tuple(avoided_nodes.split(",")) if avoided_nodes else (),
        )


@dataclass(frozen=True)
class ObservedCluster:
    """The facts about a RayCluster that decisions depend on."""

    name: str
    uid: str
    attempt: int
    owner: str | None = None
    deleted: bool = False
    created: datetime | None = None
    failure: str | None = None
    """Why KubeRay cannot create the cluster's pods."""
    queue: str | None = None
    """The Kueue LocalQueue that the cluster is in."""
    suspended: bool = False
    generation: int = 1
    placements: Mapping[str, Json] = field(default_factory=dict)
    """The nodeSelector and tolerations with which Kueue admitted each placeholder group, by the group's name.

    A placeholder group has no pods. It reserves quota for the driver or the sandboxes, which the operator creates.
    """

    @classmethod
    def of(cls, cluster: Json, gone: bool = False) -> Self:
        """Summarizes a RayCluster object. `gone` says that the watch reported its deletion."""
        metadata = cluster["metadata"]
        failures = (
            condition.get("message")
            for condition in cluster.get("status", {}).get("conditions", [])
            if (condition["type"], condition["status"]) == ("ReplicaFailure", "True")
        )
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            attempt=_attempt_number(metadata),
            owner=_owner_uid(metadata),
            deleted=gone or "deletionTimestamp" in metadata,
            created=datetime.fromisoformat(metadata["creationTimestamp"]),
            failure=next(failures, None),
            queue=metadata["labels"].get(QUEUE_LABEL),
            suspended=cluster["spec"].get("suspend", False),
            generation=metadata["generation"],
            placements={
                group["groupName"]: {
                    name: value
                    for name, value in group["template"]["spec"].items()
                    if name in ("nodeSelector", "tolerations")
                }
                for group in cluster["spec"].get("workerGroupSpecs", [])
                if group.get("maxReplicas") == 0
            },
        )


@dataclass(frozen=True)
class DriverContact:
    """The state of the sync with one driver pod: its latest report, and how long it has not answered."""

    pod_uid: str
    report: DriverReport | None = None
    silent_seconds: float = 0
    """Only time spent polling counts, so the operator's own downtime is not blamed on the driver."""


@dataclass(frozen=True)
class ObservedState:
    """Everything that `decide` knows about a job, besides its spec and status."""

    pods: tuple[ObservedPod, ...] = ()
    """The job's pods. Deleted pods are included in their last state, because KubeRay deletes a failed pod at once."""
    clusters: tuple[ObservedCluster, ...] = ()
    contact: DriverContact | None = None
    obstacle: Cause | None = None
    """Why the job's next object could not be created. The job waits for this to clear."""
    rejection: Cause | None = None
    """Why the job can never start."""
    claim: str | None = None
    """The name of the PersistentVolumeClaim that holds the run."""
    owns_claim: bool = False
    """Whether the operator creates that claim, as opposed to the user."""
    retains_claim: bool = True
    """Whether a claim that the operator created outlives the job."""
    resize_error: str | None = None
    """Why the job's own claim could not be expanded."""
    earlier_run_notice: str | None = None
    """A message about the run that an earlier job of the same name left behind."""
    bucket: str | None = None
    """The run folder's URI, if it is in object storage."""
    generation: int = 1
    """The job's metadata.generation."""
    accepted: "RLJobSpec | None" = None
    """The last spec that passed a preflight, if the job's current spec is an edit of it."""
    edit_rejection: Cause | None = None
    """Why the edited spec can never run."""
    edit_obstacle: Cause | None = None
    """Why the edited spec cannot be checked yet."""
    uncounted: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """The roles that Kueue does not count against quota, by the RayCluster's UID."""
    edited: bool = False
    """Whether the spec has changed since the status was written."""
    queue: str | None = None
    """The Kueue LocalQueue that the job's label names."""
    forget_nodes: str | None = None
    """The value of the job's annotation that asks to clear status.badNodes."""
    hints: Mapping[str, str] = field(default_factory=dict)
    """Why a pod or RayCluster waits, by its UID, in cases where only its Events or Kueue's Workload say so."""


def _attempt_number(metadata: Json) -> int:
    label = metadata["labels"].get(ATTEMPT_LABEL, "")
    return int(label) if label.isdigit() else 0


def _owner_uid(metadata: Json) -> str | None:
    """Returns the UID of the owning RLJob, or else of the object's controller.

    The RLJob comes first because, in a queued job, the driver's controller is its RayCluster.
    """
    owners = metadata.get("ownerReferences", [])
    candidates = [owner for owner in owners if owner.get("kind") == KIND]
    if not candidates:
        candidates = [owner for owner in owners if owner.get("controller")]
    return candidates[0]["uid"] if candidates else None


def _ports(pod: Json) -> Ports:
    variables = (variable for container in pod["spec"]["containers"] for variable in container.get("env", []))
    return Ports.from_env({variable["name"]: variable.get("value", "") for variable in variables})


def _gpu_count(pod: Json) -> int:
    limits = (container.get("resources", {}).get("limits", {}) for container in pod["spec"]["containers"])
    return sum(int(parse_quantity(limit.get(GPU, 0))) for limit in limits)


def _parse_time(timestamp: str | None) -> datetime | None:
    return datetime.fromisoformat(timestamp) if timestamp else None


def _true_since(condition: Json) -> datetime | None:
    """Returns when a pod condition became true, or None if it is not true."""
    return _parse_time(condition.get("lastTransitionTime")) if condition.get("status") == "True" else None


def _all_container_statuses(status: Json) -> list[Json]:
    return [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]


def _has_pulled_an_image(status: Json) -> bool:
    return any(container.get("imageID") for container in _all_container_statuses(status))


def _start_problem(role: str, pod: Json, conditions: dict[str, Json]) -> Cause | None:
    """Returns why the pod cannot be scheduled or started, if its own spec or status shows a cause."""
    if gates := ", ".join(gate["name"] for gate in pod["spec"].get("schedulingGates", [])):
        return Cause(Reason.GATED, f"The {role} pod waits to be admitted, by {gates}.")
    scheduled = conditions.get("PodScheduled", {})
    if scheduled.get("status") == "False":
        # The rest of the scheduler's message is about preemption, and only repeats the count of nodes.
        explanation = scheduled.get("message", "").partition(" preemption:")[0].partition(" no new claims")[0]
        if "unbound immediate PersistentVolumeClaims" in explanation:
            return Cause(
                Reason.WAITING_FOR_VOLUME, f"A claim of the {role} pod has no volume yet. See: kubectl describe pvc"
            )
        return Cause(Reason.UNSCHEDULABLE, f"No node can take the {role} pod: {explanation}")
    containers = pod["spec"].get("initContainers", []) + pod["spec"]["containers"]
    images = {container["name"]: container.get("image") for container in containers}
    for container in _all_container_statuses(pod.get("status", {})):
        waiting = container.get("state", {}).get("waiting", {})
        if waiting.get("reason") in IMAGE_PULL_ERRORS:
            image = images.get(container["name"])
            fix = "check its name, and spec.pod.imagePullSecrets"
            return Cause(
                Reason.IMAGE_PULL_FAILED,
                f"The image {image} cannot be pulled: {fix}.\n{waiting.get('message', '')}".strip(),
            )
        if waiting.get("reason") in CONTAINER_START_ERRORS:
            return Cause(Reason.POD_CANNOT_START, f"The {role} pod cannot start: {waiting.get('message', '')}")
    return None


def _container_exit(status: Json, main: Json) -> ContainerExit | None:
    """Returns the exit of the main container, else of a failed init container, else of the pod as a whole."""
    terminated = main.get("state", {}).get("terminated")
    if not terminated and status.get("phase") == "Failed":
        states = (container.get("state", {}).get("terminated") for container in status.get("initContainerStatuses", []))
        terminated = next((state for state in states if state and state["exitCode"]), None)
    if terminated:
        eviction_message = status.get("message") if status.get("reason") == "Evicted" else None
        message = eviction_message or terminated.get("message", "")
        return ContainerExit(terminated["exitCode"], terminated.get("reason", ""), message)
    if status.get("phase") in ("Failed", "Succeeded"):
        return ContainerExit(None, status.get("reason", ""), status.get("message", ""))
    return None


def _ended_at(disruption: Json, main: Json) -> datetime | None:
    return _parse_time(main.get("state", {}).get("terminated", {}).get("finishedAt")) or _true_since(disruption)


def _grace_period_end(pod: Json, disruption: Json) -> datetime | None:
    """Returns when a terminating pod will be killed. A pod that the kubelet evicts has no deletionTimestamp."""
    if deadline := _parse_time(pod["metadata"].get("deletionTimestamp")):
        return deadline
    if (disrupted_at := _true_since(disruption)) is None:
        return None
    return disrupted_at + timedelta(seconds=pod["spec"].get("terminationGracePeriodSeconds", 30))


def _only_sidecars_run(status: Json, main: Json) -> bool:
    if "terminated" not in main.get("state", {}) or status.get("phase") in ("Failed", "Succeeded"):
        return False
    return any("terminated" not in container.get("state", {}) for container in status.get("containerStatuses", []))


def _image_digest(container: Json) -> str | None:
    """Returns the container's image by digest, if the digest is in the image's own repository.

    An image that was loaded onto the node by hand reports another repository, and cannot be pulled by digest.
    """
    digest = container.get("imageID", "").removeprefix("docker-pullable://")
    repository, separator, _ = digest.partition("@sha256:")
    is_pullable = separator and container.get("image", "").startswith((f"{repository}:", f"{repository}@"))
    return digest if is_pullable else None
