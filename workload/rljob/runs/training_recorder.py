"""Records what only the built-in training loop knows of a run: its episodes, evaluations and health alerts."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from rljob.episodes import LossSum
from rljob.runs import health, held_out_losses
from rljob.runs.checkpoint_manager import Snapshot
from rljob.runs.fault_limit import FaultLimit
from rljob.runs.metrics import Groups, get_metric, summarise, summarise_evaluation
from rljob.runs.recorder import RunRecorder
from rljob.runs.suspects import SuspectLedger
from rljob.storage.folder import RunFolder, RunRecord
from rljob.storage.layout import EVALUATIONS_FILE
from rljob_api.base import Json
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import (
    EVALUATION_FAILING,
    SCORING_CHANGED,
    Alert,
    EvaluationResult,
    EvaluationStatus,
    HeldOutResult,
)

log = logging.getLogger(__name__)
# The keys that this recorder adds to a checkpoint's state.
SCORING_CHANGE_KEY = "scoringChange"
EVALUATION_PENDING_KEY = "evaluationOwed"
# The metric that reports the duration of each phase of a step.
METRIC_BY_PHASE = {
    Reason.SAMPLING: "sampleSeconds",
    Reason.LEARNING: "learnSeconds",
    Reason.SENDING_WEIGHTS: "sendSeconds",
}


@dataclass(frozen=True)
class EpisodeTraits:
    """What the recorder must know of a job's episodes. The defaults fit a language model."""

    has_tokens: bool = True
    """Whether metrics include token counts and pass@k."""
    may_outlast_run: bool = False
    """Whether an episode may still be running after the last step, as in a Gymnasium job.

    The few episodes that do end may then be mostly faults, so `FaultLimit` makes no stricter check at the last step.
    """
    evaluation_is_isolated: bool = False
    """Whether evaluation has environment instances of its own. Their faults give an alert, and do not end training."""
    reports_loss: bool = False
    """Whether the status shows each step's loss, because the job does not train on rewards."""
    changes_since_first_rules: Sequence[str] = ()
    """The ways in which the environments score differently than under edition 1 of `rljob.envs.rules`."""


