"""Measures the overhead per episode of the driver, a rollout worker and Ray, with an engine that replies instantly."""

import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks import comparison, local_driver
from rljob.episodes import Reply
from rljob.jobs.language import engine_actor, job, placement
from tests.support import jobs, tiny

GROUP_SIZE = 10
EPISODES = 15_000
REPLY_TOKENS = 256


class InstantEngine:
    """A stub engine that returns a fixed reply."""

    def failure(self):
        return None

    async def generate(self, request):
        return Reply((97,) * REPLY_TOKENS, (-1.0,) * REPLY_TOKENS, "stop", 0)


def milliseconds_per_episode(folder, in_flight):
    """Returns the wall time and the driver's CPU time per episode, in milliseconds. The first step is not timed."""
    clock_readings = []

    class EngineActor(engine_actor.EngineActor):
        async def start(self, kind, config):
            self._engine = InstantEngine()

    class TimedJob(job.RolloutJob):
        def collect(self, step, poller):
            clock_readings.append((time.monotonic(), time.process_time()))
            return super().collect(step, poller)

        def close(self):
            clock_readings.append((time.monotonic(), time.process_time()))
            super().close()

    spec = jobs.spec(
        mode="rollout",
        steps=1 + EPISODES // in_flight,
        model={"name": str(folder), "maxLength": 512},
        environments=[jobs.environment(path=str(folder / "tasks.jsonl"), rewards=[{"name": "exact"}])],
        algorithm={"groupSize": GROUP_SIZE, "groupsPerStep": in_flight // GROUP_SIZE, "maxStaleness": 0},
        sampling={"maxNewTokens": REPLY_TOKENS},
    )
    with mock.patch.object(placement, "EngineActor", EngineActor):
        metrics, _ = local_driver.run_job(local_driver.run_preflight(spec), TimedJob)
    assert sum(line["scored"] for line in metrics[1:]) == EPISODES
    return [
        round(1000 * (end - start) / EPISODES, 3)
        for start, end in zip(clock_readings[1], clock_readings[-1], strict=True)
    ]


def run():
    with tempfile.TemporaryDirectory() as path:
        folder = tiny.make_long_context(Path(path))
        (folder / "tasks.jsonl").write_text(tiny.tasks_text(2000))

        def with_500_in_flight(_):
            return milliseconds_per_episode(folder, 500)

        def with_5000_in_flight(_):
            return milliseconds_per_episode(folder, 5000)

        few, many = (
            list(zip(*rounds, strict=True)) for rounds in comparison.alternate(with_500_in_flight, with_5000_in_flight)
        )
    for label, *times in zip(("in all", "of the driver's CPU"), few, many, strict=True):
        yield comparison.median_ratio(f"ceiling: an episode's ms {label} among 500, over 5,000", *times, 0.8)
