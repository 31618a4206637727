"""Hosts an attempt on a thread of its caller's process, with no Ray."""

import contextlib
import gc
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, NoReturn, Self

from rljob import machine
from rljob.actors.base import Runtime
from rljob.actors.in_process import LOOPBACK, InProcessRuntime
from rljob.driver.attempt import Attempt
from rljob.jobs.registry import kind_of
from rljob.runs.phases import PhaseTimer
from rljob.runs.stop_requests import StopRequests
from rljob.storage.folder import RunFolder
from rljob.telemetry import logs
from rljob.telemetry.prometheus import PrometheusMetrics
from rljob.usercode import imports
from rljob.usercode.main_thread import MainThread, start_thread
from rljob_api.errors import Refusal, validate
from rljob_api.launch import NO_USAGE_REPORTS, Launch
from rljob_api.outcome import AttemptResult, Outcome
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import Resolved
from rljob_api.sync import DriverReport

SERVE_SECONDS = 0.1
SHUT_DOWN_SECONDS = 15


def require_supported(spec: RLJobSpec) -> None:
    """Refuses a job that cannot run in this process, naming the field or the condition that prevents it."""
    if problem := _why_unsupported(spec.without_unused_parts):
        raise Refusal(Reason.NOT_IN_PROCESS, f"{problem}, or run without --in-process.")
    if threading.current_thread() is not threading.main_thread():
        raise Refusal(Reason.NOT_IN_PROCESS, "A job in this process must be started from the main thread.")
    if MainThread.current:
        raise Refusal(Reason.NOT_IN_PROCESS, "This process is already running a job.")
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized():
        raise Refusal(
            Reason.NOT_IN_PROCESS, "This process already has a torch.distributed group, and the trainer needs its own."
        )


def _why_unsupported(spec: RLJobSpec) -> str | None:
    """Returns why the spec needs more than one process and how to fix that, or None if it does not."""
    if problem := kind_of(spec).why_not_in_process:
        return problem
    for field, count, unit in (
        ("trainer.replicas", spec.trainer.replicas, "trainer rank"),
        ("trainer.gpus", spec.trainer.gpus, "trainer rank"),
        ("inference.replicas", spec.inference.replicas, "engine"),
        ("inference.tensorParallel", spec.inference.tensor_parallel, "GPU"),
        ("inference.gpus", spec.inference.gpus, "GPU"),
    ):
        if count > 1:
            return f"spec.{field} is {count}, and a job in one process has one {unit}. Use --set spec.{field}=1"
    for model in spec.frozen_models:
        if model.hosting and model.hosting.gpus:
            field = f"{model.hosting_field}.gpus"
            return f"{field} asks for GPUs of its own, and a job in one process has only one. Use --set {field}=0"
    if spec.gpus > 1:
        return (
            "spec.trainer.gpus and spec.inference.gpus ask for a GPU each, and a job in one process has one. "
            "Remove spec.inference.gpus, so that they share it"
        )
    return None


@contextlib.contextmanager
def configured_as_worker(spec: RLJobSpec, base: Path) -> Iterator[None]:
    """Configures this process like a Ray worker, in the folder `base`, and restores its previous state on exit."""
    variables = dict(os.environ)
    with contextlib.ExitStack() as stack:
        stack.callback(_restore_variables, variables)
        os.environ.update(NO_USAGE_REPORTS)
        machine.use_interface_of(LOOPBACK)
        # DeepSpeed and vLLM choose their device as they are imported, which the preflight may do.
        if not spec.trainer.gpus:
            machine.train_on_cpu()
        if not spec.engines_have_gpus:
            os.environ.setdefault("VLLM_TARGET_DEVICE", "cpu")
        import torch

        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(contextlib.chdir(base))
        stack.enter_context(imports.restore_on_exit())
        stack.callback(_free_memory)
        yield


def _restore_variables(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _free_memory() -> None:
    from rljob import gpu

    gc.collect()
    gpu.release_cached_memory()


class InProcessAttemptHost:
    """The `AttemptHost` of `rljob run --in-process`. It runs the driver and its actors on threads.

    Enter it as a context manager on the main thread, and keep calling `sync` there while `outcome` returns None.
    """

    in_process = True
    saves_early = False

    def __init__(self, launch: Launch, resolved: Resolved, number: int) -> None:
        self.number = number
        self.expected = resolved
        self._launch = launch
        self._report = DriverReport()
        self._report_lock = threading.Lock()
        self.requests = StopRequests()
        self._outcome: Outcome | None = None
        self._main_thread = MainThread()
        self._runtime = InProcessRuntime(self._main_thread)

    def __enter__(self) -> Self:
        log_file = Path(self._launch.folder, "logs", f"attempt-{self.number}.log")
        log_file.parent.mkdir(exist_ok=True)
        with contextlib.ExitStack() as stack:
            stack.enter_context(logs.to_file(log_file))
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rljob-")))
            spec = validate(RLJobSpec, self._launch.spec, "spec")
            # At the end the actors are killed first, so that none sees its calls to the main thread fail.
            stack.callback(self._join_threads)
            stack.enter_context(self._main_thread)
            stack.callback(self._runtime.close)
            self._driver = start_thread(lambda: self._run(spec, scratch))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def sync(self, stop: bool) -> DriverReport:
        """Passes on a request to stop, runs the user's code on this thread for a moment, and returns the report."""
        self.requests.stop = stop
        try:
            self._main_thread.serve(SERVE_SECONDS)
        except KeyboardInterrupt:
            self._outcome = Outcome(
                result=AttemptResult.STOPPED, reason=Reason.STOPPED, message="Stopped without saving."
            )
        return self._report

    def outcome(self) -> Outcome | None:
        """Returns the attempt's outcome, or None while it runs."""
        if self._outcome is None and self._driver.done():
            self._driver.result()  # The driver's thread ended without an outcome, so this raises its error.
        return self._outcome

    def publish(self, **changes: Any) -> None:
        with self._report_lock:
            self._report = self._report.updated(**changes)

    def prepare(self, folder: RunFolder, metrics: PrometheusMetrics) -> None:
        """Does nothing, because the log is already open and nothing scrapes a local run's metrics."""

    def start_runtime(self, spec: RLJobSpec, phases: PhaseTimer) -> Runtime:
        return self._runtime

    def exit(self, outcome: Outcome) -> NoReturn:
        """Ends the calling thread. Only the first outcome counts, since a stalled driver fails again as it ends."""
        self._outcome = self._outcome or logs.log_outcome(outcome)
        self._runtime.close()  # This also frees the main thread, if it is stuck in an actor's call.
        raise SystemExit

    def _run(self, spec: RLJobSpec, scratch: Path) -> None:
        with contextlib.suppress(SystemExit):
            Attempt(self._launch, spec, scratch, self).run()

    def _join_threads(self) -> None:
        self._runtime.join(SHUT_DOWN_SECONDS)
        futures.wait([self._driver], SHUT_DOWN_SECONDS)
