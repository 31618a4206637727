"""The product's loop and actors on a local Ray, in this process, so that a benchmark can reach into them."""

import contextlib
import sys
import tempfile
from pathlib import Path

from rljob.actors import ray_node
from tests.support import runs

ray_node.restrict_local_access()


def plan_of(spec):
    from rljob.driver import preflight
    from rljob.jobs.inputs.workspace import Workspace

    return preflight.check(spec, Workspace(Path(__file__).parent, local=True), print)


def drive(plan, kind=None, enough=lambda evaluation: False):
    """Returns the lines of metrics and of evaluations. Nothing is saved or exported, as the peers save nothing."""
    import ray

    from rljob.actors.ray_runtime import RayRuntime
    from rljob.actors.supervisor import ActorSupervisor
    from rljob.jobs import loop
    from rljob.jobs.language import job
    from rljob.runs.degraded import DegradedCondition
    from rljob.runs.phases import PhaseTimer
    from rljob.runs.stop_requests import StopRequests
    from rljob.runs.training_recorder import TrainingRecorder
    from rljob.sandboxes import broker
    from rljob.storage.folder import RunFolder

    requests = StopRequests()

    class Unsaved(TrainingRecorder):
        def record_step(self, *arguments):
            super().record_step(*arguments)
            requests.stop = enough(self.progress.evaluation)

        def save(self, take):
            pass

        def export(self, files):
            pass

    spec = plan.spec
    kind = kind or (job.RolloutJob if spec.mode == "rollout" else job.LanguageJob)
    with tempfile.TemporaryDirectory() as path, contextlib.ExitStack() as stack:
        (folder := RunFolder(Path(path), path)).claim(1)
        journal, phases = Unsaved(spec, plan.record("benchmark"), folder, dict), PhaseTimer(spec, str, sys.exit)
        journal.open()
        stack.callback(phases.close)
        ray_node.start_local(spec, Path(path))
        if lending := broker.start(spec, Path(path)):
            stack.callback(lending.close)
        stack.callback(ray.shutdown)
        running = kind(
            plan, lending, phases, ActorSupervisor(RayRuntime(), phases.mark_progress), DegradedCondition(dict), folder
        )
        loop.train(running, journal, phases, requests)
        folder.flush()
        files = (Path(path, name) for name in ("metrics.jsonl", "evaluations.jsonl"))
        return [runs.lines(file) if file.exists() else [] for file in files]
