"""Where a user's code is, and how a call into it fails."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


class UserCodeError(Exception):
    """The user's code raised, hung or crashed. The message reads on from the object's name, and gives the line."""

    def __init__(self, message: str, kind: str) -> None:
        super().__init__(message)
        self.kind = kind


@dataclass(frozen=True)
class CodeLocation:
    """Where a user's code is, on this machine."""

    folder: Path | None = None
    packages: Path | None = None
    """What code.requirements added."""
    base: Path | None = None
    """The working directory, where relative paths start."""
    in_process: bool = False
    """Whether the code runs on this process's main thread, and not in processes of its own."""


class Process(Protocol):
    """One loaded copy of a user's object."""

    alive: bool
    """False once it was killed."""

    async def call(self, method: str, timeout: float, **arguments: Any) -> Any:
        """Calls a method of its adapter, with JSON values. Raises `UserCodeError`."""

    def is_running(self) -> bool: ...

    def has_leaked(self) -> bool: ...

    def kill(self) -> None: ...
