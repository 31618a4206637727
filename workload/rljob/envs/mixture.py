"""The order in which tasks are trained on."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from rljob import seeds
from rljob.envs.tasks import SeedTasks, Task, TaskList

# An environment, and how many tasks had been drawn from it before.
Ticket = tuple[str, int]


class Mixture:
    """Draws from each environment by its weight, and each task once in an epoch. Two counts are all of its state."""

    def __init__(self, tasks: Mapping[str, TaskList], weights: Mapping[str, float], seed: int) -> None:
        self._tasks, self._seed = tasks, seed
        self._weights = {name: weight for name, weight in weights.items() if weight > 0}
        self._orders: dict[str, tuple[int, NDArray[np.int64]]] = {}
        self.drawn = dict.fromkeys(self._weights, 0)
        self.drawn_before: dict[str, int] = {}
        """`drawn` as of the last change of weights. Shares are counted from there."""

    def has_weight(self, name: str) -> bool:
        return name in self._weights

    def restart_shares(self) -> None:
        """After a change of weights, keeps an environment from being drawn alone until its count has caught up."""
        self.drawn_before = dict(self.drawn)

    def draw(self) -> Ticket:
        name = min(self._weights, key=self._turn)
        self.drawn[name] += 1
        return name, self.drawn[name] - 1

    def upcoming(self, count: int) -> list[Ticket]:
        """What `draw` will give next."""
        before = dict(self.drawn)
        tickets = [self.draw() for _ in range(count)]
        self.drawn = before
        return tickets

    def task(self, ticket: Ticket) -> Task:
        name, number = ticket
        epoch, place = divmod(number, len(self._tasks[name]))
        if isinstance(self._tasks[name], SeedTasks):
            # Too many to shuffle. One after another from a random start, none comes twice.
            return self._tasks[name][(seeds.derive(self._seed, name) + place) % len(self._tasks[name])]
        return self._tasks[name][int(self._order(name, epoch)[place])]

    def _turn(self, name: str) -> float:
        return (self.drawn[name] - self.drawn_before.get(name, 0) + 0.5) / self._weights[name]

    def _order(self, name: str, epoch: int) -> NDArray[np.int64]:
        if name not in self._orders or self._orders[name][0] != epoch:
            # NumPy promises that RandomState's stream never changes, and makes no such promise for Generator.
            random = np.random.RandomState(seeds.derive(self._seed, name, epoch) % 2**32)
            self._orders[name] = (epoch, random.permutation(len(self._tasks[name])))
        return self._orders[name][1]
