"""The subprocess side of `ForkServer`: a parent that imports the user's code once, and forks a child on each request.

A fork takes only milliseconds, so every call in flight can have its own process.
"""

import contextlib
import ctypes
import faulthandler
import fcntl
import os
import signal
import socket
import stat
import sys
import threading
from pathlib import Path

from rljob.usercode import wire
from rljob.usercode.user_object import UserObject, awaited_frames, make_importable
from rljob_api import redaction

# The prctl option that sets the signal which a process receives when its parent dies.
PR_SET_PDEATHSIG = 1


def main() -> None:
    """Runs the parent process. Its arguments are the control socket's descriptor and the folder for stack dumps."""
    control_descriptor, dump_folder = sys.argv[1:]
    sys.stdout = redaction.RedactingStream(sys.stdout)
    sys.stderr = redaction.RedactingStream(sys.stderr)
    control = socket.socket(fileno=int(control_descriptor))
    control.set_inheritable(False)
    _init_process(Path(dump_folder))
    with control.makefile("rb") as stream:
        start = wire.read(stream)
    make_importable(start["folder"], start["packages"])
    user_object = UserObject(start["name"], start["adapter"], start["settings"], start["folder"])
    control.sendall(user_object.respond(_preload, user_object, start["preload"]))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    while True:
        # A fork request is one byte, together with the socket on which the child is to serve.
        _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not descriptors:
            break
        if os.fork() == 0:
            try:
                control.close()
                os.setsid()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _init_process(Path(dump_folder))
                _serve(user_object, socket.socket(fileno=descriptors[0]))
            finally:
                os._exit(0)
        os.close(descriptors[0])
    os._exit(0)


def _preload(user_object: UserObject, enabled: bool) -> bool:
    """Loads the user's object if `enabled`, and returns whether this process is still safe to fork.

    It is not safe if the import started threads, which children would lack, or opened files or connections, which
    children would share.
    """
    descriptors_before = _stateful_descriptors()
    if enabled:
        user_object.load()
    return threading.active_count() == 1 and _stateful_descriptors() <= descriptors_before


def _stateful_descriptors() -> set[int]:
    """Returns the open file descriptors that children cannot safely share: all but logs and character devices."""
    descriptors = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # The descriptor that listdir itself used is already closed.
            is_log = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND
            if not is_log and not stat.S_ISCHR(os.fstat(descriptor).st_mode):
                descriptors.add(descriptor)
    return descriptors


def _dump_awaited_frames(dump_descriptor: int) -> None:
    """Appends the frames of suspended coroutines to the stack dump, in faulthandler's format."""
    lines = [f'File "{file}", line {line} in {function}\n' for file, line, function in awaited_frames()]
    os.write(dump_descriptor, "".join(lines).encode(errors="replace"))


def _init_process(dump_folder: Path) -> None:
    """Makes this process die with its parent, and dump its stack to `dump_folder`/PID on a crash or on SIGUSR1."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    dump_descriptor = os.open(dump_folder / str(os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    faulthandler.enable(dump_descriptor, all_threads=False)
    faulthandler.unregister(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, lambda *_: _dump_awaited_frames(dump_descriptor))
    faulthandler.register(signal.SIGUSR1, dump_descriptor, all_threads=False, chain=True)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()  # Otherwise every child would draw the same numbers.


def _serve(user_object: UserObject, connection: socket.socket) -> None:
    """Runs a child process: reports its PID, then serves calls until the connection closes."""
    connection.set_inheritable(False)
    connection.sendall(wire.pack({"value": os.getpid()}))
    with connection.makefile("rb") as stream, contextlib.suppress(EOFError):
        while True:
            method, arguments = wire.read(stream)
            connection.sendall(user_object.respond(user_object.call, method, arguments))
