"""The HTTP endpoint at which an agent inside the sandbox reaches the model."""

import asyncio
import contextlib
import http
import socket

from rljob_sandbox import MODEL_PORT
from rljob_sandbox.wire import CallError, Peer

MAX_BODY_BYTES = 16 * 2**20
MAX_CONCURRENT_REQUESTS = 64


class ModelRelay:
    """An HTTP server on localhost that forwards each request to the worker, over the connection the worker opened."""

    def __init__(self, worker: Peer) -> None:
        self._worker = worker
        self._request_slots = asyncio.Semaphore(MAX_CONCURRENT_REQUESTS)
        self._port = 0
        self.pending_requests = 0
        """The number of requests that are waiting for the model."""

    async def listen(self, any_port: bool) -> int:
        """Starts the server unless it is running, and returns its port.

        The port is MODEL_PORT, or a free one if another server has that port or `any_port` is set. `any_port` is for
        sandboxes that share one machine's network, which cannot all have the same port.
        """
        if self._port:
            return self._port
        try:
            listeners = [socket.create_server(("127.0.0.1", 0 if any_port else MODEL_PORT))]
        except OSError:
            listeners = [socket.create_server(("127.0.0.1", 0))]
        self._port = int(listeners[0].getsockname()[1])
        with contextlib.suppress(OSError):  # Some clients try only the first address of localhost, which may be ::1.
            listeners.append(socket.create_server(("::1", self._port), family=socket.AF_INET6))
        self._servers = [await asyncio.start_server(self._handle_connection, sock=listener) for listener in listeners]
        return self._port

    async def _handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError):
            async with self._request_slots:
                try:
                    status, content_type, text = await self._forward_request(reader, writer)
                except (ValueError, CallError) as error:
                    status = 400
                    content_type = "text/plain"
                    text = str(error)
            body = text.encode(errors="replace")
            head = f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}\r\nContent-Type: {content_type}\r\n"
            writer.write(f"{head}Content-Length: {len(body)}\r\nConnection: close\r\n\r\n".encode() + body)
            await writer.drain()

    async def _forward_request(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> tuple[int, str, str]:
        """Reads one HTTP request, and returns the status, content type and body of the worker's response."""
        request_line, *header_lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")
        _, path, _ = request_line.split(" ")
        headers = {}
        for line in header_lines:
            name, _, value = line.partition(":")
            headers[name.lower()] = value.strip().lower()
        if headers.get("expect") == "100-continue":
            writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = await _read_body(reader, headers)
        self.pending_requests += 1
        try:
            status, content_type, text = await self._worker.call("model", body, path=path.partition("?")[0])
        finally:
            self.pending_requests -= 1
        return status, content_type, text


async def _read_body(reader: asyncio.StreamReader, headers: dict[str, str]) -> bytes:
    if headers.get("transfer-encoding") != "chunked":
        size = int(headers.get("content-length", 0))
        _check_body_size(size)
        return await reader.readexactly(size)
    body = b""
    while chunk_size := int((await reader.readline()).partition(b";")[0], 16):
        _check_body_size(len(body) + chunk_size)
        chunk_with_crlf = await reader.readexactly(chunk_size + 2)
        body += chunk_with_crlf[:-2]
    await reader.readline()
    return body


def _check_body_size(size: int) -> None:
    if not 0 <= size <= MAX_BODY_BYTES:
        raise ValueError(f"A request may have at most {MAX_BODY_BYTES // 2**20} MiB.")
