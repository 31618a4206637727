"""A job's Ray worker groups. The operator makes pods of them, and a local run puts them all on one node."""

from dataclasses import dataclass

from rljob_api.base import Json
from rljob_api.spec import Resources, RLJobSpec, Workers
from rljob_api.spec.pods import GPU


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


def worker_groups(spec: RLJobSpec) -> list[WorkerGroup]:
    trainer, inference = spec.trainer, spec.inference
    ranks = {role_resource("trainer"): trainer.ranks // trainer.replicas}
    rollout = WorkerGroup("rollout", spec.rollout, 0, {role_resource("rollout"): 1})
    if spec.shares_gpus:
        return [
            WorkerGroup("trainer", trainer, trainer.gpus, ranks | {role_resource("inference"): trainer.gpus}),
            rollout,
        ]
    engines = {role_resource("inference"): spec.engines // inference.replicas}
    return [
        WorkerGroup("trainer", trainer, trainer.gpus, ranks),
        WorkerGroup("inference", inference, inference.gpus, engines),
        rollout,
    ]


@dataclass(frozen=True)
class Size:
    """What a pod asks for, where the user does not say."""

    cpu: str
    memory_mib: int
    gpus: int = 0

    def resources(self, given: Resources) -> Json:
        gpus = {GPU: self.gpus} if self.gpus else {}
        usual = {"cpu": self.cpu, "memory": f"{self.memory_mib}Mi"}
        # With a limit and no request, Kubernetes requests the limit.
        requests = {name: value for name, value in usual.items() if name not in given.limits}
        return {"requests": requests | given.requests | gpus, "limits": given.limits | gpus}


DRIVER_SIZE = Size("100m", 1024)


def size_of(group: WorkerGroup, spec: RLJobSpec, parameters: int) -> Size:
    millions = parameters // 2**20
    if group.gpus:
        # Each process reads the bf16 weights through the host's memory.
        return Size(str(group.gpus), group.gpus * (4096 + 2 * millions), group.gpus)
    # In fp32: weights and gradients, and a share of the master weights and Adam's moments.
    per_parameter = {"trainer": 8 + 12 // spec.trainer.ranks, "inference": 4, "rollout": 0}[group.role]
    return Size("250m", (3072 if group.role == "inference" else 1024) + per_parameter * millions)
