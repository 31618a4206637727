"""Tells the pool which sandboxes are about to be asked for, so that their pods are ready by then."""

from collections.abc import Iterable

from rljob.envs.tasks import Task
from rljob.jobs.language.plan import LanguagePlan
from rljob.rollout.worker import GroupRequest
from rljob.sandboxes.broker import SandboxBroker


class SandboxPrefetcher:
    def __init__(self, plan: LanguagePlan, broker: SandboxBroker | None) -> None:
        self._plan, self._broker = plan, broker

    def started(self, group: GroupRequest) -> None:
        if self._broker and (shape := self._plan.shape_of(group.task)):
            self._broker.expect(group.seed, shape, group.size)

    def ended(self, group: GroupRequest) -> None:
        if self._broker:
            self._broker.forget(group.seed)

    def next_up(self, tasks: Iterable[Task]) -> None:
        if self._broker:
            size = self._plan.spec.algorithm.group_size
            self._broker.prefetch([(shape, size) for shape in map(self._plan.shape_of, tasks) if shape])
