"""Which Ray resources each actor asks for."""

from dataclasses import dataclass

from rljob_api.base import Json
from rljob_api.groups import role_resource
from rljob_api.spec import RLJobSpec

# On a shared GPU. A rank takes over half, so two never share one; ranks are placed first, so engines cannot either.
RANK_SHARE, ENGINE_SHARE = 0.6, 0.4


@dataclass(frozen=True)
class Placement:
    count: int
    options: Json


def trainer(spec: RLJobSpec) -> Placement:
    gpus = RANK_SHARE if spec.shares_gpus else min(spec.trainer.gpus, 1)
    return Placement(spec.trainer.ranks, _options("trainer", gpus))


def engines(spec: RLJobSpec) -> Placement:
    if spec.shares_gpus:
        return Placement(spec.engines, _options("inference", ENGINE_SHARE))
    return Placement(spec.engines, _options("inference", min(spec.inference.gpus, spec.inference.tensor_parallel)))


def rollout(spec: RLJobSpec) -> Placement:
    return Placement(spec.rollout.replicas, _options("rollout", 0))


def _options(role: str, gpus: float) -> Json:
    return {"num_cpus": 0, "num_gpus": gpus, "resources": {role_resource(role): 1}}
