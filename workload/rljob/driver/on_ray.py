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
from rljob.storage.driver_log import DriverLogHandler
from rljob.storage.folder import RunFolder
from rljob.telemetry import logs
from rljob.telemetry.prometheus import PrometheusMetrics
from rljob_api.launch import ATTEMPT, POD_IP, RAY_HEAD, RESOLVED, SAVE_EARLY, SYNC_KEY, SYNC_SOCKET, Launch
from rljob_api.outcome import Outcome
from rljob_api.ports import Ports
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import Resolved


class RayAttemptHost:
    """The `AttemptHost` of a driver process, configured by environment variables from the operator or `rljob run`."""

    in_process = False

    def __init__(
        self, launch: Launch, spec: RLJobSpec, scratch: Path, exit_with: Callable[[Outcome], NoReturn]
    ) -> None:
        self.number = int(os.environ[ATTEMPT])
        self.expected = Resolved.model_validate_json(os.environ[RESOLVED])
        self._is_local = launch.base is not None
        self._spec = spec
        self._scratch = scratch
        self._exit_with = exit_with
        self._server = SyncServer(_open_sync_socket(), os.environ.pop(SYNC_KEY))
        self.requests = self._server.requests
        self.saves_early = SAVE_EARLY in os.environ
        self._attempt = Attempt(launch, spec, scratch, self)

    def run(self) -> NoReturn:
        signal.signal(signal.SIGTERM, self._on_sigterm)
        self._attempt.run()

    def publish(self, **changes: Any) -> None:
        self._server.publish(**changes)

    def prepare(self, folder: RunFolder, metrics: PrometheusMetrics) -> None:
        if self._is_local:
            ray_node.restrict_local_access()
            return
        logs.add_handler(DriverLogHandler(folder.backend, folder.attempt))
        metrics.serve(os.environ[POD_IP], Ports.from_env(os.environ).metrics)
        self._connect_to_ray = ray_node.start_joining(self._spec, os.environ[RAY_HEAD], os.environ[POD_IP])

    def start_runtime(self, spec: RLJobSpec, phases: PhaseTimer) -> Runtime:
        phases.enter_startup(Reason.STARTING_RAY)
        from rljob.actors.ray_runtime import RayRuntime  # Ray reads its environment variables on import.

        if self._is_local:
            ray_node.start_local(spec, self._scratch)
        else:
            self._connect_to_ray()
        signal.signal(signal.SIGTERM, self._on_sigterm)  # Ray has installed its own handler.
        return RayRuntime()

    def exit(self, outcome: Outcome) -> NoReturn:
        self._exit_with(outcome)

    def _on_sigterm(self, *_: object) -> None:
        # An exception raised here would surface inside whatever call to Ray is under way, as some other error.
        self._attempt.terminate()


def _open_sync_socket() -> socket.socket:
    """Returns the sync server's socket: the one that `rljob run` has passed down, or a new one on the pod's IP."""
    if descriptor := os.environ.pop(SYNC_SOCKET, None):
        listener = socket.socket(fileno=int(descriptor))
        listener.set_inheritable(False)
        return listener
    return background_loop.listen(os.environ[POD_IP], Ports.from_env(os.environ).sync)
