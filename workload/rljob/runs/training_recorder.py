"""Adds what our own loop knows to a run's logbook: episodes, evaluations and signs of trouble."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rljob.runs import health
from rljob.runs.fault_limit import FaultLimit
from rljob.runs.metrics import Groups, metric_in, summarise, summarise_evaluation
from rljob.runs.recorder import RunRecorder, Snapshot
from rljob.storage.folder import EVALUATIONS, RunFolder, RunRecord
from rljob_api.base import Json
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import EVALUATION_FAILING, SCORING_CHANGED, Alert, Evaluations, HeldOut, Score

log = logging.getLogger(__name__)
SCORING_CHANGE, EVALUATION_OWED = "scoringChange", "evaluationOwed"
TIMED = {Reason.SAMPLING: "sampleSeconds", Reason.LEARNING: "learnSeconds", Reason.SENDING_WEIGHTS: "sendSeconds"}


@dataclass(frozen=True)
class EpisodeTraits:
    """What the recorder must know of a job's episodes. The defaults fit a language model."""

    has_tokens: bool = True
    """Whether metrics include token counts and pass@k."""
    may_outlast_run: bool = False
    """Whether an episode may span all steps, so that the only ones to end are faults."""
    evaluation_is_isolated: bool = False
    """Whether evaluation has environment instances of its own, whose faults raise an alert and do not end training."""
    changes_since_first_rules: Sequence[str] = ()
    """How the environments score differently than under the first edition of the rules."""


