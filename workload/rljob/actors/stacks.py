"""Takes and summarizes stack dumps, to show where a stalled job is stuck.

A dump is requested by a signal and written by `faulthandler`, so it also works for a process that is blocked in a
collective or holds the GIL.
"""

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

from rljob.usercode.tracebacks import format_user_line, frames_in_dump, frames_of_thread

DUMP_TIMEOUT_SECONDS = 3
# Descriptions of a process. Each follows the process's name in a sentence.
UNRESPONSIVE = "did not answer"
IDLE = "had nothing to do"
_PACKAGE_PREFIX = os.path.dirname(os.path.dirname(__file__)) + os.sep
_EVENT_LOOP_FILE = os.path.join(os.path.dirname(__file__), "in_process.py")


def install_dump_handler() -> str:
    """Makes this process dump its stacks on SIGUSR1, and returns the path of the file that it writes them to."""
    descriptor, path = tempfile.mkstemp(prefix="rljob-stack-")
    faulthandler.register(signal.SIGUSR1, descriptor)
    return path


def dump_process(pid: int, path: str) -> str:
    """Returns the stack dump of a process on this machine, or an empty string if it is gone or does not respond.

    `path` is what `install_dump_handler` returned in that process.
    """
    try:
        os.kill(pid, signal.SIGUSR1)
    except ProcessLookupError:
        return ""
    deadline = time.monotonic() + DUMP_TIMEOUT_SECONDS
    while not os.path.getsize(path) and time.monotonic() < deadline:
        time.sleep(0.05)
    time.sleep(0.1)  # The process may still be writing.
    return Path(path).read_text(errors="replace")


def dump_and_kill_process(pid: int, path: str) -> str:
    dump = dump_process(pid, path)
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    return dump


def dump_threads(threads: Iterable[threading.Thread]) -> str:
    """Returns a stack dump of some threads of this process, in the same format as `dump_process`."""
    return "\n".join(
        f"Thread {thread.name} (most recent call first):\n"
        + "".join(f'  File "{file}", line {line} in {name}\n' for file, line, name in frames_of_thread(thread))
        for thread in threads
    )


def describe_user_code(dump: str) -> str:
    """Like `describe`, but names the innermost line outside rljob on the thread that does the actor's work."""
    for frames in map(frames_in_dump, dump.split("\n\n")):
        if not any(_is_rljob_work(file) for file, _, _ in frames):
            continue
        user_frames = itertools.takewhile(lambda frame: not frame[0].startswith(_PACKAGE_PREFIX), frames)
        position = format_user_line(user_frames, None)
        if position:
            # Shorten the path by the temporary folder that spec.code was unpacked to.
            return "was stuck" + re.sub(r" at \S*/rljob-code-[^/]+/code/", " at ", position)
        break
    return describe(dump)


def describe(dump: str) -> str:
    """Returns a phrase that says where a process was: its innermost line in rljob, `IDLE` or `UNRESPONSIVE`."""
    if not dump:
        return UNRESPONSIVE
    # The main thread is the last in a dump, and is searched first.
    for thread_dump in reversed(dump.split("\n\n")):
        for file, line, function in frames_in_dump(thread_dump):
            if _is_rljob_work(file):
                return f"was stuck at {file.removeprefix(_PACKAGE_PREFIX)}:{line} in {function}"
    return IDLE


def _is_rljob_work(file: str) -> bool:
    """Returns whether a frame's file is part of rljob, other than the event loop that waits for an actor's calls."""
    return file.startswith(_PACKAGE_PREFIX) and file != _EVENT_LOOP_FILE


def summarize(dumps: dict[str, str]) -> str:
    """Groups the named processes by where they were, and returns a sentence for each group.

    Unresponsive processes come first and idle ones last. In between, smaller groups come first, because many processes
    at the same line are usually waiting for the few that are elsewhere.
    """
    names_by_description: dict[str, list[str]] = defaultdict(list)
    for name, dump in dumps.items():
        names_by_description[describe(dump)].append(name)

    def order(description: str) -> tuple[bool, bool, int]:
        return description == IDLE, description != UNRESPONSIVE, len(names_by_description[description])

    sentences = []
    for description in sorted(names_by_description, key=order):
        first, *others = names_by_description[description]
        subject = f"{first} and {len(others)} more" if others else first
        sentences.append(f"{subject} {description}.")
    return " ".join(sentences)
