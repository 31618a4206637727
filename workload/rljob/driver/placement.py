"""Puts each actor on its pod and its GPUs."""

import itertools
from dataclasses import dataclass
from typing import Any

from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rljob.driver.actors import EngineActor, RolloutActor, Spot, TrainerActor
from rljob.driver.calls import Calls
from rljob_api.base import Json
from rljob_api.groups import role_resource
from rljob_api.spec import RLJobSpec

CONCURRENT = {"max_concurrency": 2**16}


@dataclass(frozen=True)
class Placed:
    actor: Any
    spot: Spot


@dataclass(frozen=True)
class Actors:
    ranks: list[Placed]
    """Those of one pod are neighbours, so that a ring crosses the network as seldom as it can."""
    engines: list[Placed]
    workers: list[Any]


def place(spec: RLJobSpec, calls: Calls) -> Actors:
    def settled(actors: list[Any], *arguments: list[Any]) -> list[Placed]:
        spots = calls.wait([actor.settle.remote(*own) for actor, *own in zip(actors, *arguments, strict=True)])
        calls.note_spots(actors, spots)
        return list(map(Placed, actors, spots))

    width = spec.inference.tensor_parallel
    ranks = calls.spawn(TrainerActor, [_options("trainer", min(spec.trainer.gpus, 1))] * spec.trainer.ranks)
    workers = calls.spawn(RolloutActor, [_options("rollout", 0) | CONCURRENT] * spec.rollout.replicas)
    apart = [_options("inference", min(spec.inference.gpus, width)) | CONCURRENT] * spec.engines
    engines = [] if spec.colocated else calls.spawn(EngineActor, apart)
    placed = sorted(settled(ranks), key=lambda each: (each.spot.node, each.spot.devices))
    settled(workers)
    if not spec.colocated:
        return Actors(placed, settled(engines), workers)

    # Ray cannot give one actor a share of several GPUs. So the ranks hold them, and each engine is told which to use.
    spots = [[each.spot for each in placed[start : start + width]] for start in range(0, len(placed), width)]
    beside = [
        _options("inference", 0)
        | CONCURRENT
        | {"scheduling_strategy": NodeAffinitySchedulingStrategy(own[0].node, False)}
        for own in spots
    ]
    devices = [tuple(itertools.chain.from_iterable(spot.devices for spot in own)) for own in spots]
    return Actors(placed, settled(calls.spawn(EngineActor, beside), devices), workers)


def _options(role: str, gpus: int) -> Json:
    return {"num_cpus": 0, "num_gpus": gpus, "resources": {role_resource(role): 1}}