class TrainingRecorder(RunRecorder):
    """The `RunRecorder` of a job that runs `rljob.jobs.loop.train`."""

    def __init__(
        self,
        spec: RLJobSpec,
        record: RunRecord,
        folder: RunFolder,
        publish: Callable[..., None],
        on_progress: Callable[[], None] = lambda: None,
        observe: Callable[[Json], None] = lambda line: None,
        traits: EpisodeTraits | None = None,
    ) -> None:
        super().__init__(spec, record, folder, publish, on_progress, observe)
        self._traits = traits or EpisodeTraits()
        self.reports_loss = self._traits.reports_loss
        self._fault_limit = FaultLimit()
        self._evaluation_alerts: list[Alert] = []
        self._scoring_warning: str | None = None
        self.suspects = SuspectLedger(folder, self.is_training, self._report_suspects)
        self.evaluation_pending = False
        """Whether the evaluation after the last finished step is still due. Checkpoints store this flag.

        So if an eviction interrupts an evaluation, the next attempt runs it.
        """

    def open(self) -> None:
        super().open()
        self.suspects.open(self.checkpoint, self._record)
        self._report_suspects()
        self._restore_own_state()

    def fall_back(self, damage: str) -> None:
        super().fall_back(damage)
        self._report_suspects()
        self._restore_own_state()

    def _restore_own_state(self) -> None:
        """Restores what this recorder has added to the checkpoint's state."""
        if self.checkpoint:
            state = self.checkpoint.manifest.state
            self.evaluation_pending = bool(state.get(EVALUATION_PENDING_KEY))
            # A checkpoint without this key was scored under the first edition of the scoring rules.
            self._scoring_warning = state.get(SCORING_CHANGE_KEY, self._describe_changes_since_first_rules())
        if self._scoring_warning:
            log.warning("%s", self._scoring_warning)
            alert = Alert(type=SCORING_CHANGED, reason=Reason.UPGRADED, message=self._scoring_warning)
            self._attempt_alerts.append(alert)
            self._update_status()

    def save(self, take_snapshot: Callable[[], Snapshot]) -> None:
        def take_snapshot_with_recorder_state() -> Snapshot:
            snapshot = take_snapshot()
            state = {SCORING_CHANGE_KEY: self._scoring_warning, EVALUATION_PENDING_KEY: self.evaluation_pending}
            return replace(snapshot, state=snapshot.state | state | self.suspects.checkpoint_state(self.step))

        super().save(take_snapshot_with_recorder_state)

    def record_episodes(self, step: int, groups: Groups) -> None:
        """Stores a step's training episodes.

        Raises:
            Failure: Too many recent episodes were faults, or a background save has failed.
        """
        self.checkpoints.raise_if_save_failed()
        if not self._spec.is_supervised:
            self._store_episodes("train", step, groups)

    def record_step(
        self, step: int, groups: Groups, metrics: Json, timings: dict[str, float], job_alerts: Sequence[Alert] = ()
    ) -> None:
        """Records a finished step: a summary of its episodes, the job's `metrics`, and the seconds of each phase."""
        summary = summarise(groups, has_tokens=self._traits.has_tokens)
        if not groups:  # In a Gymnasium job, a step may be shorter than any episode.
            summary["reward"] = self.progress.reward
        durations = {key: round(timings[phase], 3) for phase, key in METRIC_BY_PHASE.items()}
        line = {"step": step, **summary, "seconds": round(sum(durations.values()), 3), **durations, **metrics}
        line |= self.suspects.metrics(step)
        start_time = self._step_start_time
        self._step_start_time = time.monotonic()
        wall_seconds = max(round(self._step_start_time - start_time, 3), line["seconds"], 0.001)
        trainer_seconds = line["learnSeconds"] + line["sendSeconds"]
        line["wallSeconds"] = wall_seconds
        line["trainerIdleShare"] = round(max(1 - trainer_seconds / wall_seconds, 0), 3)
        measure = "loss" if self.reports_loss else "reward"
        value = "none" if line[measure] is None else f"{line[measure]:.3f}"
        text = f"Step {step}/{self.total_steps}: {measure} {value}, {line['faulted']} faults, {line['seconds']:.1f}s"
        log.info("%s", text, extra={"fields": {key: line[key] for key in ("step", measure, "faulted", "seconds")}})

        def find_alerts() -> list[Alert]:
            health_alerts = health.find_alerts(list(self._recent_metrics), self._step_alerts)
            if not self.is_training:
                health_alerts = [alert for alert in health_alerts if alert.type != "FlatReward"]
            return [*health_alerts, *self.trackers.alerts(), *job_alerts, *self._evaluation_alerts]

        self._commit_step(line, find_alerts)

    def evaluation_due(self, step: int) -> bool:
        interval = self._spec.evaluation.every or self.total_steps
        return step == self.total_steps or step % interval == 0

    def record_evaluation(self, step: int, groups: Groups, losses: Mapping[str, LossSum] | None = None) -> Json:
        """Records the evaluation after `step`: its episodes, and any environment's loss on its held-out replies.

        Returns metrics to add to that step's line.
        """
        self.evaluation_pending = False
        if not self.total_steps:
            self._exclude_written_files()
        if not (groups or losses):
            return {}
        if groups:
            self._store_episodes("eval", step, groups)
        summary = summarise_evaluation(groups, has_tokens=self._traits.has_tokens, benchmarks=self._spec.benchmarks)
        if losses:
            summary = held_out_losses.add_to_summary(summary, losses, self._spec.benchmarks)
        self._folder.add_line(EVALUATIONS_FILE, {"step": step, **summary})
        if step == 0:  # Step 0 has no line of metrics that would carry the evaluation to the trackers.
            line = {"step": 0, "evaluation": summary}
            self.trackers.add(line)
            self._observe(line)
        if result := self._evaluation_result(step, summary):
            episodes = "" if result.reward is None else f", over {result.counted_episodes} episodes"
            log.info("Held-out %s after step %d: %s%s", result.measure, step, result.describe_measure(), episodes)
            evaluation = self.progress.evaluation or EvaluationStatus(first=result, last=result)
            if self.total_steps:
                self._update_status(evaluation=evaluation.with_result(result))
            else:  # A job that only evaluates has no other reward to show.
                self._update_status(evaluation=evaluation.with_result(result), reward=result.reward)
        else:
            log.warning("The evaluation after step %d gave no value for %s", step, self._spec.evaluation.metric)
        return {"evaluation": summary}

    def _report_suspects(self) -> None:
        summary = self.suspects.summary()
        if summary != self.progress.suspect_tasks:
            self._update_status(suspect_tasks=summary)

    def _describe_changes_since_first_rules(self) -> str | None:
        """Returns a warning for a run whose progress so far was scored under the first edition of the rules."""
        changes = list(dict.fromkeys(self._traits.changes_since_first_rules))
        if self._spec.benchmarks:
            changes.append("environments of weight 0 are left out of the held-out reward")
        evaluation = self.progress.evaluation
        results = (evaluation.first, evaluation.last, evaluation.best) if evaluation else ()
        if any(result and result.faulted for result in results):
            changes.append("a held-out episode on which your code fails counts as a failure")
        if not changes:
            return None
        return (
            f"Scores are computed differently than up to step {self.step}, which an earlier release ran: "
            f"{'; '.join(changes)}. Earlier metrics, and a best checkpoint chosen by them, may not be comparable."
        )

    def _evaluation_result(self, step: int, summary: Json) -> EvaluationResult | None:
        """Converts an evaluation's summary for the status. Returns None if spec.evaluation.metric has no value."""
        metric_name = self._spec.evaluation.metric
        metric = get_metric(summary, metric_name)
        if metric is None:
            return None
        if self._spec.is_supervised and metric_name.rpartition("/")[2] == "loss":
            metric = -metric
        environments = summary["environments"]
        benchmarks = {
            name: environments[name]
            for name in self._spec.benchmarks
            if HeldOutResult.is_in(environments.get(name, {}))
        }
        # The metric may name a benchmark, as in aime/pass@1, and the top of the summary leaves benchmarks out.
        named_benchmark = benchmarks.get(metric_name.rpartition("/")[0], {})
        overall = HeldOutResult.from_summary(summary if HeldOutResult.is_in(summary) else named_benchmark)
        lost = summary["lost"] + named_benchmark.get("lost", 0)
        return EvaluationResult(
            **dict(overall.updated(lost=lost)),
            step=step,
            metric=None if metric_name == "reward" else metric,
            benchmarks={name: HeldOutResult.from_summary(metrics) for name, metrics in benchmarks.items()} or None,
        )

    def _store_episodes(self, split: str, step: int, groups: Groups) -> None:
        """Writes the episodes of the "train" or "eval" split to the folder. Raises a `Failure` on too many faults."""
        lines = ({"group": number, **episode.to_json()} for number, group in enumerate(groups) for episode in group)
        self._folder.write_episodes(split, step, lines, prune=self.is_training)
        episodes = [episode for group in groups for episode in group]
        errors = [f"{episode.environment}: {episode.error}" for episode in episodes if episode.error]
        if errors:
            log.warning("%d of %d episodes were faults. The first, in %s", len(errors), len(episodes), errors[0])
        if split == "eval" and self._traits.evaluation_is_isolated and self.total_steps:
            self._evaluation_alerts = []
            if errors:
                message = (
                    f"In the evaluation after step {step}, {len(errors)} of {len(episodes)} episodes were faults. "
                    f"In {errors[0]}"
                )
                self._evaluation_alerts = [Alert(type=EVALUATION_FAILING, reason=Reason.MANY_FAULTS, message=message)]
            return
        self._fault_limit.add(episodes)
        all_episodes_ended = not (self._traits.may_outlast_run and self.total_steps)
        self._fault_limit.check(final=step == self.total_steps and all_episodes_ended)
