"""The RPC protocol between a worker and a sandbox's helper or the driver's sandbox broker. Either side can make calls.

In the handshake, the listener sends its name and protocol version, the client sends its token, and the listener
replies with WELCOME. Every later frame has a header with two lengths, a JSON message, and an optional binary payload.
"""

import asyncio
import contextlib
import hashlib
import hmac
import itertools
import json
import socket
import struct
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from rljob_sandbox import PROTOCOL_VERSION

HEADER = struct.Struct("!II")
MAX_TEXT_BYTES = 32 * 2**20
MAX_DATA_BYTES = 256 * 2**20
HANDSHAKE_SECONDS = 30
WELCOME = b"welcome\n"

Methods = Mapping[str, Callable[..., Awaitable[Any]]]
Address = str | tuple[str, int]
"""A Unix socket's path, or a host and a port."""


class ConnectionClosed(ConnectionError):
    """The connection was closed, or its handshake failed."""


class CallError(Exception):
    """A call could not be carried out, although the connection still works. The message gives the cause."""


class Peer:
    """One end of a connection. It calls the other end's methods, and serves the other end's calls from `methods`.

    Arguments and results must be JSON values. Bytes can be sent only as the argument `data` or as the whole result.
    """

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, expect_welcome: bool = False
    ) -> None:
        self.methods: Methods = {}
        self._reader = reader
        self._writer = writer
        self._expect_welcome = expect_welcome
        self._call_ids = itertools.count()
        self._pending_calls: dict[int, asyncio.Future[Any]] = {}
        self._handler_tasks: set[asyncio.Task[None]] = set()
        self.closed = asyncio.create_task(self._receive_loop())
        """A task that finishes when the connection closes."""

    async def call(self, method: str, /, data: bytes | None = None, **arguments: Any) -> Any:
        """Calls a method of the other end, and returns its result. Raises `CallError` or `ConnectionClosed`."""
        if self.closed.done():
            raise ConnectionClosed("the connection has ended")
        call_id = next(self._call_ids)
        response = asyncio.get_running_loop().create_future()
        self._pending_calls[call_id] = response
        try:
            self._send({"call": call_id, "method": method, "arguments": arguments}, data)
            return await response
        finally:
            del self._pending_calls[call_id]

    def close(self) -> None:
        self._writer.transport.abort()

    def _send(self, message: dict[str, Any], data: bytes | None = None) -> None:
        text = json.dumps(message | {"data": data is not None}).encode()
        payload = data or b""
        if len(text) > MAX_TEXT_BYTES or len(payload) > MAX_DATA_BYTES:
            raise CallError(
                f"at most {MAX_DATA_BYTES // 2**20} MiB of files and {MAX_TEXT_BYTES // 2**20} MiB of text can be sent"
            )
        self._writer.write(HEADER.pack(len(text), len(payload)) + text + payload)

    async def _receive_loop(self) -> None:
        """Dispatches frames until the connection closes or a frame is invalid, and then fails all pending calls."""
        try:
            with contextlib.suppress(OSError, EOFError, ValueError, KeyError):
                if self._expect_welcome and await self._reader.readline() != WELCOME:
                    return
                while True:
                    text_size, data_size = HEADER.unpack(await self._reader.readexactly(HEADER.size))
                    if text_size > MAX_TEXT_BYTES or data_size > MAX_DATA_BYTES:
                        return
                    message = json.loads(await self._reader.readexactly(text_size))
                    data = await self._reader.readexactly(data_size) if message["data"] else None
                    self._dispatch(message, data)
        finally:
            self.close()
            for task in self._handler_tasks:
                task.cancel()
            for response in self._pending_calls.values():
                if not response.done():
                    response.set_exception(ConnectionClosed("the connection has ended"))

    def _dispatch(self, message: dict[str, Any], data: bytes | None) -> None:
        """Starts handling an incoming call, or delivers the response to an outgoing one."""
        if "call" in message:
            arguments = message["arguments"] | ({} if data is None else {"data": data})
            task = asyncio.create_task(self._handle_call(message["call"], message["method"], arguments))
            self._handler_tasks.add(task)
            task.add_done_callback(self._handler_tasks.discard)
            return
        response = self._pending_calls.get(message["answer"])
        if not response or response.done():
            return
        if "error" in message:
            response.set_exception(CallError(message["error"]))
        else:
            response.set_result(message["value"] if data is None else data)

    async def _handle_call(self, call_id: int, method: str, arguments: dict[str, Any]) -> None:
        try:
            result = await self.methods[method](**arguments)
            if isinstance(result, bytes):
                self._send({"answer": call_id, "value": None}, data=result)
            else:
                self._send({"answer": call_id, "value": result})
        except Exception as error:  # Every error must be sent back, or the caller would wait forever.
            is_expected = isinstance(error, CallError | OSError)
            self._send({"answer": call_id, "error": str(error) if is_expected else f"{type(error).__name__}: {error}"})


def token_digest(token: str) -> str:
    """Returns the SHA-256 of a token. A listener is given only this digest, so its pod's manifest holds no secret."""
    return hashlib.sha256(token.encode()).hexdigest()


async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, name: str, digest: str) -> Peer | None:
    """Performs the listener's side of the handshake. Returns None unless the client's token matches `digest`."""
    with contextlib.suppress(OSError, ValueError):
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            writer.write(f"{name} {PROTOCOL_VERSION}\n".encode())
            token = (await reader.readline()).decode().strip()
            if hmac.compare_digest(token_digest(token), digest):
                writer.write(WELCOME)
                _enable_keepalive(writer)
                return Peer(reader, writer)
    writer.close()
    return None


async def connect(address: Address, name: str, token: str, pipelined: bool = False) -> Peer:
    """Connects to the listener called `name`, and performs the client's side of the handshake.

    The address may have been reassigned to another pod, so the token is sent only after the name has been checked.
    With `pipelined`, this returns without waiting for WELCOME, and a rejected token makes the first call raise
    `ConnectionClosed`.
    """
    async with asyncio.timeout(HANDSHAKE_SECONDS):
        if isinstance(address, str):
            reader, writer = await asyncio.open_unix_connection(address)
        else:
            reader, writer = await asyncio.open_connection(*address)
        try:
            listener_name = (await reader.readline()).partition(b" ")[0]
            if listener_name != name.encode():
                raise ConnectionClosed("a different server is listening at that address")
            writer.write(f"{token}\n".encode())
            if not pipelined and await reader.readline() != WELCOME:
                raise ConnectionClosed("the token was refused")
        except BaseException:
            writer.close()
            raise
    _enable_keepalive(writer)
    return Peer(reader, writer, expect_welcome=pipelined)


def _enable_keepalive(writer: asyncio.StreamWriter) -> None:
    """Configures a TCP connection to close within two minutes if the other end's node stops responding."""
    connection = writer.get_extra_info("socket")
    if connection.family == socket.AF_UNIX:
        return
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 30),
        (socket.TCP_KEEPINTVL, 10),
        (socket.TCP_USER_TIMEOUT, 120_000),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
