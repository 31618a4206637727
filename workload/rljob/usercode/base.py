"""Types shared by every way of running user code: its location, its errors and the process interface."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


class UserCodeError(Exception):
    """A call into user code raised, hung or crashed.

    The message has no subject, because callers prefix it with the object's name: "raised KeyError: 'x' at mine.py:4 in
    score". `kind` is the class name of the exception that was raised, or "Timeout" or "Crash".
    """

    def __init__(self, message: str, kind: str) -> None:
        super().__init__(message)
        self.kind = kind


def timeout_error(timeout: float, user_line: str) -> UserCodeError:
    """Returns the error for a call that timed out. `user_line` comes from `format_user_line`, and may be empty."""
    message = f"did not return within {timeout:g}s"
    if user_line:
        message += f", and was stuck{user_line}"
    return UserCodeError(message, "Timeout")


@dataclass(frozen=True)
class CodeLocation:
    """The location of a user's code on this machine."""

    folder: Path | None = None
    """The folder that contains the user's modules."""
    packages: Path | None = None
    """The folder into which `code.requirements` were installed."""
    base: Path | None = None
    """The working directory, against which relative paths are resolved."""
    in_process: bool = False
    """Whether the code runs on this process's main thread instead of in subprocesses."""


class UserCodeProcess(Protocol):
    """One loaded instance of a user's object: a subprocess, or its in-process substitute."""

    alive: bool
    """False once `kill` has been called."""

    async def call(self, method: str, timeout: float, **arguments: Any) -> Any:
        """Calls a method of the object's adapter. The arguments and the result are JSON values.

        Raises `UserCodeError` if the call raises, times out or crashes.
        """

    def is_running(self) -> bool:
        """Returns whether an idle process can still take calls."""

    def has_leaked(self) -> bool:
        """Returns whether the process's memory has grown so much that it should be replaced."""

    def kill(self) -> None: ...
