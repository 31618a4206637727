"""Which groups may start, and which a step trains on, so that none is staler than the bound and none is dropped."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Generic, TypeVar

from rljob.envs.mixture import Mixture, Ticket
from rljob_api.base import Json

Flight = TypeVar("Flight")


class StalenessWindow(Generic[Flight]):
    """Once `done` steps are trained and published, the groups of up to `done + staleness + 1` steps may have started.

    Groups that start together must be trained on by the same step, so among those the quickest go first. A step never
    takes from a later start, as that would leave more due at the bound than one step holds.
    """

    def __init__(
        self, mixture: Mixture, per_step: int, staleness: int, steps: int, start: Callable[[Ticket, int], Flight]
    ) -> None:
        self._mixture, self._per_step, self._staleness, self._steps = mixture, per_step, staleness, steps
        self._start = start
        self._cohorts: deque[dict[Ticket, Flight]] = deque()
        self._left_over: deque[Ticket] = deque()
        self._paused: list[Ticket] = []
        """Groups that were in flight when their environment's weight went to 0. They wait until it has one again."""

    @property
    def left_over(self) -> int:
        """How many groups of an earlier attempt have yet to start again."""
        return len(self._left_over)

    def top_up(self, done: int) -> None:
        allowed = min(self._staleness + 1, self._steps - done) * self._per_step
        if count := allowed - sum(map(len, self._cohorts)):
            self._cohorts.append(self.start(count, done))

    def upcoming(self, done: int) -> list[Ticket]:
        """The groups that will start once another step is done."""
        count = self._per_step if done + self._staleness + 1 < self._steps else 0
        return [*self._left_over, *self._mixture.upcoming(count)][:count]

    def start(self, count: int, done: int) -> dict[Ticket, Flight]:
        tickets = [self._left_over.popleft() if self._left_over else self._mixture.draw() for _ in range(count)]
        return {ticket: self._start(ticket, done) for ticket in tickets}

    def take(self, wait: Callable[[Sequence[Flight], int], Sequence[Flight]]) -> list[Flight]:
        """A step's groups. `wait` returns at least so many that have finished."""
        oldest = self._cohorts[0]
        finished = set(wait(list(oldest.values()), self._per_step))
        tickets = [ticket for ticket, flight in oldest.items() if flight in finished][: self._per_step]
        taken = [oldest.pop(ticket) for ticket in tickets]
        if not oldest:
            self._cohorts.popleft()
        return taken

    def state(self) -> Json:
        """Groups in flight are played again after a restart."""
        waiting = [*(ticket for cohort in self._cohorts for ticket in cohort), *self._left_over, *self._paused]
        return {"drawn": dict(self._mixture.drawn), "drawnBefore": self._mixture.drawn_before, "inFlight": waiting}

    def restore(self, state: Json) -> None:
        self._mixture.drawn.update(state["drawn"])
        self._mixture.drawn_before = dict(state.get("drawnBefore", {}))
        for name, number in state["inFlight"]:
            waiting = self._left_over if self._mixture.has_weight(name) else self._paused
            waiting.append((name, number))


def place_in(state: Json, environments: Collection[str]) -> Json:
    """A pipeline's state for these environments alone. The others start at their first task."""
    counts = {
        key: {name: count for name, count in state.get(key, {}).items() if name in environments}
        for key in ("drawn", "drawnBefore")
    }
    return {**counts, "inFlight": [ticket for ticket in state["inFlight"] if ticket[0] in environments]}
