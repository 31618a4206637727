"""Runs a user's object in forked subprocesses, which are killed if they hang or use too much memory.

This is the calling side. The subprocesses run `fork_server_main`.
"""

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
from typing import Any, NamedTuple

import psutil

from rljob import machine
from rljob.usercode import wire
from rljob.usercode.base import CodeLocation, UserCodeError, timeout_error
from rljob.usercode.tracebacks import format_user_line, frames_in_dump
from rljob_api.base import Json

# A process whose memory has grown by more than this since its first use is replaced.
MAX_GROWTH_BYTES = 512 * 2**20
# A process that uses more than this fraction of the container's or machine's memory is killed during its call.
MAX_MEMORY_FRACTION = 0.5
MEMORY_POLL_SECONDS = 0.2
FORK_TIMEOUT_SECONDS = 60
DUMP_POLL_SECONDS = 0.05
MAX_DUMP_POLLS = 20
PARENT_SCRIPT = "from rljob.usercode.fork_server_main import main; main()"


class ForkedProcess:
    """A `UserCodeProcess` that is a subprocess, called through a socket. `pid` is 0 until the subprocess reports it."""

    def __init__(self, connection: socket.socket, dump_folder: Path, folder: str | None, pid: int = 0) -> None:
        connection.setblocking(False)
        self.connection = connection
        self.pid = pid
        self.alive = True
        self._dump_folder = dump_folder
        self._folder = folder
        self._baseline_rss: int | None = None

    async def call(self, method: str, timeout: float, **arguments: Any) -> Any:
        return await self.exchange(wire.pack([method, arguments]), timeout)

    async def exchange(self, request: bytes, timeout: float) -> Any:
        """Sends `request`, unless it is empty, and returns the value in the next response.

        Kills the process if it times out or if the caller is cancelled.
        """
        memory_guard = asyncio.create_task(self._guard_memory())
        try:
            async with asyncio.timeout(timeout):
                if request:
                    await asyncio.get_running_loop().sock_sendall(self.connection, request)
                (size,) = wire.HEADER.unpack(await self._read(wire.HEADER.size))
                response = json.loads(await self._read(size))
        except TimeoutError:
            self._signal(signal.SIGUSR1)  # Requests a stack dump.
            user_line = await self._read_dump_and_kill(wait_for_dump=True)
            raise timeout_error(timeout, user_line) from None
        except (EOFError, ConnectionError):
            user_line = await self._read_dump_and_kill(wait_for_dump=False)
            message = f"ended its process, by a crash, an exit or running out of memory{user_line}"
            raise UserCodeError(message, "Crash") from None
        except asyncio.CancelledError:
            self.kill()
            raise
        finally:
            memory_guard.cancel()
        if "error" in response:
            raise UserCodeError(response["error"], response["kind"])
        return response["value"]

    def is_running(self) -> bool:
        """Returns whether an idle process is running. An idle process sends nothing, so a readable socket means EOF."""
        try:
            self.connection.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def has_leaked(self) -> bool:
        """Returns whether memory has grown by over `MAX_GROWTH_BYTES` since the end of the process's first use.

        The first use does not count, because it may load a model or a dataset.
        """
        rss = self._rss_bytes()
        self._baseline_rss = self._baseline_rss or rss
        return rss > self._baseline_rss + MAX_GROWTH_BYTES

    def kill(self) -> None:
        """Kills the process and its whole process group."""
        if self.alive and self.pid:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        self.alive = False
        self.connection.close()
        self._dump_file.unlink(missing_ok=True)

    @property
    def _dump_file(self) -> Path:
        return self._dump_folder / str(self.pid)

    def _rss_bytes(self) -> int:
        try:
            return int(psutil.Process(self.pid).memory_info().rss) if self.pid else 0
        except psutil.NoSuchProcess:
            return 0

    async def _guard_memory(self) -> None:
        """Kills the process if it uses too much memory, before the kernel's OOM killer takes down the whole pod."""
        while True:
            await asyncio.sleep(MEMORY_POLL_SECONDS)
            if self._rss_bytes() > machine.memory_bytes() * MAX_MEMORY_FRACTION:
                self._signal(signal.SIGUSR1)
                await asyncio.sleep(DUMP_POLL_SECONDS)
                self._signal(signal.SIGKILL)

    async def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            chunk = await asyncio.get_running_loop().sock_recv(self.connection, min(size - len(data), 2**20))
            if not chunk:
                raise EOFError
            data += chunk
        return bytes(data)

    async def _read_dump_and_kill(self, *, wait_for_dump: bool) -> str:
        """Returns the user's line from the process's stack dump, or "" if there is none, and kills the process."""
        dump_file = self._dump_file
        try:
            if wait_for_dump:
                await _wait_until_written(dump_file)
            return format_user_line(frames_in_dump(dump_file.read_text()), self._folder) if dump_file.exists() else ""
        finally:
            self.kill()

    def _signal(self, signal_number: int) -> None:
        # Until the dump file exists the process has no handler for SIGUSR1, which would then just terminate it.
        if self.pid and self._dump_file.exists():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)


