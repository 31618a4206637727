"""A job's Ray worker groups. The operator makes pods of them, and a local run puts them all on one node."""

from dataclasses import dataclass

from rljob_api.spec import RLJobSpec, Workers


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
