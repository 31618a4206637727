"""Runs the driver's training loop in this process, with actors on a local Ray, so that benchmarks can instrument it."""

import contextlib
import sys
import tempfile
from pathlib import Path

from rljob.actors import ray_node
from tests.support import runs

ray_node.restrict_local_access()


def run_preflight(spec):
    """Runs the preflight, with paths relative to benchmarks/, and returns the job's plan."""
    from rljob.driver import preflight
    from rljob.jobs.inputs.workspace import Workspace

    return preflight.check(spec, Workspace(Path(__file__).parent, local=True), print)


def run_job(plan, job_class=None, should_stop=lambda evaluation: False):
    """Runs the job, and returns the lines of metrics.jsonl and of evaluations.jsonl.

    `job_class` replaces the usual class of the job. The run ends early once `should_stop` returns true for the
    evaluation status. Nothing is saved or exported, because the peers save nothing either.
    """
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

    class NonSavingRecorder(TrainingRecorder):
        def record_step(self, *arguments):
            super().record_step(*arguments)
            requests.stop = should_stop(self.progress.evaluation)

        def save(self, take_snapshot):
            pass

        def export(self, files):
            pass

    spec = plan.spec
    if job_class is None:
        job_class = job.RolloutJob if spec.mode == "rollout" else job.LanguageJob
    with tempfile.TemporaryDirectory() as path, contextlib.ExitStack() as stack:
        folder = RunFolder(Path(path), path)
        folder.claim(1)
        recorder = NonSavingRecorder(spec, plan.record("benchmark"), folder, dict)
        phases = PhaseTimer(spec, str, sys.exit)
        recorder.open()
        stack.callback(phases.close)
        ray_node.start_local(spec, Path(path))
        sandbox_broker = broker.start(spec, Path(path))
        if sandbox_broker:
            stack.callback(sandbox_broker.close)
        stack.callback(ray.shutdown)
        supervisor = ActorSupervisor(RayRuntime(), phases.mark_progress)
        training_job = job_class(
            plan, sandbox_broker, phases, supervisor, DegradedCondition(dict), folder, recorder.suspects
        )
        loop.train(training_job, recorder, phases, requests)
        folder.flush()
        files = (Path(path, name) for name in ("metrics.jsonl", "evaluations.jsonl"))
        return [runs.lines(file) if file.exists() else [] for file in files]
