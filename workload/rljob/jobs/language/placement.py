"""Puts each actor on its pod and its GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from rljob.actors.base import A, Future, Handle, Location, Placement
from rljob.actors.supervisor import ActorSupervisor
from rljob.jobs.language.actors import EngineActor, RolloutActor, TrainerActor
from rljob_api.spec import LanguageSpec


@dataclass(frozen=True)
class Placed(Generic[A]):
    actor: Handle[A]
    location: Location


@dataclass(frozen=True)
class Actors:
    ranks: list[Placed[TrainerActor]]
    """Those of one pod are neighbours, so that a ring crosses the network as seldom as it can."""
    engines: list[Placed[EngineActor]]
    workers: list[Handle[RolloutActor]]


def place(spec: LanguageSpec, supervisor: ActorSupervisor) -> Actors:
    def located(actors: Sequence[Handle[A]], calls: Sequence[Future[Location]]) -> list[Placed[A]]:
        placed = [Placed(*pair) for pair in zip(actors, supervisor.wait(calls), strict=True)]
        for member in placed:
            supervisor.set_location(member.actor, member.location)
        return placed

    of_rank = Placement(TrainerActor.role, min(spec.trainer.gpus, 1))
    ranks = [supervisor.spawn(TrainerActor, number, of_rank) for number in range(spec.ranks)]
    workers = [spawn_worker(supervisor, number) for number in range(spec.rollout.replicas)]
    engines = [] if spec.colocated else [spawn_engine(spec, supervisor, number) for number in range(spec.engines)]
    placed_ranks = located(ranks, [rank.call(TrainerActor.claim_devices) for rank in ranks])
    placed_ranks.sort(key=lambda rank: (rank.location.node, rank.location.devices))
    located(workers, [worker.call(RolloutActor.locate) for worker in workers])
    claims = [engine.call(EngineActor.claim_devices) for engine in engines]

    if spec.colocated:
        # Ray cannot give one actor a share of several GPUs. So the ranks hold them, and each engine is told its own.
        width = spec.inference.tensor_parallel
        for number, start in enumerate(range(0, len(placed_ranks), width)):
            beside = [rank.location for rank in placed_ranks[start : start + width]]
            engine = supervisor.spawn(EngineActor, number, Placement(EngineActor.role, node=beside[0].node))
            devices = [device for location in beside for device in location.devices]
            engines.append(engine)
            claims.append(engine.call(EngineActor.claim_devices, devices))
    return Actors(placed_ranks, located(engines, claims), workers)


def spawn_worker(supervisor: ActorSupervisor, number: int) -> Handle[RolloutActor]:
    return supervisor.spawn(RolloutActor, number, Placement(RolloutActor.role))


def spawn_engine(spec: LanguageSpec, supervisor: ActorSupervisor, number: int) -> Handle[EngineActor]:
    gpus = min(spec.inference.gpus, spec.inference.tensor_parallel)
    return supervisor.spawn(EngineActor, number, Placement(EngineActor.role, gpus))
