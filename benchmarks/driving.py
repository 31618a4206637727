"""The product's loop and actors on a local Ray, in this process, so that a benchmark can reach into them."""

import contextlib
import sys
import tempfile
from pathlib import Path

from rljob.driver import ray_node
from tests.support import runs

ray_node.seal_local()


def plan_of(spec):
    from rljob.driver import preflight
    from rljob.driver.workspace import Workspace

    return preflight.check(spec, Workspace(Path(__file__).parent, local=True), print)[0]


def drive(plan, kind=None, enough=lambda evaluation: False):
    """Returns the lines of metrics and of evaluations. Nothing is saved or exported, as the peers save nothing."""
    import ray

    from rljob.actors.ray_runtime import RayRuntime
    from rljob.actors.supervisor import ActorSupervisor
    from rljob.driver import language, loop
    from rljob.driver.journal import Journal
    from rljob.driver.phases import Phases
    from rljob.driver.stop_requests import StopRequests
    from rljob.driver.troubles import Troubles
    from rljob.sandboxes import broker
    from rljob.storage.folder import RunFolder

    requests = StopRequests()

    class Unsaved(Journal):
        def stepped(self, *arguments):
            super().stepped(*arguments)
            requests.stop = enough(self.progress.evaluation)

        def save(self, take):
            pass

        def export(self, files):
            pass

    spec = plan.spec
    kind = kind or (language.RolloutJob if spec.mode == "rollout" else language.LanguageJob)
    with tempfile.TemporaryDirectory() as path, contextlib.ExitStack() as stack:
        (folder := RunFolder(Path(path), path)).claim(1)
        journal, phases = Unsaved(spec, plan.record("benchmark"), folder, dict), Phases(spec, str, sys.exit)
        stack.callback(phases.close)
        ray_node.start_local(spec, Path(path))
        if lending := broker.start(spec, Path(path)):
            stack.callback(lending.close)
        stack.callback(ray.shutdown)
        job = kind(plan, lending, phases, ActorSupervisor(RayRuntime(), phases.progressed), Troubles(dict), folder)
        loop.train(job, journal, phases, requests)
        folder.flush()
        files = (Path(path, name) for name in ("metrics.jsonl", "evaluations.jsonl"))
        return [runs.lines(file) if file.exists() else [] for file in files]
