"""What is known of the contents of a job's storage. In doubt it holds a run."""

from collections.abc import Sequence

from rljob_api.spec import RLJobSpec
from rljob_api.status import Phase, Progress, RLJobStatus
from rljob_operator.reconcile.observed import Contact, Pod


def may_hold_a_run(status: RLJobStatus, pods: Sequence[Pod]) -> bool:
    """Whether a driver of this job has existed, as far as the status and the pods still show."""
    has_driver = status.resolved and status.attempt and status.attempt.pod_uid
    return bool(has_driver or not _is_blank(status) or any(pod.role == "driver" for pod in pods))


def ended_empty(spec: RLJobSpec, status: RLJobStatus, pods: Sequence[Pod]) -> bool:
    """Whether the job has stopped, and its last driver said that it had trained nothing."""
    if not (status.attempt and status.phase in (Phase.FAILED, Phase.SUSPENDED)):
        return False
    last = status.attempt.number - (status.phase == Phase.SUSPENDED)
    outcome = next((pod.outcome for pod in pods if (pod.role, pod.attempt) == ("driver", last)), None)
    return outcome is not None and _is_empty(spec, status, outcome.progress, is_first=last == 1)


def starts_empty(spec: RLJobSpec, status: RLJobStatus, contact: Contact | None) -> bool:
    """Whether a driver that is in touch says, right now, that it has trained nothing."""
    if not (contact and contact.report) or contact.silent_seconds or contact.report.running:
        return False
    return _is_empty(spec, status, contact.report.progress, is_first=status.restarts == 0)


def _is_empty(spec: RLJobSpec, status: RLJobStatus, progress: Progress | None, is_first: bool) -> bool:
    """A driver has no progress until it has read the folder. A program, or an earlier job, may have left files."""
    if spec.entrypoint or (spec.storage and spec.storage.folder) or not _is_blank(status):
        return False
    return _is_blank(progress) if progress else is_first


def _is_blank(progress: Progress) -> bool:
    return not (progress.step or progress.checkpoint or progress.export)
