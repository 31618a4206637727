"""Runs commands, one at a time: by themselves, in a shell that keeps its state, or as a partner that answers lines."""

import asyncio
import contextlib
import os
import re
import shlex
import shutil
import time
from collections.abc import Callable
from subprocess import PIPE, STDOUT
from typing import IO, Any

from rljob_sandbox import AGENT, WORKSPACE
from rljob_sandbox.output import Output
from rljob_sandbox.processes import Child, Family, account
from rljob_sandbox.wire import MAX_TEXT, Declined

USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
FLOOD_BYTES = 64 * 2**20
TICK_SECONDS = 0.05
Json = dict[str, Any]


class Commands:
    def __init__(self, family: Family, folder: str | None, env: dict[str, str], paused: Callable[[], bool]) -> None:
        """While `paused`, no deadline comes nearer."""
        self._family, self._paused = family, paused
        self.folder = folder or (WORKSPACE if os.getcwd() == "/" else os.getcwd())
        self._env = {name: value for name, value in os.environ.items() if not name.startswith("KUBERNETES_")} | env
        self._env["PATH"] = f"{self._env.get('PATH') or USUAL_PATH}:{AGENT}/bin"
        if not os.access(self._env.get("HOME", ""), os.W_OK):
            self._env["HOME"] = "/tmp" if os.access("/tmp", os.W_OK) else WORKSPACE
        self._partner: _Partner | None = None
        self._stopped = False

    async def run(
        self,
        command: list[str] | str,
        seconds: float,
        limit: int,
        env: dict[str, str] | None = None,
        user: str | int | None = None,
        data: bytes = b"",
    ) -> Json:
        """A string is a line for the image's shell. `data` is its input."""
        before = self._family.members()
        with open(os.memfd_create("input"), "w+b") as given:
            given.write(data)
            given.seek(0)
            arguments = [self._shell(), "-c", command] if isinstance(command, str) else command
            child = self._start(arguments, env, user, stdin=given, stdout=PIPE, stderr=STDOUT)
        assert child.process.stdout
        output = Output(child.process.stdout, limit)
        ended = await self._wait([child.code], seconds, output, set(before))
        return {"code": await child.code, "output": output.text(), "ended": ended}

    async def shell(self, line: str, seconds: float, limit: int, user: str | int | None = None) -> Json:
        """Its folder, variables and functions last until it exits or passes a deadline."""
        mark = os.urandom(8).hex()
        # With `command`, a syntax error does not end a POSIX shell.
        script = f'command eval {shlex.quote(line)} </dev/null 2>&1; echo "{mark} $?" >&2; set +e\n'
        found, result = await self._converse([self._shell()], script, rf"{mark} (\d+)\n", seconds, limit, user)
        return result | ({"code": int(found)} if found else {})

    async def ask(self, command: list[str], line: str, seconds: float, limit: int) -> Json:
        """The command starts at the first line, and answers each with one line on its standard error."""
        found, result = await self._converse(command, f"{line}\n", r"(?m)^(\{.*\})\n", seconds, limit, None)
        return result | {"answer": found}

    async def stop(self) -> None:
        """Ends the command that is running."""
        self._stopped = True

    async def keep(self) -> None:
        """What is running now outlives `sweep`."""
        self._family.kept = set(self._family.members())

    async def sweep(self) -> None:
        await self._family.kill(self._family.kept)
        self._partner = None

    async def _converse(
        self, command: list[str], text: str, pattern: str, seconds: float, limit: int, user: str | int | None
    ) -> tuple[str | None, Json]:
        if not self._partner or self._partner.child.code.done():
            self._partner = _Partner(self._start(command, None, user, stdin=PIPE, stdout=PIPE, stderr=PIPE))
        partner = self._partner
        before = set(self._family.members()) - {partner.child.process.pid}
        answer = partner.tell(text, pattern, limit)
        ended = await self._wait([answer, partner.child.code], seconds, partner.output, before)
        if answer.done() and not ended:
            return answer.result(), {"code": 0, "output": partner.output.text(), "ended": None}
        return None, {"code": await partner.child.code, "output": partner.output.text(), "ended": ended}

    async def _wait(
        self, ends: "list[asyncio.Future[Any]]", seconds: float, output: Output, before: set[int]
    ) -> str | None:
        """Why the command was killed, with all that it had started."""
        self._stopped, self._family.excess, last = False, None, time.monotonic()
        while not (await asyncio.wait(ends, timeout=TICK_SECONDS, return_when=asyncio.FIRST_COMPLETED))[0]:
            seconds -= 0 if self._paused() else time.monotonic() - last
            last = time.monotonic()
            causes = {"stopped": self._stopped, "timeout": seconds <= 0, "output": output.size > FLOOD_BYTES}
            if ended := next((name for name, holds in causes.items() if holds), None):
                await self._family.kill(before)
                return ended
        async with self._family.guarding:
            return self._family.excess

    def _start(self, command: list[str], env: dict[str, str] | None, user: str | int | None, **pipes: Any) -> Child:
        try:
            options, own = account(user)
            return self._family.start(command, env=self._env | own | (env or {}), cwd=self.folder, **options, **pipes)
        except FileNotFoundError as error:
            what = "folder" if error.filename == self.folder else "command"
            raise Declined(f"there is no {what} {error.filename}") from None

    def _shell(self) -> str:
        return shutil.which("bash", path=self._env["PATH"]) or "/bin/sh"


class _Partner:
    """A process that lasts. It is told things on its input, and answers on its standard error."""

    def __init__(self, child: Child) -> None:
        assert child.process.stdin and child.process.stdout and child.process.stderr
        self.child, self._pattern = child, ""
        self._answer: asyncio.Future[str] | None = None
        self._input: IO[bytes] = child.process.stdin
        self._unsent = b""
        os.set_blocking(self._input.fileno(), False)
        self.output = Output(child.process.stdout, 0)
        self._answers = Output(child.process.stderr, 0, self._look)

    def tell(self, text: str, pattern: str, limit: int) -> "asyncio.Future[str]":
        self.output.restart(limit)
        self._answers.restart(MAX_TEXT // 2)
        self._pattern, self._answer = pattern, asyncio.get_running_loop().create_future()
        self._unsent = text.encode(errors="replace")
        asyncio.get_running_loop().add_writer(self._input, self._write)
        return self._answer

    def _write(self) -> None:
        try:
            with contextlib.suppress(BlockingIOError):
                self._unsent = self._unsent[os.write(self._input.fileno(), self._unsent) :]
        except BrokenPipeError:
            self._unsent = b""
        if not self._unsent:
            asyncio.get_running_loop().remove_writer(self._input)

    def _look(self) -> None:
        if self._answer and not self._answer.done() and (found := re.search(self._pattern, self._answers.text())):
            self._answer.set_result(found[1])
