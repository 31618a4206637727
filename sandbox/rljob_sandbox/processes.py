"""The helper's descendants. Orphans come back to it, so no process escapes by leaving its parent or session."""

import asyncio
import contextlib
import ctypes
import os
import signal
import subprocess
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

PR_SET_DUMPABLE, PR_SET_CHILD_SUBREAPER = 4, 36
MOST_PROCESSES = 1024
GUARD_SECONDS = 0.1


@dataclass(frozen=True)
class Child:
    process: "subprocess.Popen[bytes]"
    code: "asyncio.Future[int]"
    """As a shell gives it: 128 more than the number of a signal."""


class Family:
    def __init__(self) -> None:
        libc = ctypes.CDLL(None)
        libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        libc.prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)  # Commands run as the same user, and may not read or trace this.
        self._children: dict[int, Child] = {}
        self.kept: set[int] = set()
        """What the set-up left running."""
        self.excess: str | None = None
        """Why the guard last killed."""
        self.guarding = asyncio.Lock()
        """Held while it kills, since a command that started meanwhile would be killed too."""
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def start(self, command: list[str], **options: Any) -> Child:
        process = subprocess.Popen(command, start_new_session=True, bufsize=0, **options)
        self._children[process.pid] = child = Child(process, asyncio.get_running_loop().create_future())
        return child

    def members(self, spared: Collection[int] = ()) -> dict[int, int]:
        """With the bytes that each holds, and without the spared and their descendants."""
        children = defaultdict(list)
        for name in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
                if fields[0] != b"Z" or int(fields[17]) > 1:  # A process outlives its first thread.
                    children[int(fields[1])].append((int(name), int(fields[21]) * os.sysconf("SC_PAGESIZE")))
        found, parents = {}, [os.getpid()]
        while parents:
            for pid, size in children.pop(parents.pop(), ()):
                if pid not in spared:
                    found[pid] = size
                    parents.append(pid)
        return found

    async def kill(self, spared: Collection[int] = ()) -> None:
        while victims := self.members(spared):
            # Stopped first, or each that dies would make room for another.
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for pid in victims:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, number)
            await asyncio.sleep(0.005)

    async def guard(self, memory: int | None) -> None:
        """A limit on a user's processes would count those of all pods on the node."""
        while True:
            await asyncio.sleep(GUARD_SECONDS if memory else 5 * GUARD_SECONDS)
            sizes = self.members().values()
            if len(sizes) > MOST_PROCESSES or (memory and sum(sizes) > memory):
                self.excess = "processes" if len(sizes) > MOST_PROCESSES else "memory"
                async with self.guarding:
                    await self.kill(self.kept)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if child := self._children.pop(ended[0], None):
                    child.process.returncode = code = os.waitstatus_to_exitcode(ended[1])
                    child.code.set_result(code if code >= 0 else 128 - code)


def account(user: str | int | None) -> tuple[dict[str, Any], dict[str, str]]:
    """Popen's options and the variables for running as a user of the image."""
    if user is None:
        return {}, {}
    entries = []
    with contextlib.suppress(OSError), open("/etc/passwd", errors="replace") as file:
        entries = [line.split(":") for line in file if line.count(":") >= 6]
    known = next((each for each in entries if str(user) in (each[0], each[2])), None)
    if not (known or str(user).isdigit() or user == "root"):
        raise OSError(f"the image has no user {user}")
    uid, gid = (int(known[2]), int(known[3])) if known else (0, 0) if user == "root" else (int(user), int(user))
    if uid == os.getuid():
        return {}, {}
    return {"user": uid, "group": gid, "extra_groups": []}, {"HOME": known[5], "USER": known[0]} if known else {
        "HOME": "/tmp"
    }
