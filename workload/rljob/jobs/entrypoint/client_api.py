"""Answers the program's client, from whichever pod it calls."""

import json
import os
import threading
from collections.abc import Callable
from dataclasses import asdict
from typing import IO

from rljob.jobs.entrypoint.recorder import ClientApiError, EntrypointRecorder
from rljob.runs.phases import PhaseTimer
from rljob.sandboxes.broker import BrokerAddress
from rljob_api import reports
from rljob_api.errors import Failure
from rljob_api.launch import Result
from rljob_api.reasons import Reason
from rljob_api.spec.agents import Egress


class ClientApi:
    def __init__(
        self,
        diary: EntrypointRecorder,
        phases: PhaseTimer,
        stop_requested: Callable[[], bool],
        sandboxes: tuple[BrokerAddress, Egress] | None,
    ) -> None:
        self.diary, self._phases, self._stop_requested, self._sandboxes = diary, phases, stop_requested, sandboxes
        self.lock = threading.Lock()
        self.reported = self._stops_itself = self.told_to_stop = False
        self.verdict: Result | None = None
        """Once the program has been told to end, and has saved. How it then ends makes no difference."""
        self.failure: Failure | None = None
        self._once_saved: Result | None = None
        self._held: tuple[int, IO[bytes], int] | None = None

    def report(self, told: reports.ClientReport) -> reports.ClientInstructions:
        self.diary.add(told)
        self.reported = True
        self._phases.enter(Reason.TRAINING)
        done, stopping = 0 < self.diary.steps <= self.diary.step, self._stop_requested()
        verdict = Result.DONE if done else Result.STOPPED if stopping and not self._stops_itself else None
        if save := told.can_save and self.diary.step > 0 and (done or stopping or self.diary.checkpoint_due()):
            self._once_saved = verdict
        else:
            self.verdict = verdict
        return reports.ClientInstructions(step=self.diary.step, save=save, end=verdict is not None)

    def keep(self, step: int, packed: IO[bytes], size: int) -> None:
        self._phases.enter(Reason.SAVING)
        self.diary.keep(step, packed, size)
        self._phases.enter(Reason.TRAINING)
        self.verdict = self._once_saved

    def exiting(self) -> float:
        """Returns the seconds that the program has for a last save."""
        self._phases.progressed()
        return self.diary.seconds_to_save_at_exit

    def hold(self, step: int, packed: IO[bytes], size: int) -> None:
        """Sets aside a checkpoint made at exit until the exit code is known: a failed state must not be resumed."""
        self._phases.progressed()
        if self._held:
            self._held[1].close()
        self._held = (step, open(os.dup(packed.fileno()), "rb"), size)  # noqa: SIM115 (settle closes it)

    def settle(self, code: int | None) -> None:
        """Stores the checkpoint made at exit, if the program ended well and reported nothing after it."""
        if not self._held:
            return
        step, packed, size = self._held
        self._held = None
        with packed:
            if code == 0 and step == self.diary.step and self.diary.has_unsaved_steps:
                self._phases.enter(Reason.SAVING)
                self.diary.keep(step, packed, size)

    def stop(self) -> bool:
        self._stops_itself, self.told_to_stop = True, self._stop_requested()
        return self.told_to_stop

    def sandboxes(self) -> bytes:
        if not self._sandboxes:
            raise ClientApiError("this job has no sandboxes. Set spec.entrypoint.sandbox, to {} for the defaults.")
        contact, egress = self._sandboxes
        return json.dumps(asdict(contact) | {"egress": egress.to_json()}).encode()
