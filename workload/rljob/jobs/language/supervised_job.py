"""Implements the training loop's operations for supervised fine-tuning."""

from functools import cached_property, partial

from rljob.envs.tasks import Task
from rljob.episodes import LossSum
from rljob.jobs.language.job import LanguageJob
from rljob.jobs.language.row_feed import PendingRows, RowFeed
from rljob.jobs.language.trainer_actor import TrainerActor
from rljob.jobs.loop import RequestPoller
from rljob.runs.metrics import Groups
from rljob_api.base import Json

# The number of held-out tasks whose rows the trainer holds at a time.
HELD_OUT_BATCH = 512


class SupervisedJob(LanguageJob):
    """A job with algorithm.name sft. Its rollout workers tokenise the next step's tasks while the trainer learns.

    It has engines only if some environment has rewards. They get the weights when they evaluate, and not every step.
    """

    _next_rows: PendingRows | None = None

    @cached_property
    def _feed(self) -> RowFeed:
        return RowFeed(self._actors, self._supervisor)

    def collect(self, step: int, poller: RequestPoller) -> Groups:
        """Gives the trainer the step's rows. There are no episodes to return."""
        pending = self._next_rows or self._feed.start(self._upcoming_tasks())
        self._feed.send_to_trainer(pending, partial(self._poll, poller, can_save=True))
        self._next_rows = None
        for _ in pending.tasks:  # A save while waiting must not count these tasks as trained on.
            self._tasks.mixture.draw()
        return []

    def learn(self, step: int) -> Json:
        self._colocation.switch_to("trainer")
        calls = self._actors.call_ranks(TrainerActor.learn, step)
        if step < self._spec.steps:
            self._next_rows = self._feed.start(self._upcoming_tasks())
        stats = self._actors.wait_for_ranks(calls)
        self._optimizer_steps = stats.optimizer_steps
        self._policy_version += 1
        return stats.metrics

    def publish(self, step: int) -> None:
        self._actors.engines.step_done()
        self._actors.workers.step_done()
        self._actors.hosted.step_done()

    def measure_losses(self, poller: RequestPoller) -> dict[str, LossSum]:
        self._colocation.switch_to("trainer")
        losses = {}
        for name, splits in self._tasks.splits.items():
            held_out = splits.held_out
            if not (held_out and held_out[0].demonstration):
                continue
            losses[name] = LossSum()
            for start in range(0, len(held_out), HELD_OUT_BATCH):
                tasks = [held_out[index] for index in range(start, min(start + HELD_OUT_BATCH, len(held_out)))]
                self._feed.send_to_trainer(self._feed.start(tasks), partial(self._poll, poller, can_save=False))
                losses[name] += self._actors.wait_for_ranks(self._actors.call_ranks(TrainerActor.measure_loss))
        return losses

    def evaluate(self, step: int, poller: RequestPoller) -> Groups:
        if not self._spec.has_engines:
            return []
        self._send_weights_if_needed()
        return super().evaluate(step, poller)

    def _upcoming_tasks(self) -> list[Task]:
        mixture = self._tasks.mixture
        return [mixture.task(ref) for ref in mixture.upcoming(self._algorithm.groups_per_step)]
