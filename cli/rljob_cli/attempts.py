"""Runs the attempts of a local job."""

import time
from pathlib import Path

from rljob.driver.in_process import InProcessAttemptHost
from rljob.storage.checkpoints import CheckpointStore
from rljob.storage.folder import RunFolder
from rljob_api import retries
from rljob_api.launch import Launch
from rljob_api.outcome import AttemptResult, Outcome
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import Resolved
from rljob_cli import folder_lock, terminal
from rljob_cli.display import ProgressDisplay
from rljob_cli.driver_process import DriverProcess
from rljob_cli.interrupts import InterruptCounter


class LocalAttemptRunner:
    """Starts a driver, shows its progress, passes on requests to stop, and starts a new driver after a crash."""

    def __init__(
        self,
        launch: Launch,
        resolved: Resolved,
        folder: RunFolder,
        display: ProgressDisplay,
        interrupts: InterruptCounter,
    ) -> None:
        self._launch = launch
        self._resolved = resolved
        self._folder = folder
        self._display = display
        self._interrupts = interrupts
        self._suspended = False

    def run(self, spec: RLJobSpec, in_process: bool) -> Outcome:
        """Runs attempts until one ends without crashing, `spec.backoffLimit` is exceeded or a stop is requested.

        Returns the outcome of the last attempt.
        """
        if in_process:  # There are no retries, because a crash such as a CUDA error can leave this process unusable.
            return self._run_attempt(InProcessAttemptHost)
        failures = 0
        while True:
            from_step = self._saved_step()
            outcome = self._run_attempt(DriverProcess)
            failures = retries.count_failures(failures, from_step, self._saved_step(), free=False)
            if outcome.result != AttemptResult.CRASHED or failures > spec.backoff_limit or self._stopping:
                return outcome
            self._back_off(outcome, failures)
            if self._stopping:
                return outcome

    @property
    def _stopping(self) -> bool:
        return self._suspended or self._interrupts.count > 0

    def _run_attempt(self, driver_class: type[DriverProcess | InProcessAttemptHost]) -> Outcome:
        """Runs one attempt, and returns its outcome.

        A request to stop ends the attempt without saving if training has not begun, and so does a second interrupt.
        """
        training = False
        with driver_class(self._launch, self._resolved, self._folder.last_attempt() + 1) as driver:
            while (outcome := driver.outcome()) is None:
                if folder_lock.consume_stop_request(Path(self._launch.folder)):
                    self._suspended = True
                if self._interrupts.count > 1 or (self._stopping and not training):
                    return Outcome(
                        result=AttemptResult.STOPPED, reason=Reason.STOPPED, message="Stopped without saving."
                    )
                if report := driver.sync(stop=self._stopping):
                    training = report.running or report.activity in (Reason.LEARNING, Reason.SENDING_WEIGHTS)
                    self._display.update(report.activity, report.progress, stopping=self._stopping)
                    alerts = [*report.alerts, report.trouble] if report.trouble else report.alerts
                    self._display.show_alerts(alerts)
        self._display.update("", outcome.progress, stopping=False)
        return outcome

    def _back_off(self, outcome: Outcome, failures: int) -> None:
        """Waits before the next attempt. The first retry is immediate, since no cluster needs time to recover."""
        delay = retries.backoff_seconds(failures - 1) if failures > 1 else 0
        terminal.notice(f"{outcome.reason}: {outcome.message} Starting again{f' in {delay}s' if delay else ''}.")
        deadline = time.monotonic() + delay
        while time.monotonic() < deadline and not self._stopping:
            time.sleep(0.1)

    def _saved_step(self) -> int:
        """Returns the step of the latest checkpoint, or 0 if there is none."""
        checkpoints = CheckpointStore(self._folder).summary()
        return checkpoints.latest.step if checkpoints else 0
