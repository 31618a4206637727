"""The errors that the preflight raises about an environment."""

from dataclasses import dataclass

from rljob.sandboxes.errors import Fault
from rljob.usercode.base import UserCodeError
from rljob_api.errors import Failure, Refusal
from rljob_api.reasons import Reason

# Kinds of error in user code that no reply of the model could have caused or avoided.
UNAVOIDABLE_ERRORS = ("MissingColumn", "Misuse", "NameError", "ModuleNotFoundError", "ImportError", "Timeout", "Crash")


@dataclass(frozen=True)
class EnvironmentLocation:
    """How messages name an environment."""

    name: str
    field: str
    searched: str
    """Where modules were looked for."""

    def refusal(self, reason: Reason, what: str, error: UserCodeError | None = None) -> Refusal:
        where = f" {self.searched}" if error and error.kind == "NoSuchModule" else ""
        return Refusal(reason, f"In environment {self.name}, {what}{error or ''}{where}. ({self.field})")

    def sandbox_failure(self, fault: Fault, task: str = "") -> Failure:
        message = f"In environment {self.name}, {task and f'task {task}, '}{str(fault).rstrip('. ')}. ({self.field})"
        return (
            Failure(Reason.SANDBOX_LOST, message, False)
            if fault.reason == Reason.SANDBOX_LOST
            else Refusal(fault.reason, message)
        )
