"""A job's Ray worker groups. The operator makes pods of them, and a local run puts them all on one node."""

import math
from dataclasses import dataclass, replace

from rljob_api.base import Json
from rljob_api.quantities import GPU, amount
from rljob_api.spec import Driver, Resources, RLJobSpec, Workers
from rljob_api.status import Resolved

# The driver replaces these in place. Losing any other pod ends the attempt.
REPLACEABLE = ("inference", "rollout")
ROLES = ("trainer", *REPLACEABLE)
STORE_MIB = 256
# An entrypoint's pods request this unless told otherwise, and Ray's object store has its usual share.
PROGRAM_MIB, STORE_SHARE = 4096, 0.3


def memory_advice(role: str) -> str:
    """Only what can be edited in a job that exists."""
    other = {
        "trainer": ", or for a language model lower spec.trainer.microBatchTokens",
        "inference": ", or lower vLLM's max_num_seqs in spec.inference.engineArgs",
        "rollout": ", or lower each worker's share by raising spec.rollout.replicas",
    }
    return f"Raise spec.{role if role in other else 'driver'}.resources{other.get(role, '')}."


def role_resource(role: str) -> str:
    """A Ray resource of which each actor of that role takes one. It pins them to their pods, and spreads them."""
    return f"rljob_{role}"


@dataclass(frozen=True)
class WorkerGroup:
    role: str
    settings: Workers
    gpus: int
    resources: dict[str, int]
    """The Ray resources of each pod."""
    cpus: int = 0
    """As Ray counts them. Our own actors ask for none."""
    store_mib: int = STORE_MIB


def worker_groups(spec: RLJobSpec, resolved: Resolved | None = None) -> list[WorkerGroup]:
    """Of a job that inherits its environments, only the preflight knows the kind."""
    if spec.entrypoint:
        named = [role for role in ROLES if role in spec.model_fields_set]
        return [_for_program(role, getattr(spec, role)) for role in named or ["trainer"]]
    spec = spec.acting
    trainer, inference = spec.trainer, spec.inference
    ranks = {role_resource("trainer"): trainer.ranks // trainer.replicas}
    rollout = WorkerGroup("rollout", spec.rollout, 0, {role_resource("rollout"): 1})
    if spec.is_control or (resolved and not resolved.engine):
        runners = replace(rollout, resources=rollout.resources | {role_resource("evaluation"): 1})
        return [WorkerGroup("trainer", trainer, trainer.gpus, ranks), runners]
    if spec.colocated:
        beside = {role_resource("inference"): spec.engines // trainer.replicas}
        return [WorkerGroup("trainer", trainer, trainer.gpus, ranks | beside), rollout]
    engines = {role_resource("inference"): spec.engines // inference.replicas}
    trainers = [WorkerGroup("trainer", trainer, trainer.gpus, ranks)] if spec.ranks else []
    return [*trainers, WorkerGroup("inference", inference, inference.gpus, engines), rollout]


def _for_program(role: str, settings: Workers) -> WorkerGroup:
    gpus, given = getattr(settings, "gpus", 0), settings.resources.requests | settings.resources.limits
    cpus = math.ceil(amount(given.get("cpu", gpus or 1)))
    return WorkerGroup(role, settings, gpus, {role_resource(role): 1}, cpus, _store_mib(settings))


def _store_mib(settings: Driver) -> int:
    memory = (settings.resources.requests | settings.resources.limits).get("memory", f"{PROGRAM_MIB}Mi")
    return max(int(STORE_SHARE * amount(memory) / 2**20), STORE_MIB)


@dataclass(frozen=True)
class Size:
    """What a pod asks for, where the user does not say."""

    cpu: str
    memory_mib: int
    gpus: int = 0
    disk_mib: int = 0
    store_mib: int = STORE_MIB

    def resources(self, given: Resources) -> Json:
        gpus = {GPU: self.gpus} if self.gpus else {}
        usual = {"cpu": self.cpu, "memory": f"{self.memory_mib}Mi"}
        usual |= {"ephemeral-storage": f"{self.disk_mib}Mi"} if self.disk_mib else {}
        # With a limit and no request, Kubernetes requests the limit.
        requests = {name: value for name, value in usual.items() if name not in given.limits}
        return {"requests": requests | given.requests | gpus, "limits": given.limits | gpus}


DRIVER_SIZE = Size("100m", 1024)


def driver_size(spec: RLJobSpec) -> Size:
    """Of the head too. An entrypoint runs in the driver's pod, and its head has Ray's dashboard."""
    return Size("100m", PROGRAM_MIB, store_mib=_store_mib(spec.driver)) if spec.entrypoint else DRIVER_SIZE


def size_of(group: WorkerGroup, resolved: Resolved) -> Size:
    need, cpu = resolved.needs[group.role], group.cpus or group.gpus or "250m"
    return Size(str(cpu), need.memory_mib, group.gpus, need.disk_mib, group.store_mib)
