"""Where a process stands, also one that is stuck in a collective or holds the interpreter's lock."""

import contextlib
import faulthandler
import itertools
import os
import re
import signal
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from rljob.usercode.tracebacks import frames_in_dump, frames_of_thread, users_line

WAIT_SECONDS = 3
SILENT, IDLE = "did not answer", "had nothing to do"
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_EVENT_LOOP = os.path.join(os.path.dirname(__file__), "in_process.py")


def listen() -> str:
    """Makes this process answer `ask`, and returns the file that it answers in."""
    descriptor, path = tempfile.mkstemp(prefix="rljob-stack-")
    faulthandler.register(signal.SIGUSR1, descriptor)
    return path


def ask(pid: int, path: str) -> str:
    """Run it on that process's machine."""
    try:
        os.kill(pid, signal.SIGUSR1)
    except ProcessLookupError:
        return ""
    deadline = time.monotonic() + WAIT_SECONDS
    while not os.path.getsize(path) and time.monotonic() < deadline:
        time.sleep(0.05)
    time.sleep(0.1)
    return Path(path).read_text(errors="replace")


def ask_and_kill(pid: int, path: str) -> str:
    dump = ask(pid, path)
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    return dump


def of_threads(threads: Iterable[threading.Thread]) -> str:
    """A dump of some threads of this process, in the form that `ask` returns."""
    return "\n".join(
        f"Thread {thread.name} (most recent call first):\n"
        + "".join(f'  File "{file}", line {line} in {name}\n' for file, line, name in frames_of_thread(thread))
        for thread in threads
    )


def users_gist(dump: str) -> str:
    """Of an actor that runs users' code: the innermost line that is not ours, on the thread that does its work."""
    for frames in map(frames_in_dump, dump.split("\n\n")):
        if any(_is_at_work(frame[0]) for frame in frames):
            where = users_line(itertools.takewhile(lambda frame: not frame[0].startswith(_OURS), frames), None)
            return "stood" + re.sub(r" at \S*/rljob-code-[^/]+/code/", " at ", where) if where else gist(dump)
    return gist(dump)


def gist(dump: str) -> str:
    if not dump:
        return SILENT
    # The main thread comes last.
    threads = reversed(dump.split("\n\n"))
    ours = (frame for thread in threads for frame in frames_in_dump(thread) if _is_at_work(frame[0]))
    return next((f"stood at {file.removeprefix(_OURS)}:{line} in {name}" for file, line, name in ours), IDLE)


def _is_at_work(file: str) -> bool:
    """Whether a frame is RLJob's, other than an event loop that waits for calls."""
    return file.startswith(_OURS) and file != _EVENT_LOOP


def summary(dumps: dict[str, str]) -> str:
    """The odd ones come first: the many that stand in one place are waiting for them."""
    alike: dict[str, list[str]] = defaultdict(list)
    for name, dump in dumps.items():
        alike[gist(dump)].append(name)
    places = sorted(alike.items(), key=lambda each: (each[0] == IDLE, each[0] != SILENT, len(each[1])))
    return " ".join(
        f"{names[0]}{f' and {len(names) - 1} more' if names[1:] else ''} {place}." for place, names in places
    )
