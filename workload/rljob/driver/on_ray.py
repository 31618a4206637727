"""Hosts an attempt in a driver process, whose actors run on Ray."""

import os
import signal
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from rljob import background_loop
from rljob.actors import ray_node
from rljob.actors.base import Runtime
from rljob.driver.attempt import Attempt
from rljob.driver.sync import SyncServer
from rljob.runs.phases import PhaseTimer
from rljob.storage.folder import RunFolder
from rljob.storage.kept_log import KeptLog
from rljob.telemetry import logs
from rljob.telemetry.prometheus import PrometheusMetrics
from rljob_api import launch as names
from rljob_api.launch import Launch, Outcome
from rljob_api.ports import Ports
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import Resolved


class RayAttemptHost:
    """Takes its settings from the variables that the operator, or `rljob run`, has set."""

    in_process = False

    def __init__(self, launch: Launch, spec: RLJobSpec, scratch: Path, leave: Callable[[Outcome], NoReturn]) -> None:
        self.number = int(os.environ[names.ATTEMPT])
        self.expected = Resolved.model_validate_json(os.environ[names.RESOLVED])
        self._is_local = launch.base is not None
        self._spec = spec
        self._scratch = scratch
        self._leave = leave
        self._server = SyncServer(_listener(), os.environ.pop(names.SYNC_KEY))
        self.requests = self._server.requests
        self.saves_early = names.SAVE_EARLY in os.environ
        self._attempt = Attempt(launch, spec, scratch, self)

    def run(self) -> NoReturn:
        signal.signal(signal.SIGTERM, self._terminated)
        self._attempt.run()

    def publish(self, **changes: Any) -> None:
        self._server.publish(**changes)

    def prepare(self, folder: RunFolder, meters: PrometheusMetrics) -> None:
        if self._is_local:
            ray_node.seal_local()
            return
        logs.add(KeptLog(folder.place, folder.attempt))
        meters.serve(os.environ[names.POD_IP], Ports.of(os.environ).metrics)
        self._join = ray_node.begin_joining(self._spec, os.environ[names.RAY_HEAD], os.environ[names.POD_IP])

    def start_runtime(self, spec: RLJobSpec, phases: PhaseTimer) -> Runtime:
        phases.start(Reason.STARTING_RAY)
        from rljob.actors.ray_runtime import RayRuntime  # Ray reads its variables as it is imported.

        if self._is_local:
            ray_node.start_local(spec, self._scratch)
        else:
            self._join()
        signal.signal(signal.SIGTERM, self._terminated)  # Ray has put its own handler in.
        return RayRuntime()

    def leave(self, outcome: Outcome) -> NoReturn:
        self._leave(outcome)

    def _terminated(self, *_: object) -> None:
        # An exception raised here would surface inside whatever call to Ray is under way, as some other error.
        self._attempt.terminate()


def _listener() -> socket.socket:
    if descriptor := os.environ.pop(names.SYNC_SOCKET, None):
        listener = socket.socket(fileno=int(descriptor))
        listener.set_inheritable(False)
        return listener
    return background_loop.listen(os.environ[names.POD_IP], Ports.of(os.environ).sync)
