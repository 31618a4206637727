"""A command in a job's pod, with its input and output as streams."""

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

# The first byte of each message.
INPUT, OUTPUT, ERRORS, RESULT = range(4)
SILENCE_SECONDS = 600
PROTOCOLS = ("Sec-WebSocket-Protocol", "v5.channel.k8s.io,v4.channel.k8s.io")


def _connect(configuration: Any, url: str, headers: Headers) -> websocket.WebSocket:
    """The library's own drops every header but the token, and so any impersonation."""
    tls = {
        "cert_reqs": ssl.CERT_REQUIRED if configuration.verify_ssl else ssl.CERT_NONE,
        "ca_certs": configuration.ssl_ca_cert,
        "certfile": configuration.cert_file,
        "keyfile": configuration.key_file,
        "server_hostname": configuration.tls_server_name,
    }
    return websocket.create_connection(
        url,
        timeout=SILENCE_SECONDS,
        sslopt=tls,
        header=[f"{name}: {value}" for name, value in (*headers, PROTOCOLS)],
        **ws_client.websocket_proxycare({}, configuration, url, None),
    )


class Exec:
    def __init__(self, cluster: KubeClient, pod: str, command: list[str]) -> None:
        self._pod, self._output, self._errors = pod, bytearray(), b""
        self._result: str | None = None
        query = {"container": CONTAINER, "command": command, "stdin": True, "stdout": True, "stderr": True}
        url, headers = cluster.signed("GET", cluster.path("pods", pod, "exec"), query)
        with self._explained():
            self._socket = _connect(cluster.client.configuration, re.sub("^http", "ws", url), headers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(websocket.WebSocketException, OSError):
            self._socket.close(timeout=1)

    def send(self, content: bytes) -> None:
        with self._explained():
            self._socket.send_binary(bytes([INPUT]) + content)

    def receive(self, size: int) -> bytes:
        while len(self._output) < size:
            if not self._take():
                raise self._failure()
        content = bytes(self._output[:size])
        del self._output[:size]
        return content

    def wait(self) -> None:
        """Raises unless the command ends well."""
        while self._take():
            pass
        if self._result != "Success":
            raise self._failure()

    def _take(self) -> bool:
        with self._explained():
            kind, message = self._socket.recv_data()
        if kind == websocket.ABNF.OPCODE_CLOSE:
            return False
        if message[:1] == bytes([OUTPUT]):
            self._output += memoryview(message)[1:]
        elif message[:1] == bytes([ERRORS]):
            self._errors = (self._errors + message[1:])[-2000:]
        elif message[:1] == bytes([RESULT]) and message[1:]:
            ending = json.loads(message[1:])
            self._result = ending.get("message") or ending.get("status")
        return self._result is None

    def _failure(self, otherwise: str = "the connection was closed") -> Failure:
        last_words = self._errors.decode(errors="replace").strip().rpartition("\n")[2]
        return Failure(Reason.EXEC_FAILED, f"In the pod {self._pod}: {last_words or self._result or otherwise}")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (websocket.WebSocketException, OSError) as error:
            denied = getattr(error, "status_code", 0) in (401, 403)
            why = "you need the right to exec into pods" if denied else str(error).partition(" -+-+- ")[0]
            raise self._failure(why) from None
