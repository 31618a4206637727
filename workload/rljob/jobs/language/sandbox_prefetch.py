"""Tells the sandbox pool which sandboxes will be requested soon, so that their pods are ready in time."""

from collections.abc import Iterable

from rljob.envs.tasks import Task
from rljob.jobs.language.plan import LanguagePlan
from rljob.rollout.worker import GroupRequest
from rljob.sandboxes.broker import SandboxBroker


class SandboxPrefetcher:
    """Announces current and upcoming groups to the broker. In a job without sandboxes, every method does nothing."""

    def __init__(self, plan: LanguagePlan, broker: SandboxBroker | None) -> None:
        self._plan = plan
        self._broker = broker

    def group_started(self, group: GroupRequest) -> None:
        """Announces one sandbox for each of the group's episodes. The group's seed serves as its key."""
        if not self._broker:
            return
        if template := self._plan.sandbox_template(group.task):
            self._broker.expect(group.seed, template, group.size)

    def group_ended(self, group: GroupRequest) -> None:
        """Cancels those of the group's announced sandboxes that it has not requested."""
        if self._broker:
            self._broker.forget(group.seed)

    def set_upcoming(self, tasks: Iterable[Task]) -> None:
        """Announces the tasks of the groups that will start next, in place of those of the previous call."""
        if not self._broker:
            return
        group_size = self._plan.spec.algorithm.group_size
        templates = map(self._plan.sandbox_template, tasks)
        self._broker.prefetch([(template, group_size) for template in templates if template])
