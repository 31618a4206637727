"""One attempt at a job, from claiming its folder to its last word."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TypeVar

from rljob.driver import ray_node, stacks
from rljob.driver.phases import Phases
from rljob.driver.sync import SyncServer
from rljob.driver.troubles import Troubles
from rljob.driver.workspace import Workspace
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.folder import EXPORT, RunFolder
from rljob.storage.kept_log import KeptLog
from rljob.storage.patience import Patience
from rljob.telemetry import logs
from rljob.telemetry.meters import Meters
from rljob_api import launch as names
from rljob_api.base import seconds
from rljob_api.errors import Failure
from rljob_api.launch import Launch, Outcome, Result
from rljob_api.ports import Ports
from rljob_api.spec import ControlSpec, LanguageSpec, RLJobSpec
from rljob_api.status import Phase, Progress, Resolved

if TYPE_CHECKING:
    from rljob.driver.control.plan import ControlPlan
    from rljob.driver.logbook import Logbook
    from rljob.driver.loop import Job
    from rljob.driver.plan import Plan
    from rljob.sandboxes.broker import Broker

log = logging.getLogger(__name__)
T = TypeVar("T")
LAST_WORDS_SECONDS, TRACKERS_SECONDS = 15, 30


class Attempt:
    def __init__(self, launch: Launch, spec: RLJobSpec, scratch: Path, leave: Callable[[Outcome], NoReturn]) -> None:
        self._launch, self._spec, self._scratch, self._leave = launch, spec, scratch, leave
        self._journal: Logbook | None = None
        self._inquest: Callable[[], tuple[str, str]] = partial(_where_all_stand, dict)
        self._server = SyncServer(_listener(), os.environ.pop(names.SYNC_KEY))
        self._troubles = Troubles(self._server.publish)
        self._folder = RunFolder(launch.folder, launch.uri, Patience(seconds(spec.timeouts.step), self._storage_fails))
        self._phases = Phases(spec, lambda name: self._server.publish(activity=name), self._stalled)

    def run(self) -> NoReturn:
        signal.signal(signal.SIGTERM, self._terminated)
        try:
            self._end(self._train())
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> NoReturn:
        self._end(Outcome.of_error(error))

    def _stalled(self, failure: Failure) -> NoReturn:
        summary, text = self._inquest()
        log.warning("Where each process stood:\n%s", text)
        if self._folder.attempt:
            _within(LAST_WORDS_SECONDS, partial(self._folder.write_stall, text))
        self.fail(Failure(failure.reason, f"{failure.message} {summary}", final=False))

    def _storage_fails(self, trouble: Failure | None) -> None:
        self._phases.progressed()  # The wait has a deadline of its own, which names the cause.
        self._troubles.note("storage", trouble)

    def _terminated(self, *_: object) -> NoReturn:
        # An exception raised here would surface inside whatever call to Ray is under way, as some other error.
        self.fail(Failure("Terminated", "The driver was told to end.", final=False))

    def _train(self) -> Outcome:
        if earlier := finished_before(self._folder, self._spec):
            return earlier
        self._folder.claim(int(os.environ[names.ATTEMPT]))
        meters = Meters()
        if self._launch.base:
            ray_node.seal_local()
        else:
            logs.add(KeptLog(self._folder.place, self._folder.attempt))
            meters.serve(os.environ[names.POD_IP], Ports.of(os.environ).metrics)
            self._join = ray_node.begin_joining(self._spec, os.environ[names.RAY_HEAD], os.environ[names.POD_IP])
        self._phases.start("ReadingInputs")
        expected = Resolved.model_validate_json(os.environ[names.RESOLVED])
        patience = seconds(self._spec.timeouts.startup)
        workspace = Workspace.of(self._launch, self._folder, self._scratch / "files", patience)
        journal, done = (self._run_program if self._spec.entrypoint else self._run_loop)(workspace, expected, meters)
        if done:
            journal.end(Phase.SUCCEEDED, "Completed", "")  # Unlike any other end, this must reach the storage.
            return Outcome(result=Result.DONE, reason="Completed")
        saved = journal.progress.checkpoint
        message = f"Saved after step {saved.latest.step}." if saved else f"Stopped after step {journal.step}."
        return Outcome(result=Result.STOPPED, reason="Stopped", message=message)

    def _run_loop(self, workspace: Workspace, expected: Resolved, meters: Meters) -> tuple["Logbook", bool]:
        # These import Ray. By now the sync answers, and Ray's variables are set.
        from rljob.driver import continuity, inheritance, loop
        from rljob.driver.calls import Calls
        from rljob.driver.journal import Journal

        origin = inheritance.origin_of(self._spec, workspace, self._folder)
        spec = inheritance.complete(self._spec, origin, self._scratch / "inherited")
        plan, make_job = self._read(spec, workspace, expected, origin)
        continuity.require_same_inputs(expected, plan.resolved, spec)
        record = plan.record(self._launch.name)
        meters.expect([each.name for each in spec.environments if each.weight])
        journal = Journal(spec, record, self._folder, self._server.publish, self._phases.progressed, meters.add)
        self._journal = journal
        self._start_ray(spec)
        self._inquest = partial(_where_all_stand, (calls := Calls(self._phases)).stacks)
        job = make_job(self._phases, calls, self._troubles, self._folder)
        return journal, loop.train(job, journal, self._phases, self._server.stop_requested.is_set)

    def _run_program(self, workspace: Workspace, expected: Resolved, meters: Meters) -> tuple["Logbook", bool]:
        from rljob.driver import continuity
        from rljob.driver.program.diary import Diary
        from rljob.driver.program.plan import ProgramPlan
        from rljob.driver.program.running import Program

        spec = self._spec
        assert spec.entrypoint
        plan = ProgramPlan(spec, spec.entrypoint, replace(workspace.bundle(spec), pins=tuple(expected.requirements)))
        continuity.require_same_inputs(expected, plan.resolved, spec)
        record = plan.record(self._launch.name)
        diary = Diary(spec, record, self._folder, self._server.publish, self._phases.progressed, meters.add_reported)
        self._journal = diary
        program = Program(plan, workspace, self._phases, self._lend(spec, workspace))
        self._start_ray(spec)
        self._inquest = program.inquest
        return diary, program.run(diary, self._launch.folder, self._scratch, self._server.stop_requested.is_set)

    def _start_ray(self, spec: RLJobSpec) -> None:
        self._phases.start("StartingRay")
        if self._launch.base:
            ray_node.start_local(spec, self._scratch)
        else:
            self._join()
        signal.signal(signal.SIGTERM, self._terminated)  # Ray has put its own handler in.

    def _lend(self, spec: RLJobSpec, workspace: Workspace) -> "Broker | None":
        from rljob.sandboxes import broker

        callbacks = {"progressed": self._phases.progressed, "on_trouble": partial(self._troubles.note, "sandboxes")}
        return broker.start(spec, workspace.base if workspace.local else None, **callbacks)

    def _read(
        self, spec: LanguageSpec | ControlSpec, workspace: Workspace, expected: Resolved, origin: Checkpoint | None
    ) -> tuple["Plan | ControlPlan", Callable[..., "Job"]]:
        bundle = replace(workspace.bundle(spec), pins=tuple(expected.requirements))
        if isinstance(spec, ControlSpec):
            from rljob.driver.control import job, plan

            own = plan.read(spec, workspace, log.warning, bundle, expected, origin, self._scratch / "probes")
            return own, partial(job.ControlJob, own)
        from rljob.driver.language import LanguageJob, RolloutJob
        from rljob.driver.plan import read

        found, lending = read(spec, workspace, log.warning, bundle, expected, origin), self._lend(spec, workspace)
        return found, partial(RolloutJob if spec.mode == "rollout" else LanguageJob, found, lending)

    def _end(self, outcome: Outcome) -> NoReturn:
        self._phases.close()
        if journal := self._journal:
            outcome = outcome.but(progress=journal.progress)
            if outcome.result != Result.DONE:
                _within(LAST_WORDS_SECONDS, partial(journal.end, outcome.phase, outcome.reason, outcome.message))
            # After a crash another attempt catches the trackers up, and this one's pod may have only seconds left.
            journal.trackers.close(outcome.phase, 5 if outcome.result == Result.CRASHED else TRACKERS_SECONDS)
        self._leave(outcome)


def finished_before(folder: RunFolder, spec: RLJobSpec) -> Outcome | None:
    """The result is in storage before the driver ends, since its pod may be gone before anyone has looked."""
    if not (status := folder.status()) or status.phase != Phase.SUCCEEDED:
        return None
    if spec.entrypoint:  # It may have ended by itself, short of its steps.
        done = (record := folder.record()) is not None and record.spec["steps"] == spec.steps
    else:
        done = status.step == spec.steps and (EXPORT in folder.names() or spec.mode != "train")
    progress = Progress.model_validate(status.to_json())
    return Outcome(result=Result.DONE, reason="Completed", progress=progress) if done else None


def _where_all_stand(of_actors: Callable[[], dict[str, str]]) -> tuple[str, str]:
    """In a few words, and in full."""
    dumps = {"The driver": stacks.ask(*stacks.listen())} | (_within(45, of_actors) or {})
    return stacks.summary(dumps), "".join(f"{name} {stacks.gist(dump)}.\n{dump}\n" for name, dump in dumps.items())


def _within(limit: float, action: Callable[[], T]) -> T | None:
    """For an attempt that is ending. Ray or the storage may be the very thing that hangs."""

    def run() -> None:
        try:
            found.append(action())
        except (OSError, Failure) as error:
            log.warning("The run's folder is left as it is: %s", error)

    found: list[T] = []
    (thread := threading.Thread(target=run, daemon=True)).start()
    thread.join(limit)
    return found[0] if found else None


def _listener() -> socket.socket:
    if descriptor := os.environ.pop(names.SYNC_SOCKET, None):
        listener = socket.socket(fileno=int(descriptor))
        listener.set_inheritable(False)
        return listener
    address, port = os.environ[names.POD_IP], Ports.of(os.environ).sync
    return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
