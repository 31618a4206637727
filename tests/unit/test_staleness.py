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
class SimulatedGroup:
    number: int
    version: int
    ends: float


class Run:
    def __init__(self, per_step, staleness, steps, duration):
        self.now, self.started, self._duration = 0, 0, duration
        self.window = StalenessWindow(
            Mixture({"a": SeedTasks("a", "train", 999)}, {"a": 1}, 0), per_step, staleness, steps, self._start
        )

    def step(self, step):
        self.window.top_up(step - 1)
        return self.window.take(self._wait)

    def _start(self, task_ref, done):
        self.started += 1
        return SimulatedGroup(task_ref[1], done, self.now + self._duration(task_ref[1]))

    def _wait(self, groups, count):
        self.now = max(self.now, sorted(group.ends for group in groups)[count - 1])
        return [group for group in groups if group.ends <= self.now]


SIZES = (st.integers(1, 4), st.integers(0, 3), st.integers(1, 9), st.lists(st.integers(1, 99), min_size=1))


@given(*SIZES)
def test_every_group_is_trained_once_and_within_the_bound(per_step, staleness, steps, durations):
    run, trained = Run(per_step, staleness, steps, lambda number: durations[number % len(durations)]), []
    for step in range(1, steps + 1):
        trained += (batch := run.step(step))
        assert run.started == min(step + staleness, steps) * per_step
        assert len(batch) == per_step
        assert all(step - 1 - group.version <= staleness and group.ends <= run.now for group in batch)
    assert sorted(group.number for group in trained) == list(range(steps * per_step))


@given(*SIZES, st.integers(0, 3))
def test_a_restart_loses_no_task_and_repeats_none_even_with_another_bound(per_step, staleness, steps, durations, later):
    def duration(number):
        return durations[number % len(durations)]

    trained, state = [], None
    for step, bound in zip(range(1, steps + 1), itertools.cycle([staleness, later])):
        run = Run(per_step, bound, steps, duration)
        if state:
            run.window.restore(json.loads(json.dumps(state)))
        trained += run.step(step)
        state = run.window.state()
    assert sorted(group.number for group in trained) == list(range(steps * per_step))


def test_a_slow_group_holds_up_no_step_until_the_bound():
    run, times = Run(2, 2, 8, lambda number: 100 if number in (0, 10) else 1), []
    for step in range(1, 9):
        run.step(step)
        times.append(run.now)
    # The first started before step 1 and is due in step 3. The second started before step 4 and is due in step 6.
    assert times == [1, 1, 100, 100, 100, 200, 200, 200]
