"""Decisions for the stages of an attempt: the preflight, any download of the model, and training."""

import math
from dataclasses import replace

from rljob_api.base import parse_duration
from rljob_api.outcome import AttemptResult
from rljob_api.reasons import Reason
from rljob_api.status import Alert, AttemptStatus, Phase, RLJobStatus
from rljob_api.worker_groups import REPLACEABLE_ROLES, worker_groups
from rljob_operator.reconcile import bad_nodes, download, evictions, queueing
from rljob_operator.reconcile.cause import Cause
from rljob_operator.reconcile.context import ReconcileContext
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.failures import UNREACHABLE_AFTER_SECONDS, AttemptFailure, diagnose_failure, unreachable
from rljob_operator.reconcile.observed import ObservedCluster, ObservedPod

NO_PODS_AFTER_SECONDS = 60


def decide_stage(context: ReconcileContext) -> Decision:
    """Decides for the stage that the job has reached."""
    if context.status.resolved is None:
        return decide_preflight(context)
    return decide_training(context) if context.status.may_train else download.decide_download(context)


def decide_preflight(context: ReconcileContext) -> Decision:
    """Creates the preflight pod, waits for its outcome, and moves on once it has passed."""
    if (pod := context.attempt_pod("preflight")) is None:
        if context.attempt.pod_uid:
            deleted = AttemptFailure(Reason.POD_DELETED, "The preflight pod was deleted.")
            return context.fail_attempt(deleted, needs_live_read=True)
        obstacle = context.observed.obstacle
        return Decision(context.with_waiting_since(obstacle).status_in(Phase.PREFLIGHT, obstacle), create="preflight")
    context = context.with_attempt(pod_uid=pod.uid)
    outcome = pod.outcome
    if outcome and outcome.result == AttemptResult.DONE and outcome.resolved:
        # An earlier job may have used the same run folder, and attempt numbers continue from its last.
        number = max(context.attempt.number, (outcome.last_attempt or 0) + 1)
        attempt = AttemptStatus(number=number, edition=context.attempt.edition, from_step=context.attempt.from_step)
        passed = context.status.updated(resolved=outcome.resolved.updated(image=pod.image_digest), attempt=attempt)
        return decide_stage(replace(context, status=passed, attempt=attempt))
    if outcome and outcome.storage_bytes:
        size = f"{math.ceil(outcome.storage_bytes / 2**30)}Gi"
        context = replace(context, status=context.status.updated(claim_size=size))
    if failure := diagnose_failure(pod):
        return context.fail_attempt(failure)
    # The preflight gets the timeout twice: once to wait for an upload of files, and once for its checks.
    if context.seconds_since(pod.running_since) > 2 * parse_duration(context.spec.timeouts.startup):
        message = "The preflight did not end in time. If it needs longer, raise spec.timeouts.startup."
        return context.fail_attempt(AttemptFailure(Reason.STALLED, message))
    problem = context.why_not_started(pod)
    return Decision(context.with_waiting_since(problem).status_in(Phase.PREFLIGHT, problem))


def decide_training(context: ReconcileContext) -> Decision:
    """Creates the RayCluster and then the driver, tracks the driver's progress, and detects the attempt's end."""
    driver = context.attempt_pod("driver")
    cluster = context.cluster
    ray_pods = context.ray_pods(cluster) if cluster else []
    context = _with_progress(context, driver)

    outcome = driver.outcome if driver else None
    may_be_done = context.status.step == context.spec.steps or context.spec.traits.may_end_early
    if outcome and outcome.result == AttemptResult.DONE and may_be_done:
        return Decision(context.status.in_phase(Phase.SUCCEEDED, Reason.COMPLETED, outcome.message, context.now))
    if decision := evictions.save_if_evicted(context, driver, cluster, ray_pods):
        return decision
    if cluster and (decision := queueing.restart_if_preempted(context, cluster, driver)):
        return decision
    if decision := _fail_if_ended(context, driver, cluster, ray_pods):
        # The watch may report that a preempted cluster's pods are gone before it reports the preemption.
        return replace(decision, needs_live_read=True) if cluster and cluster.queue else decision
    observed = context.observed
    if cluster is None:
        if observed.queue and not observed.obstacle:
            return replace(queueing.wait_in_queue(context, observed.queue), create="cluster")
        cause = observed.obstacle or Cause(Reason.CREATING_CLUSTER, "")
        return Decision(_starting_status(context, cause), create="cluster")
    context = context.with_attempt(cluster_uid=cluster.uid)
    if decision := queueing.fail_if_sandboxes_uncounted(context, cluster):
        return decision
    if cluster.suspended:
        return queueing.wait_in_queue(context, cluster.queue, observed.hints.get(cluster.uid, ""))
    return _decide_admitted(queueing.with_admission(context, cluster), driver, cluster, ray_pods)


