"""Follows a local run's driver, and starts another after a crash."""

import time
from pathlib import Path

from rljob.driver.in_process import InProcessAttemptHost
from rljob.storage.checkpoints import CheckpointStore
from rljob.storage.folder import RunFolder
from rljob_api import retries
from rljob_api.launch import Launch, Outcome, Result
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import Resolved
from rljob_cli import folder_lock, terminal
from rljob_cli.display import Display
from rljob_cli.interrupts import Interrupts
from rljob_cli.supervisor import DriverProcess


class Attempts:
    def __init__(
        self, launch: Launch, resolved: Resolved, folder: RunFolder, display: Display, interrupts: Interrupts
    ) -> None:
        self._launch = launch
        self._resolved = resolved
        self._folder = folder
        self._display = display
        self._interrupts = interrupts
        self._suspended = False

    def run(self, spec: RLJobSpec, in_process: bool) -> Outcome:
        if in_process:  # A crash may have spoilt this process, as a CUDA error does, so no other attempt follows.
            return self._attempt(InProcessAttemptHost)
        failures = 0
        while True:
            from_step = self._saved_step()
            outcome = self._attempt(DriverProcess)
            failures = retries.failures_after(failures, from_step, self._saved_step(), free=False)
            if outcome.result != Result.CRASHED or failures > spec.backoff_limit or self._stopping:
                return outcome
            self._back_off(outcome, failures)
            if self._stopping:
                return outcome

    @property
    def _stopping(self) -> bool:
        return self._suspended or self._interrupts.count > 0

    def _attempt(self, driver_class: type[DriverProcess | InProcessAttemptHost]) -> Outcome:
        running = False
        with driver_class(self._launch, self._resolved, self._folder.last_attempt() + 1) as driver:
            while (outcome := driver.outcome()) is None:
                self._suspended |= folder_lock.take_request_to_stop(Path(self._launch.folder))
                if self._interrupts.count > 1 or (self._stopping and not running):
                    return Outcome(result=Result.STOPPED, reason=Reason.STOPPED, message="Stopped without saving.")
                if report := driver.sync(stop=self._stopping):
                    running = report.running or report.activity in (Reason.LEARNING, Reason.SENDING_WEIGHTS)
                    self._display.update(report.activity, report.progress, self._stopping)
                    self._display.alert([*report.alerts, *filter(None, [report.trouble])])
        self._display.update("", outcome.progress, stopping=False)
        return outcome

    def _back_off(self, outcome: Outcome, failures: int) -> None:
        """Unlike a cluster, this machine has nothing to recover from, so the first try follows at once."""
        delay = retries.delay(failures - 1) if failures > 1 else 0
        terminal.notice(f"{outcome.reason}: {outcome.message} Starting again{f' in {delay}s' if delay else ''}.")
        deadline = time.monotonic() + delay
        while time.monotonic() < deadline and not self._stopping:
            time.sleep(0.1)

    def _saved_step(self) -> int:
        saved = CheckpointStore(self._folder).summary()
        return saved.latest.step if saved else 0
