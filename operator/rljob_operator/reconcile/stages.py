"""The next move while a job is in its preflight, or in an attempt at training."""

import math
from dataclasses import replace

from rljob_api.base import seconds
from rljob_api.groups import REPLACEABLE, worker_groups
from rljob_api.launch import Result
from rljob_api.reasons import Reason
from rljob_api.status import Alert, AttemptStatus, Phase, RLJobStatus
from rljob_operator.reconcile import evictions, queueing
from rljob_operator.reconcile.context import ReconcileContext
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.failures import AttemptFailure, blame
from rljob_operator.reconcile.observed import Cause, ObservedCluster, ObservedPod

UNREACHABLE_AFTER_SECONDS = 90
NO_PODS_AFTER_SECONDS = 60


def preflight(look: ReconcileContext) -> Decision:
    if (pod := look.own_pod("preflight")) is None:
        if look.attempt.pod_uid:
            return look.lost(AttemptFailure(Reason.POD_DELETED, "The preflight pod was deleted."), absent=True)
        return Decision(
            look.held_up_by(look.seen.obstacle).waiting(Phase.PREFLIGHT, look.seen.obstacle), create="preflight"
        )
    look = look.noting(pod_uid=pod.uid)
    if (outcome := pod.outcome) and outcome.result == Result.DONE and outcome.resolved:
        number = max(look.attempt.number, (outcome.last_attempt or 0) + 1)  # An earlier job may have had the folder.
        attempt = AttemptStatus(number=number, edition=look.attempt.edition, from_step=look.attempt.from_step)
        passed = look.status.but(resolved=outcome.resolved.but(image=pod.image_digest), attempt=attempt)
        return training(replace(look, status=passed, attempt=attempt))
    if outcome and outcome.storage_bytes:
        size = f"{math.ceil(outcome.storage_bytes / 2**30)}Gi"
        look = replace(look, status=look.status.but(claim_size=size))
    if loss := blame(pod):
        return look.lost(loss)
    # One spell to wait for an upload, and one for the checks.
    if look.since(pod.running_since) > 2 * seconds(look.spec.timeouts.startup):
        return look.lost(
            AttemptFailure(
                Reason.STALLED, "The preflight did not end in time. If it needs longer, raise spec.timeouts.startup."
            )
        )
    trouble = look.trouble(pod)
    return Decision(look.held_up_by(trouble).waiting(Phase.PREFLIGHT, trouble))


def training(look: ReconcileContext) -> Decision:
    driver, cluster = look.own_pod("driver"), look.cluster
    ray_pods = look.ray_pods(cluster) if cluster else []
    look = _with_progress(look, driver)

    outcome = driver.outcome if driver else None
    if outcome and outcome.result == Result.DONE and (look.status.step == look.spec.steps or look.spec.entrypoint):
        return Decision(look.status.in_phase(Phase.SUCCEEDED, Reason.COMPLETED, outcome.message, look.now))
    if saving := evictions.saving(look, driver, cluster, ray_pods):
        return saving
    if cluster and (preempted := queueing.preemption(look, cluster, driver)):
        return preempted
    if ending := _ending(look, driver, cluster, ray_pods):
        # The watch may show a preempted cluster's pods going before it shows why.
        return replace(ending, rests_on_absence=True) if cluster and cluster.queue else ending
    if cluster is None:
        if look.seen.queue and not look.seen.obstacle:
            return replace(queueing.queued(look, look.seen.queue), create="cluster")
        return Decision(_starting(look, look.seen.obstacle or Cause(Reason.CREATING_CLUSTER, "")), create="cluster")
    look = look.noting(cluster_uid=cluster.uid)
    if refused := queueing.uncounted_sandboxes(look, cluster):
        return refused
    if cluster.suspended:
        return queueing.queued(look, cluster.queue, look.seen.hints.get(cluster.uid, ""))
    look = queueing.admitted(look, cluster)
    trouble = look.trouble(*ray_pods, driver)
    trouble = trouble or (Cause(Reason.PODS_REFUSED, cluster.failure) if cluster.failure else None)
    has_started = driver is not None and driver.running_since is not None
    waits = None if has_started else trouble or look.seen.obstacle
    look = look.held_up_by(waits)
    if not has_started and (released := queueing.release(look, ray_pods, waits)):
        return released
    if driver is None:
        return _before_driver(look, cluster, ray_pods, trouble)
    return _with_driver(look.noting(pod_uid=driver.uid), driver, ray_pods, trouble)


def _ending(
    look: ReconcileContext, driver: ObservedPod | None, cluster: ObservedCluster | None, ray_pods: list[ObservedPod]
) -> Decision | None:
    attempt = look.attempt
    cluster_lost = cluster.deleted or attempt.cluster_uid not in (None, cluster.uid) if cluster else attempt.cluster_uid
    if loss := blame(driver, _essential(look, driver, ray_pods)):
        return look.lost(loss)
    if cluster_lost:
        return look.lost(AttemptFailure(Reason.CLUSTER_DELETED, "The RayCluster was deleted."), absent=True)
    if attempt.head_uid and all(pod.uid != attempt.head_uid for pod in ray_pods):
        return look.lost(AttemptFailure(Reason.POD_DELETED, "Ray's head pod is gone."), absent=True)
    if attempt.pod_uid and driver is None:
        return look.lost(AttemptFailure(Reason.POD_DELETED, "The driver pod was deleted."), absent=True)
    return None