def _decide_admitted(
    context: ReconcileContext, driver: ObservedPod | None, cluster: ObservedCluster, ray_pods: list[ObservedPod]
) -> Decision:
    """Decides for an attempt whose RayCluster exists and is allowed to have pods."""
    if driver is None and (decision := bad_nodes.restart_if_forgotten(context, ray_pods)):
        return decision
    problem = bad_nodes.explain_wait(context.why_not_started(*ray_pods, driver), ray_pods)
    if problem is None and cluster.failure:
        problem = Cause(Reason.PODS_REFUSED, cluster.failure)
    if driver and driver.running_since:
        context = context.with_waiting_since(None)
    else:
        wait_cause = problem or context.observed.obstacle
        context = context.with_waiting_since(wait_cause)
        if decision := queueing.release_gpus_if_stuck(context, ray_pods, wait_cause):
            return decision
    if driver is None:
        return _decide_before_driver(context, cluster, ray_pods, problem)
    return _decide_with_driver(context.with_attempt(pod_uid=driver.uid), driver, ray_pods, problem)


def _fail_if_ended(
    context: ReconcileContext, driver: ObservedPod | None, cluster: ObservedCluster | None, ray_pods: list[ObservedPod]
) -> Decision | None:
    """Fails the attempt if its driver, its RayCluster or an essential pod has ended or disappeared."""
    if failure := diagnose_failure(driver, _essential_pods(context, driver, ray_pods)):
        return download.download_again_if_lost(bad_nodes.fail_attempt(context, failure, driver, ray_pods), failure)
    attempt = context.attempt
    if cluster:
        cluster_lost = cluster.deleted or attempt.cluster_uid not in (None, cluster.uid)
    else:
        cluster_lost = bool(attempt.cluster_uid)
    if cluster_lost:
        failure = AttemptFailure(Reason.CLUSTER_DELETED, "The RayCluster was deleted.")
    elif attempt.head_uid and all(pod.uid != attempt.head_uid for pod in ray_pods):
        failure = AttemptFailure(Reason.POD_DELETED, "Ray's head pod is gone.")
    elif attempt.pod_uid and driver is None:
        failure = AttemptFailure(Reason.POD_DELETED, "The driver pod was deleted.")
    else:
        return None
    return context.fail_attempt(failure, needs_live_read=True)


def _essential_pods(
    context: ReconcileContext, driver: ObservedPod | None, ray_pods: list[ObservedPod]
) -> list[ObservedPod]:
    """Returns the Ray pods whose loss would end the attempt, or would explain why it ended.

    Once the job is running, KubeRay recreates the pod of a lost engine or rollout worker, and the driver starts a
    new actor in it. Such a pod counts only if the driver has exited, and either the outcome's `pod` field names it
    or no step has finished since it was lost.
    """
    if context.status.phase != Phase.RUNNING:
        return ray_pods
    outcome = driver.outcome if driver else None
    last_step_time = context.status.last_step_time

    def explains_outcome(pod: ObservedPod) -> bool:
        if not outcome:
            return False
        return pod.name == outcome.pod or bool(pod.ended_at and last_step_time and pod.ended_at >= last_step_time)

    return [pod for pod in ray_pods if pod.role not in REPLACEABLE_ROLES or explains_outcome(pod)]


def _decide_before_driver(
    context: ReconcileContext, cluster: ObservedCluster, ray_pods: list[ObservedPod], problem: Cause | None
) -> Decision:
    """Creates the driver once every Ray pod has a node and its image, so that no driver timeout covers that wait."""
    workers = sum(group.settings.replicas for group in worker_groups(context.spec, context.status.resolved))
    head = next((pod for pod in ray_pods if pod.role == "head" and pod.running_since and pod.address), None)
    ready_pods = [pod for pod in ray_pods if pod.scheduled and not pod.creating_since]
    if head and not problem and len(ready_pods) >= 1 + workers:
        cause = context.observed.obstacle or Cause(Reason.STARTING_DRIVER, "")
        return Decision(_starting_status(context.with_attempt(head_uid=head.uid), cause), create="driver", head=head)
    admission = context.attempt.admission
    waited = context.seconds_since(admission.time if admission else cluster.created)
    if not problem and not ray_pods and waited > NO_PODS_AFTER_SECONDS:
        problem = Cause(
            Reason.KUBERAY_IDLE,
            f"KubeRay has made no pod for the RayCluster {cluster.name}. Is it running, and watching this namespace?",
        )
    return Decision(_starting_status(context, problem or Cause(Reason.WAITING_FOR_PODS, "")))


