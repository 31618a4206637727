"""What an episode costs the driver, a rollout worker and Ray, with an engine that answers at once."""

import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks import driving, turns
from rljob.episodes import Reply
from rljob.jobs.language import actors, job, placement
from tests.support import jobs, tiny

GROUP, EPISODES, REPLY_TOKENS = 10, 15_000, 256


class AtOnce:
    def failure(self):
        return None

    async def generate(self, request):
        return Reply((97,) * REPLY_TOKENS, (-1.0,) * REPLY_TOKENS, "stop", 0)


def milliseconds(folder, in_flight):
    """For each episode: on the clock, and of the driver's own CPU. The first step warms up."""
    used = []

    class EngineActor(actors.EngineActor):
        async def start(self, kind, config):
            self._engine = AtOnce()

    class Timed(job.RolloutJob):
        def collect(self, step, meanwhile):
            used.append((time.monotonic(), time.process_time()))
            return super().collect(step, meanwhile)

        def close(self):
            used.append((time.monotonic(), time.process_time()))
            super().close()

    spec = jobs.spec(
        mode="rollout",
        steps=1 + EPISODES // in_flight,
        model={"name": str(folder), "maxLength": 512},
        environments=[jobs.environment(path=str(folder / "tasks.jsonl"), rewards=[{"name": "exact"}])],
        algorithm={"groupSize": GROUP, "groupsPerStep": in_flight // GROUP, "maxStaleness": 0},
        sampling={"maxNewTokens": REPLY_TOKENS},
    )
    with mock.patch.object(placement, "EngineActor", EngineActor):
        metrics, _ = driving.drive(driving.plan_of(spec), Timed)
    assert sum(line["scored"] for line in metrics[1:]) == EPISODES
    return [round(1000 * (end - start) / EPISODES, 3) for start, end in zip(used[1], used[-1], strict=True)]


def run():
    with tempfile.TemporaryDirectory() as path:
        (tiny.make_roomy(folder := Path(path)) / "tasks.jsonl").write_text(tiny.tasks_text(2000))

        def of_500(_):
            return milliseconds(folder, 500)

        def of_5000(_):
            return milliseconds(folder, 5000)

        few, many = (list(zip(*each, strict=True)) for each in turns.in_turn(of_500, of_5000))
    for what, *own in zip(("in all", "of the driver's CPU"), few, many, strict=True):
        yield turns.ratio(f"ceiling: an episode's ms {what} among 500, over 5,000", *own, 0.8)
