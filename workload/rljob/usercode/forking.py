"""Runs a user's object in processes of its own, which are killed if it hangs or takes too much memory."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil

from rljob import machine
from rljob.usercode import wire
from rljob.usercode.base import CodeLocation, UserCodeError
from rljob.usercode.tracebacks import frames_in_dump, users_line
from rljob_api.base import Json

MAX_GROWTH_BYTES = 512 * 2**20
MAX_MEMORY_SHARE = 0.5
GUARD_SECONDS = 0.2
FORK_SECONDS = 60
MAIN = "from rljob.usercode.process import main; main()"


class ForkedProcess:
    def __init__(self, connection: socket.socket, dumps: Path, folder: str | None, pid: int = 0) -> None:
        connection.setblocking(False)
        self.connection, self.pid, self.alive = connection, pid, True
        self._dumps, self._folder = dumps, folder
        self._first_size: int | None = None

    async def call(self, method: str, timeout: float, **arguments: Any) -> Any:
        return await self.exchange(wire.pack([method, arguments]), timeout)

    async def exchange(self, request: bytes, timeout: float) -> Any:
        guard = asyncio.create_task(self._guard_memory())
        try:
            async with asyncio.timeout(timeout):
                if request:
                    await asyncio.get_running_loop().sock_sendall(self.connection, request)
                answer = json.loads(await self._read(wire.HEADER.unpack(await self._read(wire.HEADER.size))[0]))
        except TimeoutError:
            self._signal(signal.SIGUSR1)
            raise await self._end(f"did not return within {timeout:g}s, and stood", "Timeout") from None
        except (EOFError, ConnectionError):
            raise await self._end("ended its process, by a crash, an exit or running out of memory", "Crash") from None
        except asyncio.CancelledError:
            self.kill()
            raise
        finally:
            guard.cancel()
        if "error" in answer:
            raise UserCodeError(answer["error"], answer["kind"])
        return answer["value"]

    def is_running(self) -> bool:
        """An idle process says nothing, so anything to read is the end of its connection."""
        try:
            self.connection.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def has_leaked(self) -> bool:
        """The first call may fairly load something large."""
        size = self._size()
        self._first_size = self._first_size or size
        return size > self._first_size + MAX_GROWTH_BYTES

    def _size(self) -> int:
        try:
            return int(psutil.Process(self.pid).memory_info().rss) if self.pid else 0
        except psutil.NoSuchProcess:
            return 0

    async def _guard_memory(self) -> None:
        """Ends a runaway before the kernel ends the whole pod for it."""
        while True:
            await asyncio.sleep(GUARD_SECONDS)
            if self._size() > machine.memory_bytes() * MAX_MEMORY_SHARE:
                self._signal(signal.SIGUSR1)
                await asyncio.sleep(0.05)
                self._signal(signal.SIGKILL)

    def kill(self) -> None:
        """Ends the process, and whatever it started."""
        if self.alive and self.pid:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        self.alive = False
        self.connection.close()
        (self._dumps / str(self.pid)).unlink(missing_ok=True)

    async def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            chunk = await asyncio.get_running_loop().sock_recv(self.connection, min(size - len(data), 2**20))
            if not chunk:
                raise EOFError
            data += chunk
        return bytes(data)

    async def _end(self, what: str, kind: str) -> UserCodeError:
        dump = self._dumps / str(self.pid)
        try:
            for _ in range(20 if kind == "Timeout" else 0):
                written = dump.exists() and dump.stat().st_size
                await asyncio.sleep(0.05)
                if written:
                    break
            where = users_line(frames_in_dump(dump.read_text()), self._folder) if dump.exists() else ""
        finally:
            self.kill()
        return UserCodeError(what + where if where else what.removesuffix(", and stood"), kind)

    def _signal(self, number: int) -> None:
        # Before the dump exists there is no handler, and the signal would only end the process.
        if self.pid and (self._dumps / str(self.pid)).exists():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


class ForkServer:
    """A parent process that imports the object once, and forks a copy for each `start`."""

    def __init__(self, name: str, adapter: str, settings: Json, home: CodeLocation, import_timeout: float) -> None:
        self._start_message = {
            "name": name,
            "adapter": adapter,
            "settings": settings,
            "folder": home.folder,
            "packages": home.packages,
        }
        self._folder, self._base = str(home.folder) if home.folder else None, home.base
        self._import_timeout = import_timeout
        self._dumps = tempfile.TemporaryDirectory(prefix="rljob-stacks-", ignore_cleanup_errors=True)
        self._parent: tuple[subprocess.Popen[bytes], ForkedProcess] | None = None

    def close(self) -> None:
        self._end_parent()
        self._dumps.cleanup()

    async def start(self) -> ForkedProcess:
        if (self._parent is None or self._parent[0].poll() is not None) and not await self._start_parent(preload=True):
            await self._start_parent(preload=False)
        assert self._parent
        ours, theirs = socket.socketpair()
        process = ForkedProcess(ours, Path(self._dumps.name), self._folder)
        with theirs:
            socket.send_fds(self._parent[1].connection, [b"f"], [theirs.fileno()])
        process.pid = await process.exchange(b"", FORK_SECONDS)
        try:
            await process.call("load", self._import_timeout)
        except UserCodeError:
            process.kill()
            raise
        return process

    async def _start_parent(self, preload: bool) -> bool:
        self._end_parent()
        ours, theirs = socket.socketpair()
        with theirs:
            # What the code prints goes to stderr, where it cannot spoil a command's JSON.
            child = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", MAIN, str(theirs.fileno()), self._dumps.name],
                cwd=self._base,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                start_new_session=True,
            )
        self._parent = (child, ForkedProcess(ours, Path(self._dumps.name), self._folder, child.pid))
        try:
            message = wire.pack(self._start_message | {"preload": preload})
            return bool(await self._parent[1].exchange(message, self._import_timeout))
        except BaseException:
            self._end_parent()
            raise

    def _end_parent(self) -> None:
        if self._parent:
            self._parent[1].kill()
            self._parent[0].wait()
            self._parent = None
