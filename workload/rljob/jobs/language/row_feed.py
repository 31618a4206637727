"""Has the rollout workers tokenise a supervised job's tasks, and the trainer fetch the rows from them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rljob.actors.base import Future, Handle
from rljob.actors.supervisor import ActorLost, ActorSupervisor
from rljob.envs.tasks import Task
from rljob.episodes import Trajectory
from rljob.jobs.language.actors import LanguageActors
from rljob.jobs.language.rollout_actor import RolloutActor
from rljob.jobs.language.trainer_actor import TrainerActor


@dataclass(frozen=True)
class PendingRows:
    """Tasks that are being tokenised."""

    tasks: Sequence[Task]
    workers: list[Handle[RolloutActor]]
    """The workers that share the tasks. It is empty if none was available."""
    futures: list[Future[list[Trajectory]]]
    """One for each consecutive range of the tasks, so that the rows' order does not depend on the workers."""


class RowFeed:
    """Feeds the trainer. Tasks whose worker is lost are tokenised again."""

    def __init__(self, actors: LanguageActors, supervisor: ActorSupervisor) -> None:
        self._actors = actors
        self._supervisor = supervisor

    def start(self, tasks: Sequence[Task]) -> PendingRows:
        """Starts tokenising, without waiting for it."""
        workers = self._actors.workers.members
        share = math.ceil(len(tasks) / max(len(workers), 1))
        futures = [
            worker.call(RolloutActor.tokenise, tasks[start : start + share])
            for worker, start in zip(workers, range(0, len(tasks), share), strict=False)
        ]
        return PendingRows(tasks, workers, futures)

    def send_to_trainer(self, pending: PendingRows, while_waiting: Callable[[], None]) -> None:
        """Returns once every rank has fetched the rows. `while_waiting` is called until a worker is available."""
        pool = self._actors.workers
        while True:
            while_waiting()
            self._actors.update_workers()
            if not pool.members:
                pool.poll(timeout=1)
                continue
            if pending.workers != pool.members:
                pending = self.start(pending.tasks)
            try:
                self._supervisor.wait(self._actors.call_ranks(TrainerActor.fetch_groups, pending.futures))
                return
            except ActorLost:
                pool.health_check()
                if pool.members == pending.workers:  # A rank is lost, which ends the attempt.
                    raise
