"""Spawns each actor of a language-model job on its pod, and assigns it its GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from rljob.actors.base import A, Future, Handle, Location, Placement
from rljob.actors.supervisor import ActorSupervisor
from rljob.jobs.language.engine_actor import EngineActor
from rljob.jobs.language.rollout_actor import RolloutActor
from rljob.jobs.language.trainer_actor import TrainerActor
from rljob_api.spec import LanguageSpec


@dataclass(frozen=True)
class PlacedActor(Generic[A]):
    """An actor, and where it runs."""

    actor: Handle[A]
    location: Location


@dataclass(frozen=True)
class JobPlacement:
    """A job's actors after they have claimed their GPUs, and before they have loaded anything."""

    ranks: list[PlacedActor[TrainerActor]]
    """The ranks in order. Those of one pod are adjacent, so that a ring all-reduce crosses the network the least."""
    engines: list[PlacedActor[EngineActor]]
    workers: list[Handle[RolloutActor]]


def spawn_all(spec: LanguageSpec, supervisor: ActorSupervisor) -> JobPlacement:
    """Spawns the trainer ranks, rollout workers and engines, and waits until each has been scheduled."""
    rank_placement = Placement(TrainerActor.role, gpus=min(spec.trainer.gpus, 1))
    ranks = [supervisor.spawn(TrainerActor, number, rank_placement) for number in range(spec.ranks)]
    workers = [spawn_worker(supervisor, number) for number in range(spec.rollout.replicas)]
    engines = [] if spec.colocated else [spawn_engine(spec, supervisor, number) for number in range(spec.engines)]

    placed_ranks = _record_locations(supervisor, ranks, [rank.call(TrainerActor.claim_devices) for rank in ranks])
    placed_ranks.sort(key=lambda rank: (rank.location.node, rank.location.devices))
    _record_locations(supervisor, workers, [worker.call(RolloutActor.locate) for worker in workers])
    if spec.colocated:
        placed_engines = _spawn_colocated_engines(spec, supervisor, placed_ranks)
    else:
        claim_calls = [engine.call(EngineActor.claim_devices) for engine in engines]
        placed_engines = _record_locations(supervisor, engines, claim_calls)
    return JobPlacement(placed_ranks, placed_engines, workers)


def spawn_worker(supervisor: ActorSupervisor, number: int) -> Handle[RolloutActor]:
    return supervisor.spawn(RolloutActor, number, Placement(RolloutActor.role))


def spawn_engine(spec: LanguageSpec, supervisor: ActorSupervisor, number: int) -> Handle[EngineActor]:
    """Spawns an engine that is not colocated with the trainer."""
    gpus = min(spec.inference.gpus, spec.inference.tensor_parallel)
    return supervisor.spawn(EngineActor, number, Placement(EngineActor.role, gpus))


def _spawn_colocated_engines(
    spec: LanguageSpec, supervisor: ActorSupervisor, ranks: list[PlacedActor[TrainerActor]]
) -> list[PlacedActor[EngineActor]]:
    """Spawns one engine for every spec.inference.tensorParallel adjacent ranks, on their node and their GPUs.

    Ray cannot give one actor a fraction of several GPUs. So only the ranks reserve GPUs in Ray, and each engine is
    told which ones to use.
    """
    ranks_per_engine = spec.inference.tensor_parallel
    engines = []
    claim_calls = []
    for number, first_rank in enumerate(range(0, len(ranks), ranks_per_engine)):
        locations = [rank.location for rank in ranks[first_rank : first_rank + ranks_per_engine]]
        engine = supervisor.spawn(EngineActor, number, Placement(EngineActor.role, node=locations[0].node))
        devices = [device for location in locations for device in location.devices]
        engines.append(engine)
        claim_calls.append(engine.call(EngineActor.claim_devices, devices))
    return _record_locations(supervisor, engines, claim_calls)


def _record_locations(
    supervisor: ActorSupervisor, actors: Sequence[Handle[A]], calls: Sequence[Future[Location]]
) -> list[PlacedActor[A]]:
    """Waits for the call that returns each actor's location, and registers the locations with the supervisor."""
    placed = []
    for actor, location in zip(actors, supervisor.wait(calls), strict=True):
        supervisor.set_location(actor, location)
        placed.append(PlacedActor(actor, location))
    return placed
