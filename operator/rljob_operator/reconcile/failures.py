"""Who is to blame for the end of an attempt, and whether another follows."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from rljob_api import retries
from rljob_api.groups import memory_advice
from rljob_api.launch import Result
from rljob_api.reasons import Reason
from rljob_api.status import AttemptStatus, Ending, Phase, RLJobStatus, plain
from rljob_operator.reconcile.observed import TRIAL_ROLE, ObservedPod

EVICTIONS = (Reason.DISRUPTED, Reason.PREEMPTED)


@dataclass(frozen=True)
class AttemptFailure:
    reason: str
    message: str
    final: bool = False
    free: bool = False
    """It does not count against backoffLimit."""
    pause: int = 0
    """The least number of seconds until the next attempt."""


def blame(own: ObservedPod | None, ray_pods: Sequence[ObservedPod] = ()) -> AttemptFailure | None:
    """`own` is the preflight or driver. Unless it blames the user, its error may only follow from another pod's end."""
    outcome = own.outcome if own else None
    if outcome and outcome.result in (Result.REFUSED, Result.FAILED):
        return AttemptFailure(outcome.reason, outcome.message, final=True)
    if outcome and outcome.result == Result.STOPPED:
        return AttemptFailure(outcome.reason, outcome.message, free=True)
    ended = [pod for pod in (own, *ray_pods) if pod and (pod.exit or pod.deleted or (outcome and pod.ends_by))]
    for pod in ended:
        # The kubelet says so of a pod that it evicts for using more than it asked for. That would happen again.
        said = (pod.disruption or "") + (pod.exit.message if pod.exit else "")
        if pod.disruption is not None and "has larger consumption" in said:
            return AttemptFailure(
                Reason.OUTGREW_NODE, f"The pod {pod.name} was evicted. {memory_advice(pod.role)} {pod.disruption}"
            )
        if pod.disruption is not None:
            return AttemptFailure(
                Reason.DISRUPTED, f"The cluster took the {pod.role} pod {pod.name} away. {pod.disruption}", free=True
            )
    for pod in ended:
        if pod.exit and pod.exit.reason == "OOMKilled":
            return AttemptFailure(
                Reason.OUT_OF_MEMORY, f"The pod {pod.name} ran out of memory. {memory_advice(pod.role)}"
            )
    for pod in ended:
        if not (outcome and pod is own):
            return _pod_lost(pod)
    return AttemptFailure(outcome.reason, outcome.message) if outcome else None


def _pod_lost(pod: ObservedPod) -> AttemptFailure:
    # A pod that is deleted is sent SIGTERM, and then SIGKILL.
    if pod.exit is None or (pod.deleted and pod.exit.code in (None, 0, 137, 143)):
        return AttemptFailure(Reason.POD_DELETED, f"The {pod.role} pod {pod.name} was deleted.")
    last_words = (pod.exit.message.strip().splitlines() or [pod.exit.reason])[-1]
    if pod.role in ("preflight", TRIAL_ROLE) and (
        "No module named 'rljob'" in last_words or pod.exit.reason == "StartError"
    ):
        return AttemptFailure(
            Reason.WRONG_IMAGE,
            f"The image in spec.pod.image cannot run `python -m rljob.driver`: {last_words}",
            final=True,
        )
    code = "" if pod.exit.code is None else f" with code {pod.exit.code}"
    return AttemptFailure(Reason.POD_FAILED, f"The {pod.role} pod {pod.name} ended{code}: {last_words}")


def after_loss(
    status: RLJobStatus, attempt: AttemptStatus, loss: AttemptFailure, backoff_limit: int, now: datetime
) -> RLJobStatus:
    saved_step = status.checkpoint.latest.step if status.checkpoint else 0
    failures = retries.failures_after(attempt.failures, attempt.from_step, saved_step, loss.free)
    if loss.final or failures > backoff_limit:
        tries = "" if loss.final or failures == 1 else f" ({failures} tries failed, which is past spec.backoffLimit.)"
        return status.in_phase(Phase.FAILED, loss.reason, loss.message + tries, now)
    delay = max(retries.delay(0 if loss.free else failures), loss.pause)
    previous = Ending(reason=plain(loss.reason, 63), message=plain(loss.message))
    following = AttemptStatus(
        number=attempt.number + 1,
        edition=attempt.edition,
        failures=failures,
        from_step=saved_step,
        not_before=now + timedelta(seconds=delay),
        previous=previous,
    )
    advanced = saved_step > attempt.from_step
    if loss.reason in EVICTIONS and status.resolved:
        lost_steps = status.step > saved_step
        following = following.but(
            evictions=0 if advanced else attempt.evictions + 1, saves_early=lost_steps or not advanced
        )
    elif not advanced:
        following = following.but(evictions=attempt.evictions, saves_early=attempt.saves_early)
    status = status.with_ending(attempt.number, loss.reason, loss.message, now)
    if status.resolved is None:
        return status.but(attempt=following).in_phase(Phase.PREFLIGHT, loss.reason, loss.message, now)
    return status.but(attempt=following, restarts=status.restarts + 1).in_phase(
        Phase.RESTARTING, loss.reason, loss.message, now
    )
