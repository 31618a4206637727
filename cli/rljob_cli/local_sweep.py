"""`rljob run` for a sweep: each trial is a run in a process of its own, in a folder of the sweep's."""

import hashlib
import json
import shlex
import subprocess
import time
from pathlib import Path

from rljob.storage import ownership, sweeps
from rljob.storage.folder import LOCK, STATUS, SWEEP, RunFolder, as_text
from rljob_api import API_VERSION, KIND
from rljob_api.base import Json
from rljob_api.errors import Failure, Refusal
from rljob_api.manifest import RLSweep
from rljob_api.reasons import Reason
from rljob_api.status import Phase, RLJobStatus, now
from rljob_api.sweep import Candidate, RLSweepStatus, Trial, TrialState
from rljob_cli import folder_lock, local, manifests, run_process, terminal
from rljob_cli.interrupts import Interrupts
from rljob_operator.sweeps.decide import decide, in_sweep_phase


def run(sweep: RLSweep, base: Path, output: Path | None) -> RLSweepStatus:
    path = (output or local.new_folder(sweep.metadata.name)).absolute()
    folder = RunFolder(path, str(path))
    searched = sweep.spec.model_dump(mode="json", include={"template", "parameters"}, exclude_defaults=True)
    search = hashlib.sha256(json.dumps(searched, sort_keys=True).encode()).hexdigest()[:16]
    if (record := sweeps.read(folder)) and record.search != search:
        raise Refusal(
            Reason.INPUT_CHANGED, f"{path} holds a sweep with another template or parameters. Choose another folder."
        )
    if not record:
        if any(name != LOCK and not ownership.is_partial(name) for name in folder.names()):
            raise Refusal(Reason.NOT_A_RUN_FOLDER, f"{path} is not a sweep's folder, and is not empty. Choose another.")
        local.checked(manifests.as_job(sweep), base, None)
    if sweep.spec.template.spec.gpus and sweep.spec.parallel > 1:
        terminal.notice("On one machine, trials that use GPUs run one at a time.")
        sweep = sweep.but(spec=sweep.spec.but(parallel=1))
    folder.check_writable()
    with folder_lock.alone_in(path), Interrupts() as interrupts:
        terminal.say(f"{sweep.spec.trials} trials, {sweep.spec.parallel} at a time\nSweep folder: {path}")
        status = Search(sweep, base, folder, search).run(record.status if record else RLSweepStatus(), interrupts)
    _conclude(status, path)
    if interrupts.count and status.phase == Phase.SUSPENDED:
        raise KeyboardInterrupt
    return status


class Search:
    def __init__(self, sweep: RLSweep, base: Path, folder: RunFolder, search: str) -> None:
        self._sweep, self._base, self._folder, self._search = sweep, base, folder, search
        self._path = Path(folder.uri)
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def run(self, status: RLSweepStatus, interrupts: Interrupts) -> RLSweepStatus:
        while not (interrupts.count or folder_lock.take_request_to_stop(self._path)):
            jobs = {
                trial.job: self._status_of(trial)
                for trial in status.trials
                if trial.job in self._processes or trial.seen
            }
            status = self._keep(status, decide(self._sweep.spec, status, jobs, self._sweep.metadata.name, now()))
            if status.phase != Phase.RUNNING:
                return status
            for trial in status.trials:
                if trial.state == TrialState.RUNNING and trial.job not in self._processes:
                    self._start(trial)
                elif trial.state == TrialState.STOPPING and trial.job in self._processes:
                    folder_lock.ask_to_stop(self._path / trial.job)
            time.sleep(0.3)
        terminal.say("The trials save after their current steps.")
        told = -1
        while running := [each for each in self._processes.values() if each.poll() is None]:
            for process in running if told != (told := max(interrupts.count, 1)) else ():
                process.terminate()
            time.sleep(0.1)
        return self._keep(status, in_sweep_phase(status, Phase.SUSPENDED, Reason.STOPPED, None, now()))

    def _status_of(self, trial: Trial) -> RLJobStatus:
        process = self._processes.get(trial.job)
        code = process.poll() if process else None
        status = RunFolder(self._path / trial.job, "").status() or RLJobStatus()
        if trial.state == TrialState.STOPPING and not process:
            return status.but(phase=Phase.SUSPENDED)
        if code is None:  # It may yet try again, or has yet to be started again.
            return status.but(phase=Phase.RUNNING)
        if code == 0 or (code in (1, 2) and status.phase == Phase.FAILED) or trial.state == TrialState.STOPPING:
            return status if status.finished else status.but(phase=Phase.SUSPENDED)
        last_words = self._log_of(trial).read_text(errors="replace").strip().rpartition("\n")[2].strip()
        return status.but(
            phase=Phase.FAILED, reason=Reason.DRIVER_LOST, message=f"It ended with code {code}. {last_words}"
        )

    def _start(self, trial: Trial) -> None:
        job: Json = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": trial.job}}
        job["spec"] = self._sweep.spec.trial(trial.parameters)
        self._log_of(trial).parent.mkdir(exist_ok=True)
        with self._log_of(trial).open("ab") as log:
            self._processes[trial.job] = run_process.start(job, self._base, self._path / trial.job, log)

    def _log_of(self, trial: Trial) -> Path:
        return self._path / "logs" / f"{trial.job}.log"

    def _keep(self, old: RLSweepStatus, new: RLSweepStatus) -> RLSweepStatus:
        if new != old:
            self._folder.place.write(SWEEP, [as_text(sweeps.SweepRecord(search=self._search, status=new))])
            self._folder.place.write(STATUS, [as_text(new)])
        before = {trial.job: trial.state for trial in old.trials}
        for trial in new.trials:
            if trial.state != before.get(trial.job) and trial.state != TrialState.STOPPING:
                outcome = f"  held-out {_held_out(trial)}" if trial.reward is not None else ""
                line = f"{trial.job}  {trial.state:9}  {_values(trial.parameters)}{outcome}  {trial.message or ''}"
                terminal.say(line.rstrip())
        return new


def _held_out(candidate: Candidate) -> str:
    return f"{candidate.reward:.3f}" + (f" ({candidate.faulted} faulted)" if candidate.faulted else "")


def _values(parameters: dict[str, object]) -> str:
    return ", ".join(f"{path}={json.dumps(value)}" for path, value in parameters.items())


def _conclude(status: RLSweepStatus, path: Path) -> None:
    if status.phase == Phase.SUSPENDED:
        terminal.say(f"To go on, run it again with --output {shlex.quote(str(path))}")
        return
    if not (status.best and status.best.checkpoint):
        raise Failure(Reason(status.reason or Reason.FAILED), status.message or "")
    best = status.best
    terminal.say(f"Succeeded. The best is {best.job}, at {_held_out(best)}, with {_values(best.parameters)}", "green")
    terminal.say(f"Its checkpoint is {status.best.checkpoint.uri}")
