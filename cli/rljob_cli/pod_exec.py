"""Runs a command in a job's pod over a WebSocket, like `kubectl exec`."""

import contextlib
import json
import re
import ssl
from collections.abc import Iterator
from typing import Any, Self

import websocket
from kubernetes.stream import ws_client

from rljob_api.errors import Failure
from rljob_api.launch import CONTAINER
from rljob_api.reasons import Reason
from rljob_cli.cluster import KubeClient
from rljob_cli.kubeconfig import Headers

# The first byte of each WebSocket message identifies its channel.
STDIN_CHANNEL = b"\x00"
STDOUT_CHANNEL = b"\x01"
STDERR_CHANNEL = b"\x02"
STATUS_CHANNEL = b"\x03"
IDLE_TIMEOUT_SECONDS = 600
PROTOCOL_HEADER = ("Sec-WebSocket-Protocol", "v5.channel.k8s.io,v4.channel.k8s.io")


def _connect(configuration: Any, url: str, headers: Headers) -> websocket.WebSocket:
    """Opens the WebSocket. The library's own function drops every header but the token, including impersonation."""
    tls_options = {
        "cert_reqs": ssl.CERT_REQUIRED if configuration.verify_ssl else ssl.CERT_NONE,
        "ca_certs": configuration.ssl_ca_cert,
        "certfile": configuration.cert_file,
        "keyfile": configuration.key_file,
        "server_hostname": configuration.tls_server_name,
    }
    return websocket.create_connection(
        url,
        timeout=IDLE_TIMEOUT_SECONDS,
        sslopt=tls_options,
        header=[f"{name}: {value}" for name, value in (*headers, PROTOCOL_HEADER)],
        **ws_client.websocket_proxycare({}, configuration, url, None),
    )


class PodExec:
    """A command that is running in a pod, with its standard input and output as streams. Errors raise `Failure`."""

    def __init__(self, cluster: KubeClient, pod: str, command: list[str]) -> None:
        self._pod = pod
        self._stdout = bytearray()
        self._stderr_tail = b""
        self._exit_status: str | None = None
        query = {"container": CONTAINER, "command": command, "stdin": True, "stdout": True, "stderr": True}
        url, headers = cluster.prepare_request("GET", cluster.path("pods", pod, "exec"), query)
        with self._translate_errors():
            self._socket = _connect(cluster.client.configuration, re.sub("^http", "ws", url), headers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(websocket.WebSocketException, OSError):
            self._socket.close(timeout=1)

    def send(self, content: bytes) -> None:
        """Writes to the command's standard input."""
        with self._translate_errors():
            self._socket.send_binary(STDIN_CHANNEL + content)

    def receive(self, size: int) -> bytes:
        """Reads exactly `size` bytes from the command's standard output."""
        while len(self._stdout) < size:
            if not self._read_message():
                raise self._failure()
        content = bytes(self._stdout[:size])
        del self._stdout[:size]
        return content

    def wait(self) -> None:
        """Waits for the command to exit, and raises `Failure` unless it succeeded."""
        while self._read_message():
            pass
        if self._exit_status != "Success":
            raise self._failure()

    def _read_message(self) -> bool:
        """Reads one WebSocket message, and returns whether more can follow."""
        with self._translate_errors():
            opcode, message = self._socket.recv_data()
        if opcode == websocket.ABNF.OPCODE_CLOSE:
            return False
        channel = message[:1]
        if channel == STDOUT_CHANNEL:
            self._stdout += memoryview(message)[1:]
        elif channel == STDERR_CHANNEL:
            self._stderr_tail = (self._stderr_tail + message[1:])[-2000:]
        elif channel == STATUS_CHANNEL and message[1:]:
            status = json.loads(message[1:])
            self._exit_status = status.get("message") or status.get("status")
        return self._exit_status is None

    def _failure(self, default_cause: str = "the connection was closed") -> Failure:
        last_error_line = self._stderr_tail.decode(errors="replace").strip().rpartition("\n")[2]
        cause = last_error_line or self._exit_status or default_cause
        return Failure(Reason.EXEC_FAILED, f"In the pod {self._pod}: {cause}")

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (websocket.WebSocketException, OSError) as error:
            forbidden = getattr(error, "status_code", 0) in (401, 403)
            # websocket-client appends the response's headers and body after this separator.
            cause = "you need permission to exec into pods" if forbidden else str(error).partition(" -+-+- ")[0]
            raise self._failure(cause) from None