class TrainingRecorder(RunRecorder):
    def __init__(
        self,
        spec: RLJobSpec,
        record: RunRecord,
        folder: RunFolder,
        publish: Callable[..., None],
        progressed: Callable[[], None] = lambda: None,
        observe: Callable[[Json], None] = lambda line: None,
        traits: EpisodeTraits | None = None,
    ) -> None:
        super().__init__(spec, record, folder, publish, progressed, observe)
        self._traits = traits or EpisodeTraits()
        self._faults = FaultLimit()
        self._of_evaluation: list[Alert] = []
        self._scoring_change: str | None = None
        self.owes_evaluation = False
        """Whether an eviction cut the last step's evaluation short."""

    def open(self) -> None:
        super().open()
        if self.checkpoint:
            state = self.checkpoint.manifest.state
            self.owes_evaluation = bool(state.get(EVALUATION_OWED))
            # A checkpoint without this key was scored under the first edition of the rules.
            self._scoring_change = state.get(SCORING_CHANGE, self._describe_changes_since_first_rules())
        if self._scoring_change:
            log.warning("%s", self._scoring_change)
            self._notes.append(Alert(type=SCORING_CHANGED, reason=Reason.UPGRADED, message=self._scoring_change))
            self._update()

    def _describe_changes_since_first_rules(self) -> str | None:
        """Returns a warning for a run whose progress so far was scored under the first edition of the rules."""
        changes = list(dict.fromkeys(self._traits.changes_since_first_rules))
        if self._spec.benchmarks:
            changes.append("environments of weight 0 are left out of the held-out reward")
        scores = self.progress.evaluation
        if scores and any(score and score.faulted for score in (scores.first, scores.last, scores.best)):
            changes.append("a held-out episode on which your code fails counts as a failure")
        if not changes:
            return None
        return (
            f"Scores are computed otherwise than up to step {self.step}, which an earlier release ran: "
            f"{'; '.join(changes)}. Earlier figures, and a best checkpoint chosen by them, may not compare."
        )

    def save(self, take: Callable[[], Snapshot]) -> None:
        def take_with_scoring() -> Snapshot:
            snapshot = take()
            own = {SCORING_CHANGE: self._scoring_change, EVALUATION_OWED: self.owes_evaluation}
            return replace(snapshot, state=snapshot.state | own)

        super().save(take_with_scoring)

    def collected(self, step: int, groups: Groups) -> None:
        if self._saving and self._saving.done():
            self.finish_saving()
        self._keep_episodes("train", step, groups)

    def stepped(
        self, step: int, groups: Groups, figures: Json, timings: dict[str, float], own: Sequence[Alert] = ()
    ) -> None:
        # A step may be shorter than any episode.
        summary = summarise(groups, self._traits.has_tokens) | ({} if groups else {"reward": self.progress.reward})
        parts = {key: round(timings[phase], 3) for phase, key in TIMED.items()}
        line = {"step": step, **summary, "seconds": round(sum(parts.values()), 3), **parts, **figures}
        began, self._stepped_at = self._stepped_at, time.monotonic()
        line["wallSeconds"] = wall = max(round(self._stepped_at - began, 3), line["seconds"], 0.001)
        line["trainerIdleShare"] = round(max(1 - (line["learnSeconds"] + line["sendSeconds"]) / wall, 0), 3)
        shown = "none" if line["reward"] is None else f"{line['reward']:.3f}"
        text = f"Step {step}/{self.steps}: reward {shown}, {line['faulted']} faults, {line['seconds']:.1f}s"
        log.info("%s", text, extra={"fields": {key: line[key] for key in ("step", "reward", "faulted", "seconds")}})

        def alerts() -> list[Alert]:
            signs = health.alerts(list(self._recent), self._alerts)
            signs = [each for each in signs if self.trains or each.type != "FlatReward"]
            return [*signs, *self.trackers.alerts(), *own, *self._of_evaluation]

        self._record_step(line, alerts)

    def evaluation_due(self, step: int) -> bool:
        return step == self.steps or step % (self._spec.evaluation.every or self.steps) == 0

    def evaluated(self, step: int, groups: Groups) -> Json:
        self.owes_evaluation = False
        if not self.steps:
            self._note_written_files()
        if not groups:
            return {}
        self._keep_episodes("eval", step, groups)
        summary = summarise_evaluation(groups, self._traits.has_tokens, self._spec.benchmarks)
        self._folder.add_line(EVALUATIONS, {"step": step, **summary})
        if step == 0:
            self.trackers.add(first := {"step": 0, "evaluation": summary})
            self._observe(first)
        if score := self._score(step, summary):
            log.info(
                "Held-out reward after step %d: %s, over %d episodes",
                step,
                score.describe(),
                score.counted,
            )
            so_far = self.progress.evaluation or Evaluations(first=score, last=score)
            self._update(evaluation=so_far.after(score), **({} if self.steps else {"reward": score.reward}))
        else:
            log.warning("The evaluation after step %d gave no value for %s", step, self._spec.evaluation.metric)
        return {"evaluation": summary}

    def _score(self, step: int, summary: Json) -> Score | None:
        """An evaluation as the status shows it."""
        name = self._spec.evaluation.metric
        if (metric := metric_in(summary, name)) is None:
            return None
        environments = summary["environments"]
        benchmarks = {
            each: environments[each]
            for each in self._spec.benchmarks
            if environments.get(each, {}).get("reward") is not None
        }
        named = benchmarks.get(name.rpartition("/")[0], {})
        headline = HeldOut.of(summary if summary["reward"] is not None else named)
        lost = summary["lost"] + named.get("lost", 0)
        return Score(
            **dict(headline.but(lost=lost)),
            step=step,
            metric=None if name == "reward" else metric,
            benchmarks={each: HeldOut.of(figures) for each, figures in benchmarks.items()} or None,
        )

    def _keep_episodes(self, split: str, step: int, groups: Groups) -> None:
        lines = ({"group": number, **episode.to_json()} for number, group in enumerate(groups) for episode in group)
        self._folder.write_episodes(split, step, lines, prune=self.trains)
        episodes = [episode for group in groups for episode in group]
        if errors := [f"{episode.environment}: {episode.error}" for episode in episodes if episode.error]:
            log.warning("%d of %d episodes were faults. The first, in %s", len(errors), len(episodes), errors[0])
        if split == "eval" and self._traits.evaluation_is_isolated and self.steps:
            message = f"In the evaluation after step {step}, {len(errors)} of {len(episodes)} episodes were faults."
            self._of_evaluation = [
                Alert(type=EVALUATION_FAILING, reason=Reason.MANY_FAULTS, message=f"{message} In {first}")
                for first in errors[:1]
            ]
            return
        self._faults.add(episodes)
        all_have_ended = not (self._traits.may_outlast_run and self.steps)
        self._faults.check(last_chance=step == self.steps and all_have_ended)
