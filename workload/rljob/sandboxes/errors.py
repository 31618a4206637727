"""How work in a sandbox can end early, by who is to blame."""

from rljob_api.reasons import Reason


class Fault(Exception):
    """Not the policy's doing, so the episode gets no reward."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def blames_infrastructure(reason: str) -> bool:
    """Whether a fault of this reason says nothing about the task, the reply or the user's code."""
    return reason in (Reason.SANDBOX_LOST, Reason.SANDBOX_CANNOT_START, Reason.SANDBOX_UNREACHABLE, Reason.NOT_ISOLATED)


class Gone(Fault):
    """The sandbox was taken away, and another may well serve."""

    def __init__(self, message: str) -> None:
        super().__init__(Reason.SANDBOX_LOST, message)


class Died(Exception):
    """What ran in the sandbox has ended it. That is scored, or it would be a way to avoid a low reward."""
