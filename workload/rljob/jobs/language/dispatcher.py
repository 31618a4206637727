"""Groups that are being played. One whose worker is lost is played again, so none is dropped."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rljob.actors.base import Future, Handle
from rljob.actors.supervisor import ActorLost, ActorSupervisor
from rljob.episodes import Episode, Trajectory
from rljob.jobs.language.actor_set import LanguageActors
from rljob.jobs.language.actors import RolloutActor, TrainerActor
from rljob.jobs.language.sandbox_prefetch import SandboxPrefetcher
from rljob.jobs.language.weight_sync import WeightSync
from rljob.rollout.worker import GroupRequest


@dataclass(eq=False)
class InflightGroup:
    group: GroupRequest
    worker: Handle[RolloutActor] | None = None
    call: Future[list[Episode]] | None = None
    data: Future[list[Trajectory]] | None = None
    """What the trainer gets of it. The driver never fetches this."""
    episodes: Sequence[Episode] = ()


class RolloutDispatcher:
    def __init__(
        self, crew: LanguageActors, weight_sync: WeightSync, supervisor: ActorSupervisor, forecast: SandboxPrefetcher
    ) -> None:
        self._crew, self._supervisor, self._forecast = crew, supervisor, forecast
        self._weight_sync = weight_sync
        self._open: dict[InflightGroup, None] = {}
        self._workers, self._turns = crew.workers.members, itertools.count()
        self.replayed = 0
        self.meanwhile: Callable[[], None] = lambda: None
        """Called between the polls of a wait for episodes."""

    def start(self, group: GroupRequest) -> InflightGroup:
        self._open[flight := InflightGroup(group)] = None
        self._forecast.started(group)
        self._launch(flight)
        return flight

    def finished(self, flights: Sequence[InflightGroup], count: int) -> list[InflightGroup]:
        """At least `count` of them. The trainer must be idle, since a new engine gets its weights meanwhile."""
        while True:
            self._tend()
            if len(done := [flight for flight in flights if flight.episodes]) >= count:
                return done
            self.meanwhile()
            playing = {flight.call: flight for flight in flights if flight.call and not flight.episodes}
            if not playing:
                self._crew.workers.poll(timeout=1)
            # Waking for each one would take time by the square of their number.
            ready = self._supervisor.ready(list(playing), wanted=count - len(done))
            if not ready:  # Long episodes may all be under way, with none at its end.
                self._crew.workers.report_progress()
            for call in ready:
                try:
                    playing[call].episodes = self._supervisor.result(call)
                except ActorLost as lost:
                    worker = playing[call].worker
                    assert worker
                    self._crew.workers.replace(worker, lost)

    def hand_over(self, flights: Sequence[InflightGroup], wanted: Callable[[Sequence[Episode]], bool]) -> None:
        """Has every rank fetch them before any begins to learn, since one that failed alone would strand the others."""
        while True:
            finished = self.finished(flights, len(flights))
            data = [flight.data for flight in finished if flight.data and wanted(flight.episodes)]
            try:
                self._supervisor.wait(self._crew.call_ranks(TrainerActor.take, data))
                return
            except ActorLost:
                self._crew.workers.health_check()
                if self._crew.workers.members == self._workers:
                    raise

    def close(self, flights: Sequence[InflightGroup]) -> list[Sequence[Episode]]:
        for flight in flights:
            del self._open[flight]
            self._forecast.ended(flight.group)
        return [flight.episodes for flight in flights]

    def _tend(self) -> None:
        self._weight_sync.admit_new_engines()
        self._crew.update_workers()
        if (workers := self._crew.workers.members) != self._workers:
            self._workers = workers
            for flight in self._open:
                if flight.worker is None or flight.worker not in workers:
                    self.replayed += flight.worker is not None
                    self._launch(flight)

    def _launch(self, flight: InflightGroup) -> None:
        flight.worker, flight.call, flight.data, flight.episodes = None, None, None, ()
        if self._workers:
            flight.worker = self._workers[next(self._turns) % len(self._workers)]
            flight.call, flight.data = flight.worker.call_split(RolloutActor.run_group, flight.group)
