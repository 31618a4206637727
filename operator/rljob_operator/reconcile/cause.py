"""The reason and message that explain a job's state, a failure or an Event."""

from dataclasses import dataclass

from rljob_api.reasons import Reason


@dataclass(frozen=True)
class Cause:
    """Why something waits or has failed: a one-word reason for programs, and a message for people."""

    reason: Reason
    message: str
