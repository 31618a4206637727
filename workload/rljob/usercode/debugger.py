"""Detects that the process is paused in a debugger, so that timeouts can be suspended."""

import os
import threading

from rljob.usercode.tracebacks import frames_of_thread


def is_paused() -> bool:
    """Returns whether any thread is inside pdb or ipdb, or suspended by the debugger of VS Code or PyCharm."""
    return any(
        os.path.basename(file) == "bdb.py" or function == "do_wait_suspend"
        for thread in threading.enumerate()
        for file, _, function in frames_of_thread(thread)
    )