def _decide_with_driver(
    context: ReconcileContext, driver: ObservedPod, ray_pods: list[ObservedPod], problem: Cause | None
) -> Decision:
    """Builds the status from the driver's report. Fails the attempt if the driver does not start or answer in time."""
    contact = context.observed.contact
    if contact and contact.pod_uid != driver.uid:
        contact = None
    silent_seconds = contact.silent_seconds if contact else 0
    report = contact.report if contact else None
    degraded = _degraded_cause(report.trouble, ray_pods) if report and report.trouble else None
    timeouts = context.spec.timeouts
    silence_timeout = timeouts.step if context.status.phase == Phase.RUNNING else timeouts.startup
    if problem and context.seconds_since(driver.creating_since) > parse_duration(timeouts.startup):
        return context.fail_attempt(AttemptFailure(problem.reason, problem.message))
    if silent_seconds > max(parse_duration(silence_timeout), UNREACHABLE_AFTER_SECONDS):
        return context.fail_attempt(unreachable(driver))
    if silent_seconds > UNREACHABLE_AFTER_SECONDS:
        status = context.status_in(context.status.phase, unreachable(driver))
    elif report and report.running:
        # While the driver waits for a replacement pod, why that pod cannot start is the more useful cause.
        status = context.status_in(Phase.RUNNING, (problem or degraded) if degraded else None)
        alerts = [*report.alerts, report.trouble] if report.trouble else report.alerts
        status = status.with_alerts(alerts, context.now)
    elif report is None and context.status.phase == Phase.RUNNING:
        status = context.status  # The operator has just restarted, and has no report yet.
    else:
        activity = Reason(report.activity) if report else Reason.STARTING_DRIVER
        status = _starting_status(context, problem or degraded or Cause(activity, ""))
    evicted_uids = tuple(pod.uid for pod in ray_pods if pod.ends_by)
    sync_with = driver if driver.running_since and driver.address else None
    return Decision(status, sync_with=sync_with, save_for=evicted_uids)


def _degraded_cause(alert: Alert, ray_pods: list[ObservedPod]) -> Cause:
    """Returns the cause in the driver's alert, or OutOfMemory if the pod that the alert names was OOM-killed.

    The driver knows which pod it has lost, but only Kubernetes knows why.
    """
    failure = diagnose_failure(None, [pod for pod in ray_pods if pod.name == alert.pod])
    if failure and failure.reason == Reason.OUT_OF_MEMORY:
        return Cause(failure.reason, f"{failure.message} It is being replaced.")
    return Cause(Reason(alert.reason), alert.message)


def _starting_status(context: ReconcileContext, cause: Cause) -> RLJobStatus:
    """Returns the status in the phase Starting, or Restarting if an earlier attempt failed.

    A cause without a message is normal progress. During a restart, the status then keeps showing the earlier failure.
    """
    if (previous := context.attempt.previous) is None:
        return context.status_in(Phase.STARTING, cause)
    if not cause.message:
        cause = Cause(Reason(previous.reason), previous.message)
    return context.status_in(Phase.RESTARTING, cause)


def _with_progress(context: ReconcileContext, driver: ObservedPod | None) -> ReconcileContext:
    """Copies the progress from the driver's outcome, or else from its latest report, into the status."""
    if driver is None:
        return context
    outcome = driver.outcome
    contact = context.observed.contact
    if outcome and outcome.progress:
        progress = outcome.progress
    elif contact and contact.pod_uid == driver.uid and contact.report and contact.report.progress:
        progress = contact.report.progress
    else:
        return context
    status = context.status.with_progress(progress, context.spec.last_step)
    if progress.suspect_tasks:  # No report of a running driver has the alert if it comes in the last step.
        status = status.with_alert(progress.suspect_tasks.alert(), context.now)
    return replace(context, status=status)
