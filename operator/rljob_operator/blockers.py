"""Classifies the errors from loading a spec or creating its objects as temporary or permanent."""

from dataclasses import dataclass

from rljob_api.errors import Failure, Refusal
from rljob_api.reasons import Reason
from rljob_operator.kube import ApiError
from rljob_operator.reconcile.cause import Cause
from rljob_operator.resources.limits import NamespaceLimits

# Fragments of the API server's messages about a violated LimitRange. The messages do not name the LimitRange.
LIMIT_RANGE_PHRASES = ("must be less than or equal to", "usage per ", "limit to request ratio")


@dataclass
class Blockers:
    """The latest errors that keep one version of a job's spec from running."""

    obstacle: Cause | None = None
    """A temporary error, which the job waits out."""
    rejection: Cause | None = None
    """A permanent error."""

    def record_error(self, error: ApiError | Failure, limits: NamespaceLimits) -> None:
        """Stores the error as the rejection if it is permanent, or else as the obstacle."""
        if isinstance(error, ApiError):
            cause = _explain(error, limits)
            is_permanent = _is_permanent(error, limits)
        else:
            cause = Cause(error.reason, error.message)
            is_permanent = isinstance(error, Refusal)
        if is_permanent:
            self.rejection = cause
        else:
            self.obstacle = cause


def _is_permanent(error: ApiError, limits: NamespaceLimits) -> bool:
    """Returns whether the object itself is invalid. A denial by an admission policy is not, whatever its status."""
    return error.status in (400, 422) and "denied" not in error.message and not _violates_limit_range(error, limits)


def _explain(error: ApiError, limits: NamespaceLimits) -> Cause:
    """Returns the reason and message that the job's status shows for an error of the API server."""
    if _violates_limit_range(error, limits):
        return Cause(
            Reason.FORBIDDEN, f"The LimitRange {', '.join(limits.names)} does not admit the job: {error.message}"
        )
    if _is_permanent(error, limits):
        return Cause(Reason.INVALID_SPEC, f"The job's pod settings make an invalid {error.kind}: {error.message}")
    if error.status == 404 and error.kind == "RayCluster":
        return Cause(
            Reason.KUBERAY_MISSING, "This cluster has no KubeRay. Install its operator, and the job will continue."
        )
    if error.status == 403 or "denied" in error.message:
        return Cause(Reason.FORBIDDEN, error.message)
    return Cause(Reason.API_ERROR, f"The API server cannot take the job's {error.kind}: {error.message}")


def _violates_limit_range(error: ApiError, limits: NamespaceLimits) -> bool:
    return bool(limits.names) and any(phrase in error.message for phrase in LIMIT_RANGE_PHRASES)