def _essential(look: ReconcileContext, driver: ObservedPod | None, ray_pods: list[ObservedPod]) -> list[ObservedPod]:
    """Once steps advance, KubeRay makes a lost engine's or worker's pod again, and the driver fills it.

    Such a pod bears on the attempt's end only if the driver names it, or no step has finished since it was lost.
    """
    if look.status.phase != Phase.RUNNING:
        return ray_pods
    outcome, stepped = driver.outcome if driver else None, look.status.last_step_time

    def matters(pod: ObservedPod) -> bool:
        if not outcome:
            return False
        return pod.name == outcome.pod or bool(pod.ended_at and stepped and pod.ended_at >= stepped)

    return [pod for pod in ray_pods if pod.role not in REPLACEABLE or matters(pod)]


def _before_driver(
    look: ReconcileContext, cluster: ObservedCluster, ray_pods: list[ObservedPod], trouble: Cause | None
) -> Decision:
    """The driver starts once every pod has a node and its image, so waiting for those counts against no deadline."""
    wanted = 1 + sum(group.settings.replicas for group in worker_groups(look.spec, look.status.resolved))
    head = next((pod for pod in ray_pods if pod.role == "head" and pod.running_since and pod.address), None)
    if head and not trouble and sum(pod.scheduled and not pod.creating_since for pod in ray_pods) >= wanted:
        cause = look.seen.obstacle or Cause(Reason.STARTING_DRIVER, "")
        return Decision(_starting(look.noting(head_uid=head.uid), cause), create="driver", head=head)
    admission = look.attempt.admission
    if not ray_pods and look.since(admission.time if admission else cluster.created) > NO_PODS_AFTER_SECONDS:
        ignored = (
            f"KubeRay has made no pod for the RayCluster {cluster.name}. Is it running, and watching this namespace?"
        )
        trouble = trouble or Cause(Reason.KUBERAY_IDLE, ignored)
    return Decision(_starting(look, trouble or Cause(Reason.WAITING_FOR_PODS, "")))


def _with_driver(
    look: ReconcileContext, driver: ObservedPod, ray_pods: list[ObservedPod], trouble: Cause | None
) -> Decision:
    contact = look.seen.contact if look.seen.contact and look.seen.contact.pod_uid == driver.uid else None
    silent, report = (contact.silent_seconds, contact.report) if contact else (0, None)
    mending = _mending(report.trouble, ray_pods) if report and report.trouble else None
    limit = look.spec.timeouts.step if look.status.phase == Phase.RUNNING else look.spec.timeouts.startup
    unreachable = Cause(
        Reason.DRIVER_UNREACHABLE,
        f"The operator cannot reach {driver.name} on its sync port. Check that no NetworkPolicy bars it.",
    )
    if trouble and look.since(driver.creating_since) > seconds(look.spec.timeouts.startup):
        return look.lost(AttemptFailure(trouble.reason, trouble.message))
    if silent > max(seconds(limit), UNREACHABLE_AFTER_SECONDS):
        return look.lost(AttemptFailure(unreachable.reason, unreachable.message))
    if silent > UNREACHABLE_AFTER_SECONDS:
        status = look.waiting(look.status.phase, unreachable)
    elif report and report.running:
        status = look.waiting(Phase.RUNNING, mending and (trouble or mending))
        status = status.with_alerts([*report.alerts, *filter(None, [report.trouble])], look.now)
    elif report is None and look.status.phase == Phase.RUNNING:
        status = look.status  # This operator has only just started.
    else:
        status = _starting(look, trouble or mending or Cause(report.activity if report else Reason.STARTING_DRIVER, ""))
    evicted = tuple(pod.uid for pod in ray_pods if pod.ends_by)
    return Decision(status, sync_with=driver if driver.running_since and driver.address else None, save_for=evicted)


def _mending(said: Alert, ray_pods: list[ObservedPod]) -> Cause:
    """The driver knows which pod it has lost, and only the cluster knows why."""
    if (loss := blame(None, [pod for pod in ray_pods if pod.name == said.pod])) and loss.reason == Reason.OUT_OF_MEMORY:
        return Cause(loss.reason, f"{loss.message} It is being replaced.")
    return Cause(said.reason, said.message)


def _starting(look: ReconcileContext, cause: Cause) -> RLJobStatus:
    """While all goes well after a restart, the status keeps saying why there was one."""
    if (previous := look.attempt.previous) is None:
        return look.waiting(Phase.STARTING, cause)
    return look.waiting(Phase.RESTARTING, cause if cause.message else Cause(previous.reason, previous.message))


def _with_progress(look: ReconcileContext, driver: ObservedPod | None) -> ReconcileContext:
    contact, outcome = look.seen.contact, driver.outcome if driver else None
    report = contact.report if driver and contact and contact.pod_uid == driver.uid else None
    progress = (outcome and outcome.progress) or (report and report.progress)
    return replace(look, status=look.status.with_progress(progress, look.spec.last_step)) if progress else look
