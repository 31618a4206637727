"""Answers the program's client, from whichever pod it calls."""

import json
import os
import secrets
import socket
import tempfile
import threading
from collections.abc import Callable, Iterable
from dataclasses import asdict
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import IO, Any

from rljob_api.reasons import Reason

from rljob.jobs.entrypoint.recorder import ClientApiError, EntrypointRecorder
from rljob.runs.phases import PhaseTimer
from rljob.sandboxes.broker import BrokerAddress
from rljob.storage.backend import PIECE_BYTES, Bytes
from rljob_api import reports, sync
from rljob_api.errors import Failure
from rljob_api.launch import Result
from rljob_api.spec.agents import Egress


class ClientApiServer:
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


def serve(desk: ClientApiServer, host: str) -> dict[str, str]:
    """The variables by which a client finds it."""
    server = _Server(desk, host)
    threading.Thread(target=server.serve_forever, name="desk", daemon=True).start()
    address = f"[{host}]" if ":" in host else host
    return {reports.URL: f"http://{address}:{server.server_address[1]}", reports.TOKEN: server.token}


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, desk: ClientApiServer, host: str) -> None:
        self.desk, self.token = desk, secrets.token_hex(32)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, 0), _Call)

    def server_bind(self) -> None:
        """Without the usual look-up of the host's name, which waits for DNS."""
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()


class _Call(BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        if not sync.same_signature(self.headers["Authorization"], f"Bearer {self.server.token}"):
            self._send(b"the token is not this attempt's.", HTTPStatus.UNAUTHORIZED)
            return
        try:
            self._answer(self.server.desk, int(self.headers.get("Content-Length", 0)))
        except (ClientApiError, ValueError) as error:
            self._send(str(error).encode(), HTTPStatus.BAD_REQUEST)
        except Failure as failure:
            self.server.desk.failure = failure
            self._send(failure.message.encode(), HTTPStatus.SERVICE_UNAVAILABLE)

    do_POST = do_PUT = do_GET

    def _answer(self, desk: ClientApiServer, size: int) -> None:
        match self.command, self.path:
            case "POST", reports.REPORT if size <= reports.MAX_BYTES:
                told = reports.ClientReport.model_validate_json(self.rfile.read(size))
                with desk.lock:
                    self._send(desk.report(told).model_dump_json().encode())
            case "PUT", reports.CHECKPOINT | reports.EXIT:
                with tempfile.TemporaryFile() as packed:
                    while left := size - packed.tell():
                        if not packed.write(self.rfile.read(min(left, PIECE_BYTES))):
                            return  # The program has died, and half a checkpoint is none.
                    packed.flush()
                    take = desk.hold if self.path == reports.EXIT else desk.keep
                    with desk.lock:
                        take(int(self.headers[reports.STEP_HEADER]), packed, size)
                        self._send(b"")
            case "GET", reports.CHECKPOINT:
                with desk.lock:
                    step, length, pieces = desk.diary.newest()
                    self._stream(pieces, {"Content-Length": length, reports.STEP_HEADER: step})
            case "GET", reports.EXIT:
                self._send(json.dumps(desk.exiting()).encode())
            case "GET", reports.STOP:
                self._send(json.dumps(desk.stop()).encode())
            case "GET", reports.SANDBOXES:
                self._send(desk.sandboxes())
            case _:
                raise ClientApiError(f"the driver takes no {self.command} {self.path} of {size} bytes.")

    def _send(self, body: bytes, status: HTTPStatus = HTTPStatus.OK) -> None:
        self._stream([body], {"Content-Length": len(body)}, status)

    def _stream(self, pieces: Iterable[Bytes], headers: dict[str, int], status: HTTPStatus = HTTPStatus.OK) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.writelines(pieces)

    def log_message(self, *_: Any) -> None:
        pass
