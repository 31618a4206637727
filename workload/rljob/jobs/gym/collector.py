"""Splits a step's transitions among the runners, and repeats the work of a runner that stalls or is lost."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from rljob import seeds
from rljob.actors.base import Future, Handle
from rljob.actors.pool import ActorPool
from rljob.actors.supervisor import ActorSupervisor
from rljob.actors.watchdog import ProgressWatchdog
from rljob.episodes import Episode
from rljob.jobs.gym.actors import LearnerActor, RunnerActor
from rljob_api.errors import Failure
from rljob_api.spec import GymSpec


@dataclass
class RolloutShard:
    """The part of a step's transitions that one runner collects."""

    index: int
    transitions: int
    dispatches: int = 0
    """How many times the shard has been given to a runner."""
    runner: Handle[RunnerActor] | None = None
    call: Future[list[Episode]] | None = None
    """Set while a runner works on the shard."""
    watchdog: ProgressWatchdog | None = None
    episodes: list[Episode] | None = None
    """Set once the shard is complete, to the episodes that ended during it."""


class TransitionCollector:
    """Has a pool of runners collect `transitions` transitions for each step, and send them straight to the learner."""

    def __init__(
        self,
        spec: GymSpec,
        transitions: int,
        pool: ActorPool[RunnerActor],
        learner: Handle[LearnerActor],
        supervisor: ActorSupervisor,
    ) -> None:
        self._spec = spec
        self._pool = pool
        self._learner = learner
        self._supervisor = supervisor
        shard_count = min(spec.rollout.replicas, transitions)
        edges = (transitions * index // shard_count for index in range(shard_count + 1))
        self._shard_sizes = [end - start for start, end in itertools.pairwise(edges)]
        self._shards: list[RolloutShard] = []
        self.step = 0
        """The step whose transitions are being collected."""

    def begin(self, step: int, weights: Future[bytes]) -> None:
        """Starts collecting a step's transitions with these weights, without waiting."""
        self.step = step
        self._weights = weights
        self._shards = [RolloutShard(index, size) for index, size in enumerate(self._shard_sizes)]
        self._dispatch()

    def finish(self, poll: Callable[[], None]) -> tuple[list[Episode], list[str]]:
        """Waits for the step's transitions, and calls `poll` regularly meanwhile.

        Returns the episodes that ended, and the IDs under which the learner holds the transitions.
        """
        while incomplete := [shard for shard in self._shards if shard.episodes is None]:
            poll()
            self._dispatch()
            in_flight = [shard for shard in incomplete if shard.call is not None]
            if not in_flight:
                self._pool.poll(1)
                continue
            ready = self._supervisor.ready([shard.call for shard in in_flight if shard.call])
            for shard in in_flight:
                self._check_shard(shard, is_ready=shard.call in ready, check_stall=not ready)
        self._pool.step_done()
        episodes = [episode for shard in self._shards for episode in shard.episodes or ()]
        return episodes, [self._rollout_id(shard) for shard in self._shards]

    def _dispatch(self) -> None:
        """Gives waiting shards to idle runners."""
        self._pool.poll()
        busy_runners = [shard.runner for shard in self._shards if shard.call is not None]
        waiting = [shard for shard in self._shards if shard.call is None and shard.episodes is None]
        idle_runners = (runner for runner in self._pool.members if runner not in busy_runners)
        for shard, runner in zip(waiting, idle_runners, strict=False):
            # Each dispatch has a new seed, in case the seed is what made the environment hang.
            shard.dispatches += 1
            seed = seeds.derive(self._spec.seed, "play", self.step, shard.index, shard.dispatches)
            shard.call = runner.call(
                RunnerActor.collect, self._weights, self._learner, self._rollout_id(shard), shard.transitions, seed
            )
            shard.runner = runner
            shard.watchdog = ProgressWatchdog(runner, self._supervisor)

    def _check_shard(self, shard: RolloutShard, is_ready: bool, check_stall: bool) -> None:
        """Takes a shard's result if it is ready. If its runner has failed, replaces the runner and resets the shard."""
        assert shard.runner and shard.call and shard.watchdog
        try:
            if is_ready:
                shard.episodes = self._supervisor.result(shard.call)
                shard.call = None
            elif check_stall:
                shard.watchdog.kill_if_stalled(self._spec.timeouts.call)
        except Failure as failure:
            # This raises if the learner is the cause of the failure.
            self._supervisor.get(self._learner.call(LearnerActor.discard, self._rollout_id(shard)))
            shard.call = None
            self._pool.replace(shard.runner, failure)

    def _rollout_id(self, shard: RolloutShard) -> str:
        return f"{self.step}/{shard.index}/{shard.dispatches}"
