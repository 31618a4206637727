"""Finds out why an attempt ended, and decides whether another attempt follows."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from rljob_api import retries
from rljob_api.outcome import AttemptResult
from rljob_api.reasons import Reason
from rljob_api.status import AttemptStatus, Explanation, Phase, RLJobStatus, sanitize_text
from rljob_api.worker_groups import memory_advice
from rljob_operator.reconcile.cause import Cause
from rljob_operator.reconcile.observed import EDIT_CHECK_ROLE, ObservedPod

EVICTION_REASONS = (Reason.DISRUPTED, Reason.PREEMPTED)
UNREACHABLE_AFTER_SECONDS = 90


@dataclass(frozen=True)
class AttemptFailure(Cause):
    """The cause of an attempt's end, and how to retry."""

    final: bool = False
    """Whether the job fails without a retry."""
    exempt: bool = False
    """Whether the failure is exempt from spec.backoffLimit."""
    min_delay_seconds: int = 0
    """The minimum wait before the next attempt."""


def diagnose_failure(main_pod: ObservedPod | None, ray_pods: Sequence[ObservedPod] = ()) -> AttemptFailure | None:
    """Returns why the attempt ended, or None if none of these pods has ended.

    `main_pod` is the preflight or driver pod. Its outcome decides if it reports a final error or a requested stop.
    Any other error may only be a symptom of another pod's end, so evictions, OOM kills and lost pods come first.
    """
    outcome = main_pod.outcome if main_pod else None
    if outcome and outcome.result in (AttemptResult.REFUSED, AttemptResult.FAILED):
        return AttemptFailure(Reason(outcome.reason), outcome.message, final=True)
    if outcome and outcome.result == AttemptResult.STOPPED:
        return AttemptFailure(Reason(outcome.reason), outcome.message, exempt=True)
    ended = [pod for pod in (main_pod, *ray_pods) if pod and (pod.exit or pod.deleted or (outcome and pod.ends_by))]
    for pod in ended:
        if pod.disruption is not None:
            return _disruption_failure(pod, pod.disruption)
    for pod in ended:
        if pod.exit and pod.exit.reason == "OOMKilled":
            message = f"The pod {pod.name} ran out of memory. {memory_advice(pod.role)}"
            return AttemptFailure(Reason.OUT_OF_MEMORY, message)
    for pod in ended:
        if not (outcome and pod is main_pod):
            return _pod_failure(pod)
    return AttemptFailure(Reason(outcome.reason), outcome.message) if outcome else None


def unreachable(pod: ObservedPod) -> AttemptFailure:
    """Returns the failure for a driver or download pod that does not answer the operator."""
    message = f"The operator cannot reach {pod.name} on its sync port. Check that no NetworkPolicy blocks it."
    return AttemptFailure(Reason.DRIVER_UNREACHABLE, message)


def _disruption_failure(pod: ObservedPod, disruption: str) -> AttemptFailure:
    """Returns the failure for a pod that was evicted or preempted."""
    # The kubelet says this of a pod that it evicts for using more than it requested. That would recur, so it counts.
    if "has larger consumption" in disruption + (pod.exit.message if pod.exit else ""):
        message = f"The pod {pod.name} was evicted. {memory_advice(pod.role)} {disruption}"
        return AttemptFailure(Reason.OUTGREW_NODE, message)
    message = f"The cluster took the {pod.role} pod {pod.name} away. {disruption}"
    return AttemptFailure(Reason.DISRUPTED, message, exempt=True)


def _pod_failure(pod: ObservedPod) -> AttemptFailure:
    """Returns the failure for a pod that was deleted, or that exited without an outcome."""
    # A deleted pod gets SIGTERM (exit code 143), and then SIGKILL (137).
    if pod.exit is None or (pod.deleted and pod.exit.code in (None, 0, 137, 143)):
        return AttemptFailure(Reason.POD_DELETED, f"The {pod.role} pod {pod.name} was deleted.")
    last_line = (pod.exit.message.strip().splitlines() or [pod.exit.reason])[-1]
    lacks_rljob = "No module named 'rljob'" in last_line or pod.exit.reason == "StartError"
    if pod.role in ("preflight", EDIT_CHECK_ROLE) and lacks_rljob:
        message = f"The image in spec.pod.image cannot run `python -m rljob.driver`: {last_line}"
        return AttemptFailure(Reason.WRONG_IMAGE, message, final=True)
    with_code = "" if pod.exit.code is None else f" with code {pod.exit.code}"
    return AttemptFailure(Reason.POD_FAILED, f"The {pod.role} pod {pod.name} ended{with_code}: {last_line}")


def status_after_failure(
    status: RLJobStatus, attempt: AttemptStatus, failure: AttemptFailure, backoff_limit: int, now: datetime
) -> RLJobStatus:
    """Returns the status with the next attempt scheduled, or in the phase Failed if the job must not be retried."""
    saved_step = status.checkpoint.latest.step if status.checkpoint else 0
    failures = retries.count_failures(attempt.failures, attempt.from_step, saved_step, failure.exempt)
    if failure.final or failures > backoff_limit:
        message = failure.message
        if not failure.final and failures != 1:
            message += f" ({failures} attempts failed, which is more than spec.backoffLimit.)"
        return status.in_phase(Phase.FAILED, failure.reason, message, now)
    delay = max(retries.backoff_seconds(0 if failure.exempt else failures), failure.min_delay_seconds)
    next_attempt = AttemptStatus(
        number=attempt.number + 1,
        edition=attempt.edition,
        failures=failures,
        from_step=saved_step,
        not_before=now + timedelta(seconds=delay),
        previous=to_explanation(failure),
    )
    saved_new_step = saved_step > attempt.from_step
    if failure.reason in EVICTION_REASONS and status.may_train:
        lost_steps = status.step > saved_step
        next_attempt = next_attempt.updated(
            evictions=0 if saved_new_step else attempt.evictions + 1, saves_early=lost_steps or not saved_new_step
        )
    elif not saved_new_step:
        next_attempt = next_attempt.updated(evictions=attempt.evictions, saves_early=attempt.saves_early)
    status = status.with_ended_attempt(attempt.number, failure.reason, failure.message, now).updated(
        attempt=next_attempt
    )
    if not status.may_train:
        return status.in_phase(Phase.PREFLIGHT, failure.reason, failure.message, now)
    return status.updated(restarts=status.restarts + 1).in_phase(Phase.RESTARTING, failure.reason, failure.message, now)


def to_explanation(cause: Cause) -> Explanation:
    """Returns the cause as the status stores it: bounded in length, and without control characters."""
    return Explanation(reason=sanitize_text(cause.reason, 63), message=sanitize_text(cause.message))
