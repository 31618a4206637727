"""What a decision may know, boiled down from Kubernetes' objects."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Self

from rljob_api import KIND, sync
from rljob_api.base import Json
from rljob_api.launch import CONTAINER, EDIT_LABEL, OUTCOME_START, ROLE_LABEL, Outcome
from rljob_api.ports import Ports
from rljob_api.quantities import GPU, amount
from rljob_api.reasons import Reason
from rljob_api.sync import DriverReport
from rljob_operator.resources.names import ATTEMPT_LABEL, QUEUE_LABEL

if TYPE_CHECKING:  # rljob status starts sooner without it.
    from rljob_api.spec import RLJobSpec

IMAGE_TROUBLE = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
START_TROUBLE = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
OWN_ROLES = ("preflight", "driver")
# A preflight that tries an edit. Its attempt is the job's generation.
TRIAL_ROLE = "edit"


@dataclass(frozen=True)
class Cause:
    reason: str
    message: str


@dataclass(frozen=True)
class Exit:
    code: int | None
    reason: str
    message: str = ""


@dataclass(frozen=True)
class ObservedPod:
    name: str
    uid: str
    role: str
    attempt: int
    owner: str | None = None
    deleted: bool = False
    scheduled: bool = True
    creating_since: datetime | None = None
    """When it got a node, if none of its containers has started there yet."""
    address: str | None = None
    running_since: datetime | None = None
    trouble: Cause | None = None
    """Why it cannot start."""
    exit: Exit | None = None
    disruption: str | None = None
    """How the cluster took it away."""
    ended_at: datetime | None = None
    """When it was taken away, or its container ended."""
    ends_by: datetime | None = None
    """The end of its grace period, while it has been told to end and still runs."""
    lingers: bool = False
    """Whether its main container has ended, and others keep it running."""
    stopping: bool = False
    image_digest: str | None = None
    gpus: int = 0
    created: datetime | None = None
    scheduled_since: datetime | None = None
    sync_port: int = sync.PORT

    @property
    def outcome(self) -> Outcome | None:
        """Its last word, if it left one."""
        try:
            return Outcome.model_validate_json(self.exit.message) if self.exit else None
        except ValueError:
            return None

    @property
    def outcome_is_cut(self) -> bool:
        """The kubelet divides 12 KiB of termination message among a pod's containers."""
        return bool(self.exit and self.exit.message.startswith(OUTCOME_START) and self.outcome is None)

    @classmethod
    def of(cls, pod: Json, gone: bool = False) -> Self:
        metadata, status = pod["metadata"], pod.get("status", {})
        role = TRIAL_ROLE if EDIT_LABEL in metadata["labels"] else metadata["labels"].get(ROLE_LABEL, "")
        conditions = {condition["type"]: condition for condition in status.get("conditions", [])}
        main: Json = next((each for each in status.get("containerStatuses", []) if each["name"] == CONTAINER), {})
        started = main.get("state", {}).get("running", {}).get("startedAt")
        disruption = conditions.get("DisruptionTarget", {})
        scheduled = conditions.get("PodScheduled", {})
        scheduled_since = _time(scheduled.get("lastTransitionTime")) if scheduled.get("status") == "True" else None
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            role=role,
            attempt=_attempt(metadata),
            owner=_owner(metadata),
            deleted=gone or "deletionTimestamp" in metadata,
            scheduled=bool(pod["spec"].get("nodeName")),
            creating_since=None if _has_an_image(status) else scheduled_since,
            address=status.get("podIP"),
            running_since=_time(started),
            trouble=_trouble(role, pod, conditions),
            exit=_exit(status, main),
            disruption=disruption.get("message", "") if disruption.get("status") == "True" else None,
            ended_at=_ended_at(disruption, main),
            ends_by=_ends_by(pod, disruption) if started and not gone else None,
            lingers="terminated" in main.get("state", {})
            and status.get("phase") not in ("Failed", "Succeeded")
            and _has_sidecar(status),
            stopping=pod["spec"].get("activeDeadlineSeconds") == 1,
            image_digest=_image_digest(main),
            gpus=sum(
                int(amount(each.get("resources", {}).get("limits", {}).get(GPU, 0)))
                for each in pod["spec"]["containers"]
            ),
            created=_time(metadata.get("creationTimestamp")),
            scheduled_since=scheduled_since,
            sync_port=_ports(pod).sync,
        )


@dataclass(frozen=True)
class ObservedCluster:
    name: str
    uid: str
    attempt: int
    owner: str | None = None
    deleted: bool = False
    created: datetime | None = None
    failure: str | None = None
    """Why KubeRay cannot make its pods."""
    queue: str | None = None
    suspended: bool = False
    generation: int = 1
    placements: Mapping[str, Json] = field(default_factory=dict)
    """For each group that only stands for pods of ours, where Kueue has admitted them."""

    @classmethod
    def of(cls, cluster: Json, gone: bool = False) -> Self:
        metadata, conditions = cluster["metadata"], cluster.get("status", {}).get("conditions", [])
        failures = (
            each.get("message") for each in conditions if (each["type"], each["status"]) == ("ReplicaFailure", "True")
        )
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            attempt=_attempt(metadata),
            owner=_owner(metadata),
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
    """How the sync with one driver pod stands."""

    pod_uid: str
    report: DriverReport | None = None
    silent_seconds: float = 0
    """Counts only time spent asking, so an operator that was down blames no driver."""


