"""The staleness bound, on a simulated clock."""

import itertools
import json
from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from rljob.envs.mixture import Mixture
from rljob.envs.tasks import SeedTasks
from rljob.rollout.staleness import StalenessWindow


@dataclass(frozen=True)
class Flight:
    number: int
    version: int
    ends: float


class Run:
    def __init__(self, per_step, staleness, steps, duration):
        self.now, self.started, self._duration = 0, 0, duration
        self.pipeline = StalenessWindow(
            Mixture({"a": SeedTasks("a", "train", 999)}, {"a": 1}, 0), per_step, staleness, steps, self._start
        )

    def step(self, step):
        self.pipeline.top_up(step - 1)
        return self.pipeline.take(self._wait)

    def _start(self, ticket, done):
        self.started += 1
        return Flight(ticket[1], done, self.now + self._duration(ticket[1]))

    def _wait(self, flights, count):
        self.now = max(self.now, sorted(flight.ends for flight in flights)[count - 1])
        return [flight for flight in flights if flight.ends <= self.now]


SIZES = (st.integers(1, 4), st.integers(0, 3), st.integers(1, 9), st.lists(st.integers(1, 99), min_size=1))


@given(*SIZES)
def test_every_group_is_trained_once_and_within_the_bound(per_step, staleness, steps, durations):
    run, trained = Run(per_step, staleness, steps, lambda number: durations[number % len(durations)]), []
    for step in range(1, steps + 1):
        trained += (batch := run.step(step))
        assert run.started == min(step + staleness, steps) * per_step
        assert len(batch) == per_step
        assert all(step - 1 - flight.version <= staleness and flight.ends <= run.now for flight in batch)
    assert sorted(flight.number for flight in trained) == list(range(steps * per_step))


@given(*SIZES, st.integers(0, 3))
def test_a_restart_loses_no_task_and_repeats_none_even_with_another_bound(per_step, staleness, steps, durations, later):
    def duration(number):
        return durations[number % len(durations)]

    trained, state = [], None
    for step, bound in zip(range(1, steps + 1), itertools.cycle([staleness, later])):
        run = Run(per_step, bound, steps, duration)
        if state:
            run.pipeline.restore(json.loads(json.dumps(state)))
        trained += run.step(step)
        state = run.pipeline.state()
    assert sorted(flight.number for flight in trained) == list(range(steps * per_step))


def test_a_slow_group_holds_up_no_step_until_the_bound():
    run, times = Run(2, 2, 8, lambda number: 100 if number in (0, 10) else 1), []
    for step in range(1, 9):
        run.step(step)
        times.append(run.now)
    # The first started before step 1 and is due in step 3. The second started before step 4 and is due in step 6.
    assert times == [1, 1, 100, 100, 100, 200, 200, 200]
