"""Finds the line of a user's code where it raised or hung."""

import os
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable

_NOT_THE_USERS = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<",
)


def is_library_file(file: str) -> bool:
    """Whether it belongs to Python, an installed package or RLJob."""
    return file.startswith(_NOT_THE_USERS)


def users_line(innermost_first: Iterable[tuple[str, int, str]], folder: str | None) -> str:
    """As ' at file:line in function', or nothing if there is no frame outside RLJob's own."""
    frames = [frame for frame in innermost_first if not frame[0].startswith((os.path.dirname(__file__), "<"))]
    own = [frame for frame in frames if folder and frame[0].startswith(folder + os.sep)]
    for file, line, function in own or [frame for frame in frames if not is_library_file(frame[0])] or frames:
        return f" at {os.path.relpath(file, folder) if own else file}:{line} in {function}"
    return ""


def frames_of_thread(thread: threading.Thread) -> list[tuple[str, int, str]]:
    """The frames of a thread of this process, innermost first."""
    innermost = sys._current_frames().get(thread.ident or 0)
    frames = traceback.walk_stack(innermost) if innermost else ()
    return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]


def frames_in_dump(dump: str) -> list[tuple[str, int, str]]:
    """Reads what faulthandler writes."""
    return [(file, int(line), name) for file, line, name in re.findall(r'File "(.*)", line (\d+) in (.*)', dump)]