async def _wait_until_written(dump_file: Path) -> None:
    """Waits, for a limited time, until a stack dump has begun, and then for one more poll so that it can finish."""
    for _ in range(MAX_DUMP_POLLS):
        has_begun = _has_content(dump_file)
        await asyncio.sleep(DUMP_POLL_SECONDS)
        if has_begun:
            return


def _has_content(file: Path) -> bool:
    return file.exists() and file.stat().st_size > 0


class _Parent(NamedTuple):
    """The two handles on a fork server's parent process."""

    popen: subprocess.Popen[bytes]
    process: ForkedProcess


class ForkServer:
    """Manages a parent process that imports the user's object once, and forks a child for each `start`."""

    def __init__(self, name: str, adapter: str, settings: Json, location: CodeLocation, import_timeout: float) -> None:
        self._start_message = {
            "name": name,
            "adapter": adapter,
            "settings": settings,
            "folder": location.folder,
            "packages": location.packages,
        }
        self._folder = str(location.folder) if location.folder else None
        self._working_directory = location.base
        self._import_timeout = import_timeout
        self._dump_folder = tempfile.TemporaryDirectory(prefix="rljob-stacks-", ignore_cleanup_errors=True)
        self._parent: _Parent | None = None

    def close(self) -> None:
        self._kill_parent()
        self._dump_folder.cleanup()

    async def start(self) -> ForkedProcess:
        """Returns a new child process with the user's object loaded. Starts the parent first if it is not running."""
        if self._parent is None or self._parent.popen.poll() is not None:
            is_safe_to_fork = await self._start_parent(preload=True)
            if not is_safe_to_fork:
                await self._start_parent(preload=False)  # Each child then imports the object for itself.
        assert self._parent
        local_end, child_end = socket.socketpair()
        process = ForkedProcess(local_end, Path(self._dump_folder.name), self._folder)
        with child_end:
            socket.send_fds(self._parent.process.connection, [b"f"], [child_end.fileno()])
        process.pid = await process.exchange(b"", FORK_TIMEOUT_SECONDS)
        try:
            await process.call("load", self._import_timeout)
        except UserCodeError:
            process.kill()
            raise
        return process

    async def _start_parent(self, preload: bool) -> bool:
        """Starts a new parent, which imports the user's object if `preload`. Returns whether it is safe to fork."""
        self._kill_parent()
        local_end, parent_end = socket.socketpair()
        with parent_end:
            # The user's prints go to stderr, where they cannot corrupt the JSON output of a CLI command.
            popen = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", PARENT_SCRIPT, str(parent_end.fileno()), self._dump_folder.name],
                cwd=self._working_directory,
                pass_fds=[parent_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                start_new_session=True,
            )
        self._parent = _Parent(popen, ForkedProcess(local_end, Path(self._dump_folder.name), self._folder, popen.pid))
        try:
            message = wire.pack(self._start_message | {"preload": preload})
            return bool(await self._parent.process.exchange(message, self._import_timeout))
        except BaseException:
            self._kill_parent()
            raise

    def _kill_parent(self) -> None:
        if self._parent:
            self._parent.process.kill()
            self._parent.popen.wait()
            self._parent = None
