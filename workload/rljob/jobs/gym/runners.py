"""Has the runners play a step's transitions. One that is late or lost is replaced, and its share played again."""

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
class Share:
    number: int
    transitions: int
    tries: int = 0
    runner: Handle[RunnerActor] | None = None
    call: Future[list[Episode]] | None = None
    watchdog: ProgressWatchdog | None = None
    episodes: list[Episode] | None = None


class Runners:
    def __init__(
        self,
        spec: GymSpec,
        transitions: int,
        pool: ActorPool[RunnerActor],
        learner: Handle[LearnerActor],
        supervisor: ActorSupervisor,
    ) -> None:
        self._spec, self._pool, self._learner, self._supervisor = spec, pool, learner, supervisor
        count = min(spec.rollout.replicas, transitions)
        self._sizes = [
            end - start for start, end in itertools.pairwise(transitions * n // count for n in range(count + 1))
        ]
        self._shares: list[Share] = []
        self.step = 0
        """The one that is being played."""

    def begin(self, step: int, weights: Future[bytes]) -> None:
        self.step, self._weights = step, weights
        self._shares = [Share(number, size) for number, size in enumerate(self._sizes)]
        self._dispatch()

    def finish(self, meanwhile: Callable[[], None]) -> tuple[list[Episode], list[str]]:
        """The episodes that ended, and the tickets under which the learner has the transitions."""
        while lacking := [share for share in self._shares if share.episodes is None]:
            meanwhile()
            self._dispatch()
            flying = [share for share in lacking if share.call is not None]
            if not flying:
                self._pool.poll(1)
                continue
            ready = self._supervisor.ready([share.call for share in flying if share.call])
            for share in flying:
                self._look_at(share, share.call in ready, idle=not ready)
        self._pool.step_done()
        return [each for share in self._shares for each in share.episodes or ()], list(map(self._ticket, self._shares))

    def _dispatch(self) -> None:
        self._pool.poll()
        busy = [share.runner for share in self._shares if share.call is not None]
        waiting = [share for share in self._shares if share.call is None and share.episodes is None]
        for share, runner in zip(waiting, (each for each in self._pool.members if each not in busy), strict=False):
            # Another seed for each try, in case it was the seed that the environment hung on.
            share.tries += 1
            seed = seeds.derive(self._spec.seed, "play", self.step, share.number, share.tries)
            share.call = runner.call(
                RunnerActor.play, self._weights, self._learner, self._ticket(share), share.transitions, seed
            )
            share.runner = runner
            share.watchdog = ProgressWatchdog(runner, self._supervisor)

    def _look_at(self, share: Share, is_ready: bool, idle: bool) -> None:
        assert share.runner and share.call and share.watchdog
        try:
            if is_ready:
                share.episodes, share.call = self._supervisor.result(share.call), None
            elif idle:
                share.watchdog.kill_if_stalled(self._spec.timeouts.call)
        except Failure as failure:
            # This raises if the learner is the cause.
            self._supervisor.get(self._learner.call(LearnerActor.forget, self._ticket(share)))
            share.call = None
            self._pool.replace(share.runner, failure)

    def _ticket(self, share: Share) -> str:
        return f"{self.step}/{share.number}/{share.tries}"
