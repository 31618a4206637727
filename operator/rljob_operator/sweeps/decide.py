"""One pure function from a sweep and its jobs to its next status, which says all that is to be done."""

import statistics
from collections.abc import Mapping, Sequence
from datetime import datetime

from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.status import Condition, Phase, RLJobStatus, plain
from rljob_api.sweep import Candidate, RLSweepSpec, RLSweepStatus, SweepSummary, Trial, TrialState

MARKS, LEAST_TO_COMPARE = 4, 3
# If so many have failed, and none has got anywhere, the template is at fault.
HOPELESS_AFTER = 3


def decide(
    spec: RLSweepSpec, status: RLSweepStatus, jobs: Mapping[str, RLJobStatus], prefix: str, now: datetime
) -> RLSweepStatus:
    """Once it is written, a running trial that was never seen is to get its job, and a stopping one be suspended."""
    trials = [_updated(spec, trial, jobs.get(trial.job)) for trial in status.trials]
    if spec.stop_early:
        trials = [_judged(old, new, trials) for old, new in zip(status.trials, trials, strict=True)]
    while len(trials) < spec.trials and sum(each.active for each in trials) < spec.parallel and not _hopeless(trials):
        trials.append(_proposed(spec, trials, f"{prefix}-{len(trials) + 1}"))

    leader = max((each for each in trials if each.merit is not None), key=lambda each: each.merit or 0, default=None)
    best = leader and Candidate(**{name: getattr(leader, name) for name in Candidate.model_fields})
    ended = f"{sum(not each.active for each in trials)}/{spec.trials}"
    summary = SweepSummary(trials=ended, reward=f"{best.reward:.3f}" if best else None)
    status = status.but(trials=trials, best=best, summary=summary)
    failed = [each for each in trials if each.state == TrialState.FAILED]
    cause = f"{len(failed)} of the trials failed, such as {failed[0].job}: {failed[0].message}" if failed else None
    if any(each.active for each in trials):
        return in_sweep_phase(status, Phase.RUNNING, Reason.TRIALS_FAILED if failed else None, cause, now)
    if best is None:
        return in_sweep_phase(
            status, Phase.FAILED, Reason.TRIALS_FAILED, cause or "No trial has an evaluated checkpoint.", now
        )
    return in_sweep_phase(status, Phase.SUCCEEDED, Reason.COMPLETED, cause, now)


def in_sweep_phase(
    status: RLSweepStatus, phase: Phase, reason: str | None, message: str | None, now: datetime
) -> RLSweepStatus:
    kind = {Phase.SUCCEEDED: "Complete", Phase.FAILED: "Failed"}.get(phase)
    since = (status.completion_time if phase == status.phase else None) or now
    message = message and plain(message)
    conditions = (
        [Condition(type=kind, status="True", reason=reason or kind, message=message or "", last_transition_time=since)]
        if kind
        else []
    )
    return status.but(
        phase=phase, reason=reason, message=message, conditions=conditions, completion_time=kind and since
    )


def _updated(spec: RLSweepSpec, trial: Trial, job: RLJobStatus | None) -> Trial:
    if not trial.active or (job is None and not trial.seen):
        return trial
    if job is None:  # Its checkpoint may have gone with it.
        return Trial(
            job=trial.job, parameters=trial.parameters, state=TrialState.FAILED, message="Its job was deleted."
        )
    trial = trial.but(seen=True)
    if job.checkpoint and job.evaluation:
        # The best evaluation has no checkpoint if it is the one before training, or while that is being written.
        known = {each.step: each for each in (job.evaluation.best, job.evaluation.last) if each and not each.lost}
        for saved in (job.checkpoint.best, job.checkpoint.latest):
            if saved and (score := known.get(saved.step)):
                trial = trial.but(
                    reward=score.reward, metric=score.metric, faulted=score.faulted or None, checkpoint=saved
                )
                break
    steps = trial.parameters.get("steps", spec.template.spec.steps)
    if (scores := job.evaluation) and scores.best and scores.last.step < steps:
        reached = MARKS * scores.last.step // steps
        trial = trial.but(marks=trial.marks + [scores.best.merit] * (reached - len(trial.marks)))
    if job.phase == Phase.FAILED:
        return trial.but(state=TrialState.FAILED, message=plain(f"{job.reason}: {job.message}", 300))
    if job.phase == Phase.SUSPENDED and trial.state == TrialState.STOPPING:
        return trial.but(state=TrialState.STOPPED)
    return trial.but(state=TrialState.SUCCEEDED) if job.phase == Phase.SUCCEEDED else trial


def _judged(before: Trial, trial: Trial, trials: Sequence[Trial]) -> Trial:
    """Only as it reaches a mark."""
    if trial.state != TrialState.RUNNING or len(trial.marks) == len(before.marks):
        return trial
    mark = len(trial.marks) - 1
    others = [each.marks[mark] for each in trials if each is not trial and len(each.marks) > mark]
    trails = len(others) >= LEAST_TO_COMPARE and trial.marks[mark] < statistics.median(others)
    return trial.but(state=TrialState.STOPPING) if trails else trial


def _hopeless(trials: Sequence[Trial]) -> bool:
    made = [each for each in trials if each.seen]
    return sum(each.state == TrialState.FAILED for each in made) >= HOPELESS_AFTER and all(
        each.merit is None for each in made
    )


def _proposed(spec: RLSweepSpec, trials: Sequence[Trial], name: str) -> Trial:
    from rljob_operator.sweeps.proposal import propose  # An operator without sweeps is spared Optuna's memory.

    trial = Trial(job=name, parameters=propose(spec, trials))
    try:
        spec.trial(trial.parameters)
    except Refusal as refusal:
        return trial.but(state=TrialState.FAILED, message=plain(refusal.message, 300))
    return trial
