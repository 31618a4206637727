"""Infers whether a job's storage holds a run. When unsure it assumes so, to avoid deleting a run by mistake."""

from collections.abc import Sequence
from datetime import datetime

from rljob_api.outcome import AttemptResult
from rljob_api.spec import RLJobSpec
from rljob_api.status import Phase, Progress, RLJobStatus
from rljob_operator.reconcile.observed import DriverContact, ObservedPod

# No driver can connect to Ray and train a step in less time than this.
MIN_STARTUP_SECONDS = 10


def may_hold_a_run(status: RLJobStatus, pods: Sequence[ObservedPod]) -> bool:
    """Returns whether the job has ever had a driver, as far as its status and pods still show."""
    has_driver = status.resolved and status.attempt and status.attempt.pod_uid
    return bool(has_driver or not _has_no_progress(status) or any(pod.role == "driver" for pod in pods))


def ended_empty(spec: RLJobSpec, status: RLJobStatus, pods: Sequence[ObservedPod], now: datetime) -> bool:
    """Returns whether the job has stopped with nothing stored. That stays true until another driver is created."""
    has_stopped = status.phase in (Phase.FAILED, Phase.SUSPENDED)
    drivers_ended = all(pod.exit for pod in pods if pod.role == "driver")
    return has_stopped and drivers_ended and is_empty(spec, status, pods, None, now)


def is_empty(
    spec: RLJobSpec, status: RLJobStatus, pods: Sequence[ObservedPod], contact: DriverContact | None, now: datetime
) -> bool:
    """Returns whether nothing is stored right now, according to the newest driver that has read the run folder."""
    # An entrypoint, or an earlier job in the same fixed folder, may have left files that the status does not show.
    if spec.traits.writes_own_files or (spec.storage and spec.storage.folder):
        return False
    if not (status.attempt and _has_no_progress(status)):
        return False
    drivers = {pod.attempt: pod for pod in pods if pod.role == "driver"}
    newest = status.attempt.number
    if newest not in drivers and not status.attempt.pod_uid:
        newest -= 1
    for number in range(newest, 0, -1):
        if (driver := drivers.get(number)) is None:
            return False
        if (left_empty := _left_folder_empty(driver, contact, now)) is not None:
            return left_empty
    return True


def _left_folder_empty(driver: ObservedPod, contact: DriverContact | None, now: datetime) -> bool | None:
    """Returns whether this driver found the run folder empty and left it so, or None if it has not read the folder."""
    if outcome := driver.outcome:
        if outcome.result == AttemptResult.DONE:  # An evaluation-only job has results, although it has no step.
            return False
        return _has_no_progress(outcome.progress) if outcome.progress else None
    if driver.exit or driver.deleted:
        return False
    if contact and contact.pod_uid == driver.uid and contact.report and not contact.silent_seconds:
        return _has_no_progress(contact.report.progress) if contact.report.progress else None
    is_new = driver.running_since is None or (now - driver.running_since).total_seconds() < MIN_STARTUP_SECONDS
    return None if is_new else False


def _has_no_progress(progress: Progress) -> bool:
    return not (progress.step or progress.checkpoint or progress.export)
