"""Calls in both directions over one connection. A frame is two lengths, JSON, and perhaps bytes."""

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

from rljob_sandbox import VERSION

HEADER = struct.Struct("!II")
MAX_TEXT, MAX_DATA = 32 * 2**20, 256 * 2**20
GREETING_SECONDS, WELCOME = 30, b"welcome\n"

Methods = Mapping[str, Callable[..., Awaitable[Any]]]
Address = str | tuple[str, int]
"""A Unix socket's path, or a host and a port."""


class Hangup(ConnectionError):
    pass


class Declined(Exception):
    """The other side could not do what it was asked, and says why."""


class Peer:
    """Bytes travel as the argument `data`, or as the whole result."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, welcomed: bool = True) -> None:
        self.methods: Methods = {}
        self._reader, self._writer, self._welcomed = reader, writer, welcomed
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self.ended = asyncio.create_task(self._listen())

    async def call(self, method: str, /, data: bytes | None = None, **arguments: Any) -> Any:
        if self.ended.done():
            raise Hangup("the connection has ended")
        self._waiting[number := next(self._numbers)] = answer = asyncio.get_running_loop().create_future()
        try:
            self._send({"call": number, "method": method, "arguments": arguments}, data)
            return await answer
        finally:
            del self._waiting[number]

    def close(self) -> None:
        self._writer.transport.abort()

    def _send(self, message: dict[str, Any], data: bytes | None = None) -> None:
        text = json.dumps(message | {"data": data is not None}).encode()
        if len(text) > MAX_TEXT or len(data or b"") > MAX_DATA:
            raise Declined(f"at most {MAX_DATA // 2**20} MiB of files and {MAX_TEXT // 2**20} MiB of text can be sent")
        self._writer.write(HEADER.pack(len(text), len(data or b"")) + text + (data or b""))

    async def _listen(self) -> None:
        try:
            with contextlib.suppress(OSError, EOFError, ValueError, KeyError):
                if not self._welcomed and await self._reader.readline() != WELCOME:
                    return
                while True:
                    text_size, data_size = HEADER.unpack(await self._reader.readexactly(HEADER.size))
                    if text_size > MAX_TEXT or data_size > MAX_DATA:
                        return
                    message = json.loads(await self._reader.readexactly(text_size))
                    self._receive(message, await self._reader.readexactly(data_size) if message["data"] else None)
        finally:
            self.close()
            for task in self._answering:
                task.cancel()
            for answer in self._waiting.values():
                if not answer.done():
                    answer.set_exception(Hangup("the connection has ended"))

    def _receive(self, message: dict[str, Any], data: bytes | None) -> None:
        if "call" in message:
            arguments = message["arguments"] | ({} if data is None else {"data": data})
            self._answering.add(
                task := asyncio.create_task(self._answer(message["call"], message["method"], arguments))
            )
            task.add_done_callback(self._answering.discard)
        elif (answer := self._waiting.get(message["answer"])) and not answer.done():
            if "error" in message:
                answer.set_exception(Declined(message["error"]))
            else:
                answer.set_result(message["value"] if data is None else data)

    async def _answer(self, number: int, method: str, arguments: dict[str, Any]) -> None:
        try:
            result = await self.methods[method](**arguments)
            value, data = (None, result) if isinstance(result, bytes) else (result, None)
            self._send({"answer": number, "value": value}, data)
        except Exception as error:  # The caller would else wait for ever.
            named = isinstance(error, Declined | OSError)
            self._send({"answer": number, "error": str(error) if named else f"{type(error).__name__}: {error}"})


def digest_of(token: str) -> str:
    """A listener knows only this, so a pod's manifest holds no secret."""
    return hashlib.sha256(token.encode()).hexdigest()


async def admit(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, name: str, digest: str) -> Peer | None:
    with contextlib.suppress(OSError, ValueError):
        async with asyncio.timeout(GREETING_SECONDS):
            writer.write(f"{name} {VERSION}\n".encode())
            if hmac.compare_digest(digest_of((await reader.readline()).decode().strip()), digest):
                writer.write(WELCOME)
                _keep_alive(writer)
                return Peer(reader, writer)
    writer.close()
    return None


async def dial(address: Address, name: str, token: str, hasty: bool = False) -> Peer:
    """An address may have passed to another pod, so only the listener of that name is shown the token.

    If `hasty`, the first call need not wait for the welcome, and a refusal shows as its Hangup.
    """
    async with asyncio.timeout(GREETING_SECONDS):
        opening = (
            asyncio.open_unix_connection(address) if isinstance(address, str) else asyncio.open_connection(*address)
        )
        reader, writer = await opening
        try:
            if (await reader.readline()).partition(b" ")[0] != name.encode():
                raise Hangup("another listens there")
            writer.write(f"{token}\n".encode())
            if not hasty and await reader.readline() != WELCOME:
                raise Hangup("the token was refused")
        except BaseException:
            writer.close()
            raise
    _keep_alive(writer)
    return Peer(reader, writer, welcomed=not hasty)


def _keep_alive(writer: asyncio.StreamWriter) -> None:
    """A node that falls silent ends its connections within two minutes."""
    if (connection := writer.get_extra_info("socket")).family != socket.AF_UNIX:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, 30),
            (socket.TCP_KEEPINTVL, 10),
            (socket.TCP_USER_TIMEOUT, 120_000),
        ):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
