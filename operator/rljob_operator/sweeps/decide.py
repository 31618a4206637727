"""The pure function that computes a sweep's next status from the statuses of its jobs."""

import statistics
from collections.abc import Mapping, Sequence
from datetime import datetime

from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.status import Condition, Phase, RLJobStatus, sanitize_text
from rljob_api.sweep import RLSweepSpec, RLSweepStatus, SweepSummary, TrialState, TrialStatus, TrialSummary

# For early stopping, a trial's steps are divided into this many equal parts. Its best score after a part is a "mark".
MARK_INTERVALS = 4
MIN_TRIALS_TO_COMPARE = 3
# If this many trials have failed and none has a score, the template is at fault, and no more trials are started.
MAX_FAILURES_WITHOUT_SCORE = 3


def decide(
    spec: RLSweepSpec, status: RLSweepStatus, jobs: Mapping[str, RLJobStatus], job_prefix: str, now: datetime
) -> RLSweepStatus:
    """Returns the sweep's next status, which also implies the actions to take.

    After writing it, the caller creates the job of each running trial that is not `seen` yet, and suspends the job of
    each stopping trial. `jobs` holds the statuses of the sweep's jobs by name.
    """
    trials = [_update_trial(spec, trial, jobs.get(trial.job)) for trial in status.trials]
    if spec.stop_early:
        trials = [_stop_if_below_median(old, new, trials) for old, new in zip(status.trials, trials, strict=True)]
    while len(trials) < spec.trials and _count_active(trials) < spec.parallel and not _template_is_broken(trials):
        trials.append(_new_trial(spec, trials, f"{job_prefix}-{len(trials) + 1}"))

    best = _best_candidate(trials)
    ended = len(trials) - _count_active(trials)
    summary = SweepSummary(trials=f"{ended}/{spec.trials}")
    if best:
        summary = summary.updated(reward=_rounded(best.reward), held_out_loss=_rounded(best.loss))
    status = status.updated(trials=trials, best=best, summary=summary)
    failed = [trial for trial in trials if trial.state == TrialState.FAILED]
    message = f"{len(failed)} of the trials failed, such as {failed[0].job}: {failed[0].message}" if failed else None
    if any(trial.active for trial in trials):
        return in_sweep_phase(status, Phase.RUNNING, Reason.TRIALS_FAILED if failed else None, message, now)
    if best is None:
        message = message or "No trial has an evaluated checkpoint."
        return in_sweep_phase(status, Phase.FAILED, Reason.TRIALS_FAILED, message, now)
    return in_sweep_phase(status, Phase.SUCCEEDED, Reason.COMPLETED, message, now)


def in_sweep_phase(
    status: RLSweepStatus, phase: Phase, reason: Reason | None, message: str | None, now: datetime
) -> RLSweepStatus:
    """Returns the status in `phase`. A final phase also gets its condition and a completion time."""
    if message:
        message = sanitize_text(message)
    conditions = []
    completion_time = None
    if condition_type := {Phase.SUCCEEDED: "Complete", Phase.FAILED: "Failed"}.get(phase):
        completion_time = status.completion_time if phase == status.phase and status.completion_time else now
        condition = Condition(
            type=condition_type,
            status="True",
            reason=reason or condition_type,
            message=message or "",
            last_transition_time=completion_time,
        )
        conditions.append(condition)
    return status.updated(
        phase=phase, reason=reason, message=message, conditions=conditions, completion_time=completion_time
    )


def _rounded(value: float | None) -> str | None:
    return None if value is None else f"{value:.3f}"


def _count_active(trials: Sequence[TrialStatus]) -> int:
    return sum(trial.active for trial in trials)


def _best_candidate(trials: Sequence[TrialStatus]) -> TrialSummary | None:
    """Returns the trial with the highest score, as status.best shows it."""
    scored = [trial for trial in trials if trial.merit is not None]
    if not scored:
        return None
    best = max(scored, key=lambda trial: trial.merit or 0)
    return TrialSummary(**{name: getattr(best, name) for name in TrialSummary.model_fields})


def _update_trial(spec: RLSweepSpec, trial: TrialStatus, job: RLJobStatus | None) -> TrialStatus:
    """Returns an active trial with the score, marks and state that its job's status shows."""
    if not trial.active or (job is None and not trial.seen):
        return trial
    if job is None:  # The score is dropped, because the checkpoint may have been deleted with the job.
        return TrialStatus(
            job=trial.job, parameters=trial.parameters, state=TrialState.FAILED, message="Its job was deleted."
        )
    trial = trial.updated(seen=True)
    evaluation = job.evaluation
    if job.checkpoint and evaluation:
        # The best evaluation has no checkpoint if it ran before training, or while the checkpoint is being written.
        scores_by_step = {score.step: score for score in (evaluation.best, evaluation.last) if score and not score.lost}
        for checkpoint in (job.checkpoint.best, job.checkpoint.latest):
            if checkpoint and (score := scores_by_step.get(checkpoint.step)):
                trial = trial.updated(
                    reward=score.reward,
                    loss=score.loss,
                    metric=score.metric,
                    faulted=score.faulted or None,
                    checkpoint=checkpoint,
                )
                break
    steps = trial.parameters.get("steps", spec.template.spec.steps)
    if evaluation and evaluation.best and evaluation.last.step < steps:
        marks_reached = MARK_INTERVALS * evaluation.last.step // steps
        trial = trial.updated(marks=trial.marks + [evaluation.best.merit] * (marks_reached - len(trial.marks)))
    if job.phase == Phase.FAILED:
        return trial.updated(state=TrialState.FAILED, message=sanitize_text(f"{job.reason}: {job.message}", 300))
    if job.phase == Phase.SUSPENDED and trial.state == TrialState.STOPPING:
        return trial.updated(state=TrialState.STOPPED)
    return trial.updated(state=TrialState.SUCCEEDED) if job.phase == Phase.SUCCEEDED else trial


def _stop_if_below_median(old_trial: TrialStatus, trial: TrialStatus, trials: Sequence[TrialStatus]) -> TrialStatus:
    """Stops a trial that has just reached a mark with a score below the other trials' median at that mark."""
    if trial.state != TrialState.RUNNING or len(trial.marks) == len(old_trial.marks):
        return trial
    index = len(trial.marks) - 1
    other_scores = [other.marks[index] for other in trials if other is not trial and len(other.marks) > index]
    is_behind = len(other_scores) >= MIN_TRIALS_TO_COMPARE and trial.marks[index] < statistics.median(other_scores)
    return trial.updated(state=TrialState.STOPPING) if is_behind else trial


def _template_is_broken(trials: Sequence[TrialStatus]) -> bool:
    """Returns whether several of the trials that had a job have failed, and none of them has a score."""
    started = [trial for trial in trials if trial.seen]
    failed = [trial for trial in started if trial.state == TrialState.FAILED]
    return len(failed) >= MAX_FAILURES_WITHOUT_SCORE and all(trial.merit is None for trial in started)


def _new_trial(spec: RLSweepSpec, trials: Sequence[TrialStatus], job_name: str) -> TrialStatus:
    """Returns a trial with newly proposed parameters. It has already failed if they make an invalid spec."""
    # This import is late so that an operator without sweeps does not spend memory on Optuna.
    from rljob_operator.sweeps.proposal import propose

    trial = TrialStatus(job=job_name, parameters=propose(spec, trials))
    try:
        spec.trial(trial.parameters)
    except Refusal as refusal:
        return trial.updated(state=TrialState.FAILED, message=sanitize_text(refusal.message, 300))
    return trial
