"""The errors that the preflight raises about an environment."""

from dataclasses import dataclass

from rljob.sandboxes.errors import Fault
from rljob.usercode.base import UserCodeError
from rljob_api.errors import Failure, Refusal
from rljob_api.reasons import Reason

# Kinds of error in user code that the preflight blames on the code, and not on the reply that it passed in. If every
# probe fails with one of these, the job is refused.
UNAVOIDABLE_ERRORS = ("MissingColumn", "Misuse", "NameError", "ModuleNotFoundError", "ImportError", "Timeout", "Crash")


@dataclass(frozen=True)
class EnvironmentLocation:
    """Identifies an environment in error messages, and builds those messages."""

    name: str
    field: str
    """The environment's path in the spec."""
    search_hint: str
    """The text that tells the user where modules were searched for. It is added when a module is not found."""

    def refusal(self, reason: Reason, problem: str, error: UserCodeError | None = None) -> Refusal:
        """Returns a `Refusal` whose message has `problem`, followed directly by `error`."""
        hint = f" {self.search_hint}" if error and error.kind == "NoSuchModule" else ""
        return Refusal(reason, f"In environment {self.name}, {problem}{error or ''}{hint}. ({self.field})")

    def sandbox_failure(self, fault: Fault, task: str = "") -> Failure:
        """Converts a sandbox's fault to a `Refusal`, or to a `Failure` that is retried if the sandbox was only lost."""
        task_prefix = f"task {task}, " if task else ""
        message = f"In environment {self.name}, {task_prefix}{str(fault).rstrip('. ')}. ({self.field})"
        if fault.reason == Reason.SANDBOX_LOST:
            return Failure(Reason.SANDBOX_LOST, message, final=False)
        return Refusal(fault.reason, message)
