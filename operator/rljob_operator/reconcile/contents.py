"""What is known of the contents of a job's storage. In doubt it holds a run."""

from collections.abc import Sequence
from datetime import datetime

from rljob_api.launch import Result
from rljob_api.spec import RLJobSpec
from rljob_api.status import Phase, Progress, RLJobStatus
from rljob_operator.reconcile.observed import DriverContact, ObservedPod

# No driver has joined Ray and trained a step by then.
START_SECONDS = 10


def may_hold_a_run(status: RLJobStatus, pods: Sequence[ObservedPod]) -> bool:
    """Whether a driver of this job has existed, as far as the status and the pods still show."""
    has_driver = status.resolved and status.attempt and status.attempt.pod_uid
    return bool(has_driver or not _is_blank(status) or any(pod.role == "driver" for pod in pods))


def ended_empty(spec: RLJobSpec, status: RLJobStatus, pods: Sequence[ObservedPod], now: datetime) -> bool:
    """Whether the job has stopped with nothing stored. That stays true until another driver is made."""
    has_stopped = status.phase in (Phase.FAILED, Phase.SUSPENDED)
    drivers_ended = all(pod.exit for pod in pods if pod.role == "driver")
    return has_stopped and drivers_ended and is_empty(spec, status, pods, None, now)


def is_empty(
    spec: RLJobSpec, status: RLJobStatus, pods: Sequence[ObservedPod], contact: DriverContact | None, now: datetime
) -> bool:
    """Whether nothing is stored at this moment, by the word of the newest driver that has read the folder."""
    # A program, or an earlier job, may have left files of which the status knows nothing.
    if spec.entrypoint or (spec.storage and spec.storage.folder) or not (status.attempt and _is_blank(status)):
        return False
    drivers = {pod.attempt: pod for pod in pods if pod.role == "driver"}
    newest = status.attempt.number
    if newest not in drivers and not status.attempt.pod_uid:
        newest -= 1
    for number in range(newest, 0, -1):
        if (driver := drivers.get(number)) is None:
            return False
        if (verdict := _word_of(driver, contact, now)) is not None:
            return verdict
    return True


def _word_of(driver: ObservedPod, contact: DriverContact | None, now: datetime) -> bool | None:
    """Whether this driver has found the folder empty and left it so, or None if it has not read it."""
    if outcome := driver.outcome:
        if outcome.result == Result.DONE:  # An evaluation has results, though no step.
            return False
        return _is_blank(outcome.progress) if outcome.progress else None
    if driver.exit or driver.deleted:
        return False
    if contact and contact.pod_uid == driver.uid and contact.report and not contact.silent_seconds:
        return _is_blank(contact.report.progress) if contact.report.progress else None
    is_new = driver.running_since is None or (now - driver.running_since).total_seconds() < START_SECONDS
    return None if is_new else False


def _is_blank(progress: Progress) -> bool:
    return not (progress.step or progress.checkpoint or progress.export)
