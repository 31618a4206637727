"""Stands in a job's preflight pod, and plays episodes there with an engine that answers at once.

The operator, the pool and the sandboxes are the real ones. It prints its findings as one line of JSON.
"""

import asyncio
import contextlib
import json
import os
import statistics
import sys
import time
from pathlib import Path

from rljob.jobs.inputs.workspace import Workspace
from rljob.jobs.language import plan as planning
from rljob.sandboxes import broker
from rljob.sandboxes.client import SandboxClient
from rljob.storage.folder import RunFolder
from rljob_api.launch import LAUNCH_FILE, Launch
from rljob_api.spec import LanguageSpec
from tests.support import agents


async def replies(plan, lending):
    """Each row's reply is in its column `reply`."""
    tasks = plan.supplies["sums"].all_tasks
    script = iter([tasks[index].row["reply"] for index in range(len(tasks))])
    async with agents.scripted(plan, lambda _: next(script), lending) as play:
        groups = await asyncio.gather(*(play(tasks[index]) for index in range(len(tasks))))
    return {"rewards": [group[0].episode.reward for group in groups]}


async def speed(plan, lending, count):
    task, ends = plan.supplies["shell"].all_tasks[0], []

    async def episode():
        (played,) = await play(task)
        assert played.episode.reward == 1, played.episode
        ends.append(time.monotonic())

    async with agents.scripted(plan, lambda _: agents.bash("touch a"), lending) as play:
        await asyncio.gather(*(episode() for _ in range(int(count))))
    rate = agents.sustained(ends, window := plan.spec.sandboxes.max)

    lending.prefetch([(shape := task.definition.template, window)])
    await asyncio.sleep(2 * window / rate)
    waits, trips = [], []
    with contextlib.closing(SandboxClient(lending.address)) as lender:
        for _ in range(100):
            asked = time.monotonic()
            async with lender.lease(shape) as box:
                waits.append(time.monotonic() - asked)
                await asyncio.sleep(max(asked + 1.5 / rate - time.monotonic(), 0))
        lending.prefetch([])
        async with lender.lease(shape) as box:
            await asyncio.sleep(10)
            for _ in range(200):
                sent = time.monotonic()
                await box.run(["true"], 10)
                trips.append(time.monotonic() - sent)
    return {"rate": rate, "wait": statistics.quantiles(waits, n=10)[-1], "trip": statistics.median(trips)}


if __name__ == "__main__":
    launch = Launch.model_validate_json(Path(os.environ[LAUNCH_FILE]).read_bytes())
    spec = LanguageSpec.model_validate(launch.spec)
    workspace = Workspace.from_launch(launch, RunFolder(launch.folder, launch.uri), Path("/tmp/files"), 60)
    found = planning.read(spec, workspace, print, workspace.bundle(spec), None, None, {})
    with contextlib.closing(broker.start(spec, None)) as started:
        print(json.dumps(asyncio.run(globals()[sys.argv[1]](found, started, *sys.argv[2:]))))
