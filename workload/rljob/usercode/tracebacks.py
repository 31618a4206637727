"""Finds the line of a user's code where it raised or hung."""

import os
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable

Frame = tuple[str, int, str]
"""A stack frame's file, line number and function name."""

# Prefixes of file names that are not the user's. The last matches pseudo-files such as <string>.
_LIBRARY_PREFIXES = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<",
)


def is_library_file(file: str) -> bool:
    """Returns whether a file belongs to Python, an installed package or RLJob."""
    return file.startswith(_LIBRARY_PREFIXES)


def format_user_line(innermost_first: Iterable[Frame], folder: str | None) -> str:
    """Returns " at FILE:LINE in FUNCTION" for the frame that is most useful to the user, to append to a message.

    That is the innermost frame in the user's code `folder`, or else the innermost outside any library, or else the
    innermost of all. Frames of this package and of pseudo-files never count, and "" is returned if there are no others.
    """
    frames = [frame for frame in innermost_first if not frame[0].startswith((os.path.dirname(__file__), "<"))]
    if not frames:
        return ""
    folder_frames = [frame for frame in frames if folder and frame[0].startswith(folder + os.sep)]
    if folder_frames:
        file, line, function = folder_frames[0]
        file = os.path.relpath(file, folder)
    else:
        file, line, function = next((frame for frame in frames if not is_library_file(frame[0])), frames[0])
    return f" at {file}:{line} in {function}"


def frames_of_thread(thread: threading.Thread) -> list[Frame]:
    """Returns the frames of a thread of this process, innermost first."""
    innermost = sys._current_frames().get(thread.ident or 0)
    frames = traceback.walk_stack(innermost) if innermost else ()
    return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]


def frames_in_dump(dump: str) -> list[Frame]:
    """Parses the frames out of a faulthandler stack dump."""
    return [(file, int(line), name) for file, line, name in re.findall(r'File "(.*)", line (\d+) in (.*)', dump)]
