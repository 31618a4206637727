"""The outcome that a preflight or driver reports when it exits."""

import errno
from enum import StrEnum
from typing import Literal, Self

from rljob_api.base import Record
from rljob_api.errors import Failure, Refusal
from rljob_api.reasons import Reason
from rljob_api.status import Phase, Progress, Resolved, plain

# Kubernetes keeps this many bytes of a termination message.
MAX_OUTCOME = 4096
# How every encoded outcome begins, so that it can be recognised in a log or a termination message.
OUTCOME_START = '{"version":1,"result":'


class Result(StrEnum):
    """The way in which a preflight or driver ended."""

    DONE = "Done"
    REFUSED = "Refused"
    """The user's input is invalid, so a retry cannot help."""
    FAILED = "Failed"
    """The run cannot continue, and a retry would fail in the same way."""
    CRASHED = "Crashed"
    """Any other error. Another attempt may succeed."""
    STOPPED = "Stopped"
    """The process was asked to stop before the run was complete."""


class Outcome(Record):
    """The final report of a preflight or driver. In a cluster, it is the container's termination message."""

    version: Literal[1] = 1
    result: Result
    reason: str
    message: str = ""
    pod: str | None = None
    """The name of the pod whose worker was lost or failed, if that ended the attempt."""
    progress: Progress | None = None
    resolved: Resolved | None = None
    last_attempt: int | None = None
    """The highest attempt number that has used the run folder, possibly in an earlier job."""
    storage_bytes: int | None = None
    """The number of bytes that the run needs, if its claim is too small."""

    @classmethod
    def of_error(cls, error: Exception) -> Self:
        """Returns the outcome of a process that ended with this exception."""
        if isinstance(error, Failure):
            if not error.final:
                result = Result.CRASHED
            elif isinstance(error, Refusal):
                result = Result.REFUSED
            else:
                result = Result.FAILED
            return cls(result=result, reason=error.reason, message=error.message, pod=error.pod)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return cls(
                result=Result.CRASHED, reason=Reason.STORAGE_FULL, message=f"{error}. Free some space, or add more."
            )
        return cls(result=Result.CRASHED, reason=Reason.DRIVER_ERROR, message=f"{type(error).__name__}: {error}")

    @property
    def phase(self) -> Phase:
        """The job's phase, if no other attempt follows."""
        return {Result.DONE: Phase.SUCCEEDED, Result.STOPPED: Phase.SUSPENDED}.get(self.result, Phase.FAILED)

    @property
    def exit_code(self) -> int:
        return {Result.DONE: 0, Result.REFUSED: 2}.get(self.result, 1)

    def encode(self) -> bytes:
        """Returns the outcome as JSON, with the message truncated so that it all fits in a termination message."""
        outcome = self.but(message=plain(self.message))
        while True:
            data = outcome.model_dump_json(exclude_none=True).encode()
            if len(data) <= MAX_OUTCOME or not outcome.message:
                return data
            outcome = outcome.but(message=outcome.message[: len(outcome.message) * 3 // 4])
