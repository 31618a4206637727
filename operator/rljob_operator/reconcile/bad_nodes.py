"""Keeps status.badNodes, the nodes whose hardware has failed the job, and explains a wait that they cause."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from rljob_api.launch import FORGET_NODES_ANNOTATION
from rljob_api.reasons import Reason
from rljob_api.status import MAX_BAD_NODES, BadNode, RLJobStatus, sanitize_text
from rljob_operator.reconcile.cause import Cause
from rljob_operator.reconcile.context import ReconcileContext
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.failures import AttemptFailure
from rljob_operator.reconcile.observed import ObservedPod

# A node may be repaired, or replaced by one of the same name.
AVOID_FOR = timedelta(days=1)
# So many nodes in a row are blamed without counting against spec.backoffLimit, if no step finishes in between.
EXEMPT_IN_A_ROW = 3
MAX_MESSAGE = 300


def without_forgotten(status: RLJobStatus, request: str | None, now: datetime) -> RLJobStatus:
    """Drops the nodes whose time is up, or all nodes if the annotation that asks for that has a new value."""
    request = request and sanitize_text(request, 63)
    if request and request != status.bad_nodes_forgotten:
        return status.updated(bad_nodes=[], bad_nodes_forgotten=request)
    return status.updated(bad_nodes=[node for node in status.bad_nodes if now < node.until])


def fail_attempt(
    context: ReconcileContext, failure: AttemptFailure, driver: ObservedPod | None, ray_pods: Sequence[ObservedPod]
) -> Decision:
    """Ends the attempt with `failure`, and adds the node that the driver has blamed, if any, to the status.

    The driver names only a pod, so it cannot blame a node that the attempt was not on.
    """
    outcome = driver.outcome if driver else None
    blamed = outcome.pod if outcome and outcome.reason == Reason.BAD_NODE else None
    name = next((pod.node for pod in ray_pods if pod.name == blamed), None)
    if not (outcome and name):
        return context.fail_attempt(failure)
    status = context.status
    recent = status.history[-EXEMPT_IN_A_ROW:]
    in_a_row = sum((ended.reason, ended.step) == (Reason.BAD_NODE, status.step) for ended in recent)
    follows_job = in_a_row == EXEMPT_IN_A_ROW
    others = [node for node in status.bad_nodes if node.name != name]
    entry = BadNode(
        name=name,
        message=sanitize_text(outcome.message, MAX_MESSAGE),
        attempt=context.attempt.number,
        until=context.now + AVOID_FOR,
    )
    message = f"The node {name} is at fault, and the job keeps off it. {outcome.message}"
    if follows_job:
        message += f" The {EXEMPT_IN_A_ROW} attempts before failed so too: the cause may be in the job or in all nodes."
    # Blame that does not lengthen the list could go on for ever.
    is_new = len(others) == len(status.bad_nodes) < MAX_BAD_NODES
    context = replace(context, status=status.updated(bad_nodes=[*others, entry][-MAX_BAD_NODES:]))
    return context.fail_attempt(AttemptFailure(Reason.BAD_NODE, message, exempt=is_new and not follows_job))


def restart_if_forgotten(context: ReconcileContext, ray_pods: Sequence[ObservedPod]) -> Decision | None:
    """Ends an attempt whose pod finds no node while it avoids one that is no longer listed. Its affinity is fixed."""
    listed = {node.name for node in context.status.bad_nodes}
    forgotten = [name for name in _avoided_by_waiting(ray_pods) if name not in listed]
    if not forgotten:
        return None
    message = f"The job no longer keeps off {', '.join(forgotten)}, and starts again."
    return context.fail_attempt(AttemptFailure(Reason.NODES_FORGOTTEN, message, exempt=True))


def explain_wait(problem: Cause | None, ray_pods: Sequence[ObservedPod]) -> Cause | None:
    """Adds the avoided nodes to the scheduler's message, which says only that some node affinity does not match."""
    avoided = _avoided_by_waiting(ray_pods)
    if not (avoided and problem and problem.reason == Reason.UNSCHEDULABLE):
        return problem
    message = (
        f"The job keeps off {', '.join(avoided)} (see status.badNodes), and waits for another node. After a repair: "
        f"kubectl annotate --overwrite rljob JOB {FORGET_NODES_ANNOTATION}=$(date +%s)\n{problem.message}"
    )
    return Cause(problem.reason, message)


def _avoided_by_waiting(ray_pods: Sequence[ObservedPod]) -> list[str]:
    """Returns the nodes that are avoided by a pod for which the scheduler finds no node."""
    waiting = (pod for pod in ray_pods if pod.start_problem and pod.start_problem.reason == Reason.UNSCHEDULABLE)
    return sorted({name for pod in waiting for name in pod.avoided_nodes})