@dataclass(frozen=True)
class Observed:
    pods: tuple[ObservedPod, ...] = ()
    """Those that are gone too, as they last were: KubeRay deletes a failed pod at once."""
    clusters: tuple[ObservedCluster, ...] = ()
    contact: DriverContact | None = None
    obstacle: Cause | None = None
    """Why the API server would not make the last object that was asked for."""
    rejection: Cause | None = None
    """Why the job can never start."""
    claim: str | None = None
    owns_claim: bool = False
    retains_claim: bool = True
    resize_refusal: str | None = None
    """Why its own claim could not be expanded."""
    namesake: str | None = None
    """What to say of a run that an earlier job of the same name has left."""
    bucket: str | None = None
    """The run's folder, if it is in object storage."""
    generation: int = 1
    accepted: "RLJobSpec | None" = None
    """The spec that has passed a preflight, if the job's own is an edit of that."""
    objection: Cause | None = None
    """Why that edit can never run."""
    edit_obstacle: Cause | None = None
    """Why it cannot be tried yet."""
    uncounted: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """By a cluster's UID, the roles that Kueue leaves out of its quota."""
    edited: bool = False
    """Whether the spec has changed since the status was written."""
    queue: str | None = None
    """The one that the job's label names."""
    hints: Mapping[str, str] = field(default_factory=dict)
    """By a child's UID, why it waits, where only another object says so: its Events, or Kueue's Workload."""


def _attempt(metadata: Json) -> int:
    label = metadata["labels"].get(ATTEMPT_LABEL, "")
    return int(label) if label.isdigit() else 0


def _owner(metadata: Json) -> str | None:
    """In a queue, a driver's controller is its RayCluster, and it still is the job's own."""
    owners = metadata.get("ownerReferences", [])
    found = [each for each in owners if each.get("kind") == KIND] or [each for each in owners if each.get("controller")]
    return found[0]["uid"] if found else None


def _ports(pod: Json) -> Ports:
    variables = (variable for each in pod["spec"]["containers"] for variable in each.get("env", []))
    return Ports.of({each["name"]: each.get("value", "") for each in variables})


def _time(moment: str | None) -> datetime | None:
    return datetime.fromisoformat(moment) if moment else None


def _has_an_image(status: Json) -> bool:
    return any(
        each.get("imageID") for each in status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    )


def _trouble(role: str, pod: Json, conditions: dict[str, Json]) -> Cause | None:
    scheduled, status = conditions.get("PodScheduled", {}), pod.get("status", {})
    if gates := ", ".join(each["name"] for each in pod["spec"].get("schedulingGates", [])):
        return Cause(Reason.GATED, f"The {role} pod waits to be admitted, by {gates}.")
    if scheduled.get("status") == "False":
        # What follows is the scheduler's account of preemption, which repeats the count of nodes.
        why = scheduled.get("message", "").partition(" preemption:")[0].partition(" no new claims")[0]
        if "unbound immediate PersistentVolumeClaims" in why:
            return Cause(
                Reason.WAITING_FOR_VOLUME, f"A claim of the {role} pod has no volume yet. See: kubectl describe pvc"
            )
        return Cause(Reason.UNSCHEDULABLE, f"No node can take the {role} pod: {why}")
    images = {
        each["name"]: each.get("image") for each in pod["spec"].get("initContainers", []) + pod["spec"]["containers"]
    }
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        waiting = container.get("state", {}).get("waiting", {})
        if waiting.get("reason") in IMAGE_TROUBLE:
            image = images.get(container["name"])
            fix = "check its name, and spec.pod.imagePullSecrets"
            return Cause(
                Reason.IMAGE_PULL_FAILED,
                f"The image {image} cannot be pulled: {fix}.\n{waiting.get('message', '')}".strip(),
            )
        if waiting.get("reason") in START_TROUBLE:
            return Cause(Reason.POD_CANNOT_START, f"The {role} pod cannot start: {waiting.get('message', '')}")
    return None


def _exit(status: Json, main: Json) -> Exit | None:
    inits = [each.get("state", {}).get("terminated") for each in status.get("initContainerStatuses", [])]
    failed_init = next((each for each in inits if each and each["exitCode"] and status.get("phase") == "Failed"), None)
    if ended := main.get("state", {}).get("terminated") or failed_init:
        evicted = status.get("message") if status.get("reason") == "Evicted" else None
        return Exit(ended["exitCode"], ended.get("reason", ""), evicted or ended.get("message", ""))
    if status.get("phase") in ("Failed", "Succeeded"):
        return Exit(None, status.get("reason", ""), status.get("message", ""))
    return None


def _ended_at(disruption: Json, main: Json) -> datetime | None:
    taken = disruption.get("lastTransitionTime") if disruption.get("status") == "True" else None
    return _time(main.get("state", {}).get("terminated", {}).get("finishedAt") or taken)


def _ends_by(pod: Json, disruption: Json) -> datetime | None:
    """The kubelet itself evicts a pod without deleting it."""
    if deadline := _time(pod["metadata"].get("deletionTimestamp")):
        return deadline
    since = _time(disruption.get("lastTransitionTime")) if disruption.get("status") == "True" else None
    return since and since + timedelta(seconds=pod["spec"].get("terminationGracePeriodSeconds", 30))


def _has_sidecar(status: Json) -> bool:
    return any("terminated" not in container.get("state", {}) for container in status.get("containerStatuses", []))


def _image_digest(container: Json) -> str | None:
    """Only if it names the image's own repository. One that was loaded by hand cannot be pulled by digest."""
    digest = container.get("imageID", "").removeprefix("docker-pullable://")
    repository, mark, _ = digest.partition("@sha256:")
    return digest if mark and container.get("image", "").startswith((f"{repository}:", f"{repository}@")) else None
