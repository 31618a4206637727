"""Derives a job's Ray worker groups and pod sizes from its spec.

The operator creates pods for the groups, and a local run puts them all on one node.
"""

import math
from dataclasses import dataclass, replace

from rljob_api.base import Json
from rljob_api.quantities import GPU, parse_quantity
from rljob_api.spec import ResourcesSpec, RLJobSpec, RoleSpec, WorkersSpec
from rljob_api.status import Resolved

# The roles that any kind of job may have, each with a field of that name in the spec.
COMMON_ROLES = ("trainer", "inference", "rollout")
# The roles of the pods that host frozen models.
HOSTING_ROLES = ("reward", "teacher")
WORKER_ROLES = (*COMMON_ROLES, *HOSTING_ROLES)
# The driver replaces lost actors of these roles within the attempt. Losing any other pod ends the attempt.
REPLACEABLE_ROLES = ("inference", "rollout", *HOSTING_ROLES)
# The size of Ray's object store in each pod of a job without an entrypoint.
OBJECT_STORE_MIB = 256
# The default memory request of the pods of a job with an entrypoint.
ENTRYPOINT_MEMORY_MIB = 4096
# The fraction of such a pod's memory that the object store gets, which is Ray's own default.
OBJECT_STORE_FRACTION = 0.3


def memory_advice(role: str) -> str:
    """Returns advice for a role that ran out of memory. It names only fields that can be edited in an existing job."""
    if role in HOSTING_ROLES:
        return f"Raise the resources in {'spec.teacher' if role == 'teacher' else 'its entry of spec.rewardModels'}."
    alternatives = {
        "trainer": ", or for a language model lower spec.trainer.microBatchTokens",
        "inference": ", or lower vLLM's max_num_seqs in spec.inference.engineArgs",
        "rollout": ", or lower each worker's share by raising spec.rollout.replicas",
    }
    field = role if role in alternatives else "driver"
    return f"Raise spec.{field}.resources{alternatives.get(role, '')}."


def role_resource(role: str) -> str:
    """Returns the name of a role's custom Ray resource.

    Each actor of the role takes one unit, which pins the actors to the role's pods and spreads them across those pods.
    """
    return f"rljob_{role}"


@dataclass(frozen=True)
class WorkerGroup:
    """The identical Ray worker pods of one role, or of one hosted model."""

    role: str
    settings: WorkersSpec
    gpus: int
    """The number of GPUs in each pod."""
    resources: dict[str, int]
    """The custom Ray resources of each pod."""
    cpus: int = 0
    """The number of logical CPUs that each pod advertises to Ray. The built-in actors request none."""
    store_mib: int = OBJECT_STORE_MIB
    """The size of each pod's Ray object store, in MiB."""
    model: str | None = None
    """The key of the frozen model that the pods host."""

    @property
    def name(self) -> str:
        """The group's name in the RayCluster, and its key in `Resolved.needs`."""
        return self.model or self.role


def worker_groups(spec: RLJobSpec, resolved: Resolved | None = None) -> list[WorkerGroup]:
    """Returns a job's worker groups: its `common_groups`, and one for each model that it hosts."""
    groups = common_groups(spec, resolved)
    for model in spec.frozen_models:
        if hosting := model.hosting:
            copies = {role_resource(model.key): hosting.copies_per_pod}
            groups.append(WorkerGroup(model.role, hosting, hosting.gpus, copies, model=model.key))
    return groups


