"""Decisions for the stage between the preflight and training, in which one pod downloads the model into the cache."""

from dataclasses import replace
from datetime import datetime

from rljob_api.base import parse_duration
from rljob_api.conditions import MODEL_NOT_CACHED
from rljob_api.outcome import AttemptResult
from rljob_api.reasons import Reason
from rljob_api.status import Phase, RLJobStatus, sanitize_text
from rljob_operator.reconcile.cause import Cause
from rljob_operator.reconcile.context import ReconcileContext
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.failures import UNREACHABLE_AFTER_SECONDS, AttemptFailure, diagnose_failure, unreachable

# A retry would meet the same volume.
VOLUME_REASONS = (Reason.MODEL_CACHE_FULL, Reason.STORAGE_NOT_WRITABLE)


def decide_download(context: ReconcileContext) -> Decision:
    """Creates the download pod, shows its progress, and marks the cache as filled once it has succeeded.

    The download has no time limit. The pod ends itself if it makes no progress, and fails here if it stops answering.
    """
    starting = Cause(Reason.DOWNLOADING_MODEL, "The model is downloaded once, before any GPU is taken.")
    if (pod := context.attempt_pod("download")) is None:
        obstacle = context.observed.obstacle
        status = context.with_waiting_since(obstacle).status_in(Phase.PREFLIGHT, obstacle or starting)
        return Decision(status, create="download")
    if pod.outcome and pod.outcome.result == AttemptResult.DONE:
        if not context.status.restarts:  # No training has been restarted, whatever became of earlier downloads.
            context = context.with_attempt(previous=None)
        return Decision(_with_filled(context.with_waiting_since(None).status, filled=True), wake_in=0)
    if failure := diagnose_failure(pod):
        return _fail_download(context, failure)
    contact = context.observed.contact
    if contact and contact.pod_uid != pod.uid:
        contact = None
    silent_seconds = contact.silent_seconds if contact else 0
    if silent_seconds > max(parse_duration(context.spec.timeouts.startup), UNREACHABLE_AFTER_SECONDS):
        return _fail_download(context, unreachable(pod))
    problem = context.why_not_started(pod)
    if silent_seconds > UNREACHABLE_AFTER_SECONDS:
        cause: Cause = unreachable(pod)
    elif contact and contact.report and contact.report.detail:
        cause = Cause(Reason.DOWNLOADING_MODEL, contact.report.detail)
    else:
        cause = problem or starting
    status = context.with_waiting_since(problem).status_in(Phase.PREFLIGHT, cause)
    return Decision(status, sync_with=pod if pod.running_since and pod.address else None)


def _fail_download(context: ReconcileContext, failure: AttemptFailure) -> Decision:
    """Retries or fails. A job never fails because of a cache that it has not named, but goes on without it."""
    decision = context.fail_attempt(failure)
    resolved = context.status.resolved
    disk_mib = resolved.model_cache.fallback_disk_mib if resolved and resolved.model_cache else None
    if not (resolved and disk_mib and (decision.status.finished or failure.reason in VOLUME_REASONS)):
        return decision
    uncached = resolved.updated(
        model_cache=None,
        model_cache_skipped=sanitize_text(f"Each pod downloads the model itself. {failure.message}"),
        needs={role: estimate.updated(disk_mib=disk_mib.get(role, 0)) for role, estimate in resolved.needs.items()},
    )
    context = context.with_attempt(failures=0, previous=None, waiting_since=None)
    return Decision(context.status.updated(resolved=uncached), wake_in=0)


def download_again_if_lost(decision: Decision, failure: AttemptFailure) -> Decision:
    """Sends the next attempt through the download, if `failure` says that the model has gone from the cache."""
    if failure.reason != Reason.MODEL_CACHE_LOST:
        return decision
    return replace(decision, status=_with_filled(decision.status, filled=False))


def with_cache_condition(status: RLJobStatus, now: datetime) -> RLJobStatus:
    """Updates the ModelNotCached condition, which holds while the job does without its default cache."""
    if status.resolved and (message := status.resolved.model_cache_skipped):
        return status.with_condition(MODEL_NOT_CACHED, True, Reason.MODEL_CACHE_UNUSABLE, sanitize_text(message), now)
    if any(condition.type == MODEL_NOT_CACHED for condition in status.conditions):
        return status.with_condition(MODEL_NOT_CACHED, False, Reason.RECOVERED, "", now)
    return status


def _with_filled(status: RLJobStatus, filled: bool) -> RLJobStatus:
    resolved = status.resolved
    if not (resolved and resolved.model_cache):
        return status
    return status.updated(resolved=resolved.updated(model_cache=resolved.model_cache.updated(filled=filled)))
