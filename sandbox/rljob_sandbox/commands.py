"""Runs a worker's commands, one at a time: as a new process, in a persistent shell, or as a request to a coprocess."""

import asyncio
import contextlib
import ctypes
import os
import re
import shlex
import shutil
import time
from collections.abc import Callable
from subprocess import PIPE, STDOUT
from typing import IO, Any

from rljob_sandbox import AGENT_DIR, WORKSPACE_DIR
from rljob_sandbox.output import OutputBuffer
from rljob_sandbox.processes import ChildProcess, ProcessTree
from rljob_sandbox.users import resolve_user
from rljob_sandbox.wire import MAX_TEXT_BYTES, CallError

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MAX_OUTPUT_BYTES = 64 * 2**20
"""A command that prints more than this is killed."""
POLL_SECONDS = 0.05
MFD_CLOEXEC = 1
Json = dict[str, Any]


class CommandRunner:
    """Implements the helper's calls that run commands. Their parameter names are part of the wire protocol.

    In `run`, `shell` and `ask`, `seconds` is the timeout and `limit` is the number of output bytes to return.
    Each returns a dict with the exit `code`, the `output`, and `ended`, which is None or the reason why the command
    was killed: "timeout", "output", "memory", "processes" or "stopped".
    """

    def __init__(
        self, processes: ProcessTree, folder: str | None, env: dict[str, str], is_paused: Callable[[], bool]
    ) -> None:
        """Time during which `is_paused` returns True does not count towards a command's timeout."""
        self._processes = processes
        self._is_paused = is_paused
        self.folder = folder or (WORKSPACE_DIR if os.getcwd() == "/" else os.getcwd())
        """The working directory of commands."""
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("KUBERNETES_")} | env
        image_path = os.environ.get("PATH") or DEFAULT_PATH
        path = env.get("PATH", "").replace("$PATH", image_path) or image_path
        self.env["PATH"] = f"{path}:{AGENT_DIR}/bin"
        self.env["PWD"] = self.folder
        if not os.access(self.env.get("HOME", ""), os.W_OK):
            self.env["HOME"] = "/tmp" if os.access("/tmp", os.W_OK) else WORKSPACE_DIR
        self._coprocess: _Coprocess | None = None
        self._stop_requested = False

    async def run(
        self,
        command: list[str] | str,
        seconds: float,
        limit: int,
        env: dict[str, str] | None = None,
        user: str | int | None = None,
        data: bytes = b"",
        before_exec: Callable[[], None] | None = None,
        on_start: Callable[[ChildProcess], None] = lambda _: None,
    ) -> Json:
        """Runs a command as a new process, with `data` as its standard input. A string is run by the image's shell.

        The two callbacks are for callers inside the helper. `before_exec` runs in the child.
        """
        existing_pids = set(self._processes.descendants())
        with _memory_file() as stdin:
            stdin.write(data)
            stdin.seek(0)
            arguments = [self._shell_path(), "-c", command] if isinstance(command, str) else command
            child = self._start(arguments, env, user, stdin=stdin, stdout=PIPE, stderr=STDOUT, preexec_fn=before_exec)
        on_start(child)
        assert child.process.stdout
        output = OutputBuffer(child.process.stdout, limit)
        kill_reason = await self._wait(child, [], seconds, output, existing_pids)
        return {"code": await child.exit_code, "output": output.text(), "ended": kill_reason}

    async def shell(self, line: str, seconds: float, limit: int, user: str | int | None = None) -> Json:
        """Runs a line in a persistent shell.

        The shell keeps its working directory, variables and functions until it exits. It is killed together with a
        command that times out or exceeds a limit, and the next call then starts a new one.
        """
        marker = os.urandom(8).hex()
        # With `command`, a syntax error does not end a POSIX shell.
        script = f'command eval {shlex.quote(line)} </dev/null 2>&1; echo "{marker} $?" >&2; set +e\n'
        pattern = rf"{marker} (\d+)\n"
        exit_code, result = await self._request([self._shell_path()], script, pattern, seconds, limit, user)
        if exit_code:
            result["code"] = int(exit_code)
        return result

    async def ask(self, command: list[str], line: str, seconds: float, limit: int) -> Json:
        """Sends a line to a coprocess, and returns its one-line JSON response under the key `answer`.

        The first call starts `command`, which must respond to every line with one line on its standard error.
        """
        answer, result = await self._request(command, f"{line}\n", r"(?m)^(\{.*\})\n", seconds, limit, user=None)
        return result | {"answer": answer}

    async def stop(self) -> None:
        """Kills the command that is running, but not the processes that have detached themselves from it."""
        self._stop_requested = True

    async def keep(self) -> None:
        """Protects the processes that are running now from being killed by `sweep` or for exceeding a limit."""
        self._processes.protected_pids = set(self._processes.descendants())

    async def strays(self) -> int:
        """Returns the number of processes that commands have left running, apart from the shell and kept ones."""
        shell = {self._coprocess.child.process.pid} if self._coprocess else set()
        return len(self._processes.descendants(self._processes.protected_pids).keys() - shell)

    async def sweep(self) -> None:
        """Kills every process that `keep` has not protected."""
        await self._processes.kill(self._processes.protected_pids)
        self._coprocess = None

    async def _request(
        self, command: list[str], text: str, pattern: str, seconds: float, limit: int, user: str | int | None
    ) -> tuple[str | None, Json]:
        """Sends `text` to the coprocess, which is started from `command` if none is running.

        Returns the first group of `pattern` in the response, or None if there was no response, and the call's result.
        """
        if not self._coprocess or self._coprocess.child.exit_code.done():
            self._coprocess = _Coprocess(self._start(command, None, user, stdin=PIPE, stdout=PIPE, stderr=PIPE))
        coprocess = self._coprocess
        existing_pids = set(self._processes.descendants()) - {coprocess.child.process.pid}
        response = coprocess.send(text, pattern, limit)
        kill_reason = await self._wait(coprocess.child, [response], seconds, coprocess.output, existing_pids)
        if response.done() and not kill_reason:
            return response.result(), {"code": 0, "output": coprocess.output.text(), "ended": None}
        return None, {"code": await coprocess.child.exit_code, "output": coprocess.output.text(), "ended": kill_reason}

    async def _wait(
        self,
        child: ChildProcess,
        responses: "list[asyncio.Future[Any]]",
        seconds_left: float,
        output: OutputBuffer,
        existing_pids: set[int],
    ) -> str | None:
        """Waits until `child` exits or one of `responses` is done, or kills it with every process that it started.

        Returns the reason why the command was killed, or None if it was not. `existing_pids` are never killed here.
        """
        futures = [child.exit_code, *responses]
        self._stop_requested = False
        self._processes.exceeded_limit = None
        last_poll = time.monotonic()
        while True:
            done, _ = await asyncio.wait(futures, timeout=POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if done:
                break
            if not self._is_paused():
                seconds_left -= time.monotonic() - last_poll
            last_poll = time.monotonic()
            if kill_reason := self._reason_to_kill(seconds_left, output):
                # An agent that is stopped at its last turn keeps its daemons, as one that exits does.
                daemons = self._processes.descendants([child.process.pid]) if kill_reason == "stopped" else {}
                await self._processes.kill({*existing_pids, *daemons})
                return kill_reason
        async with self._processes.enforcement_lock:
            return self._processes.exceeded_limit

    def _reason_to_kill(self, seconds_left: float, output: OutputBuffer) -> str | None:
        if self._stop_requested:
            return "stopped"
        if seconds_left <= 0:
            return "timeout"
        if output.total_bytes > MAX_OUTPUT_BYTES:
            return "output"
        return None

    def _start(
        self, command: list[str], env: dict[str, str] | None, user: str | int | None, **options: Any
    ) -> ChildProcess:
        try:
            user_options, user_env = resolve_user(user)
            full_env = self.env | user_env | (env or {})
            return self._processes.start(command, env=full_env, cwd=self.folder, **user_options, **options)
        except FileNotFoundError as error:
            missing = "folder" if error.filename == self.folder else "command"
            raise CallError(f"there is no {missing} {error.filename}") from None

    def _shell_path(self) -> str:
        return shutil.which("bash", path=self.env["PATH"]) or "/bin/sh"


class _Coprocess:
    """A long-lived process that reads requests from its standard input and responds on its standard error."""

    def __init__(self, child: ChildProcess) -> None:
        assert child.process.stdin and child.process.stdout and child.process.stderr
        self.child = child
        self._pattern = ""
        self._response: asyncio.Future[str] | None = None
        self._stdin: IO[bytes] = child.process.stdin
        self._unsent = b""
        os.set_blocking(self._stdin.fileno(), False)
        self.output = OutputBuffer(child.process.stdout, limit=0)
        self._stderr = OutputBuffer(child.process.stderr, limit=0, on_data=self._check_for_response)

    def send(self, text: str, pattern: str, limit: int) -> "asyncio.Future[str]":
        """Starts sending a request. The future gets the first group of `pattern` once the response matches it."""
        self.output.reset(limit)
        self._stderr.reset(MAX_TEXT_BYTES // 2)
        self._pattern = pattern
        self._response = asyncio.get_running_loop().create_future()
        self._unsent = text.encode(errors="replace")
        asyncio.get_running_loop().add_writer(self._stdin, self._write)
        return self._response

    def _write(self) -> None:
        try:
            with contextlib.suppress(BlockingIOError):
                written = os.write(self._stdin.fileno(), self._unsent)
                self._unsent = self._unsent[written:]
        except BrokenPipeError:
            self._unsent = b""
        if not self._unsent:
            asyncio.get_running_loop().remove_writer(self._stdin)

    def _check_for_response(self) -> None:
        if not self._response or self._response.done():
            return
        if match := re.search(self._pattern, self._stderr.text()):
            self._response.set_result(match[1])


def _memory_file() -> IO[bytes]:
    """Opens a file that needs no writable folder. conda's builds of Python have no `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"input", MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(descriptor, "w+b")