def common_groups(spec: RLJobSpec, resolved: Resolved | None = None) -> list[WorkerGroup]:
    """Returns the worker groups of a job's trainer, engines and rollout workers.

    If the job inherits its environments, only the preflight's `resolved` tells whether it is a Gymnasium job, or a
    supervised job without engines.
    """
    if spec.entrypoint:
        configured = [role for role in COMMON_ROLES if role in spec.model_fields_set]
        return [_entrypoint_group(role, getattr(spec, role)) for role in configured or ["trainer"]]
    spec = spec.without_unused_parts
    trainer = spec.trainer
    inference = spec.inference
    ranks = {role_resource("trainer"): trainer.ranks // trainer.replicas}
    rollout = WorkerGroup("rollout", spec.rollout, 0, {role_resource("rollout"): 1})
    if not spec.has_engines or (resolved and resolved.zero and not resolved.engine):
        return [WorkerGroup("trainer", trainer, trainer.gpus, ranks), rollout]
    if spec.is_gym or (resolved and not resolved.engine):
        runners = replace(rollout, resources=rollout.resources | {role_resource("evaluation"): 1})
        return [WorkerGroup("trainer", trainer, trainer.gpus, ranks), runners]
    if spec.colocated:
        colocated_engines = {role_resource("inference"): spec.engines // trainer.replicas}
        return [WorkerGroup("trainer", trainer, trainer.gpus, ranks | colocated_engines), rollout]
    engines = {role_resource("inference"): spec.engines // inference.replicas}
    trainers = [WorkerGroup("trainer", trainer, trainer.gpus, ranks)] if spec.ranks else []
    return [*trainers, WorkerGroup("inference", inference, inference.gpus, engines), rollout]


def _entrypoint_group(role: str, settings: WorkersSpec) -> WorkerGroup:
    """Returns a worker group of a job with an entrypoint."""
    gpus = getattr(settings, "gpus", 0)
    quantities = settings.resources.requests | settings.resources.limits
    cpus = math.ceil(parse_quantity(quantities.get("cpu", gpus or 1)))
    return WorkerGroup(role, settings, gpus, {role_resource(role): 1}, cpus, _object_store_mib(settings))


def _object_store_mib(settings: RoleSpec) -> int:
    """Returns the size of Ray's object store in a pod of an entrypoint job, in MiB."""
    memory = (settings.resources.requests | settings.resources.limits).get("memory", f"{ENTRYPOINT_MEMORY_MIB}Mi")
    return max(int(OBJECT_STORE_FRACTION * parse_quantity(memory) / 2**20), OBJECT_STORE_MIB)


@dataclass(frozen=True)
class PodSize:
    """The resources that a pod requests unless the user specifies them."""

    cpu: str
    memory_mib: int
    gpus: int = 0
    disk_mib: int = 0
    store_mib: int = OBJECT_STORE_MIB

    def resources(self, overrides: ResourcesSpec) -> Json:
        """Returns a container's `resources`: the user's requests and limits, merged over these defaults."""
        gpus = {GPU: self.gpus} if self.gpus else {}
        defaults = {"cpu": self.cpu, "memory": f"{self.memory_mib}Mi"}
        if self.disk_mib:
            defaults["ephemeral-storage"] = f"{self.disk_mib}Mi"
        # With a limit and no request, Kubernetes requests the limit.
        requests = {name: value for name, value in defaults.items() if name not in overrides.limits}
        return {"requests": requests | overrides.requests | gpus, "limits": overrides.limits | gpus}


DRIVER_SIZE = PodSize("100m", 1024)


def driver_size(spec: RLJobSpec) -> PodSize:
    """Returns the default size of the driver pod and of the Ray head pod.

    Both are larger with an entrypoint, which runs in the driver pod and whose head also runs Ray's dashboard.
    """
    return (
        PodSize("100m", ENTRYPOINT_MEMORY_MIB, store_mib=_object_store_mib(spec.driver))
        if spec.entrypoint
        else DRIVER_SIZE
    )


def worker_size(group: WorkerGroup, resolved: Resolved) -> PodSize:
    """Returns the default size of a worker group's pods, from the preflight's estimate."""
    estimate = resolved.needs[group.name]
    cpu = group.cpus or group.gpus or "250m"
    return PodSize(str(cpu), estimate.memory_mib, group.gpus, estimate.disk_mib, group.store_mib)
