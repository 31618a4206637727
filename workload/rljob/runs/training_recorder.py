"""Adds what our own loop knows to a run's logbook: episodes, evaluations and signs of trouble."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from rljob.jobs.inputs import resume_checks
from rljob.runs import health
from rljob.runs.fault_limit import FaultLimit
from rljob.runs.metrics import Groups, metric_in, summarise, summarise_evaluation
from rljob.runs.recorder import RunRecorder, Snapshot
from rljob.storage.folder import EVALUATIONS
from rljob_api.base import Json
from rljob_api.reasons import Reason
from rljob_api.status import EVALUATION_FAILING, SCORING_CHANGED, Alert, Evaluations, HeldOut, Score

log = logging.getLogger(__name__)
SCORING_CHANGE, EVALUATION_OWED = "scoringChange", "evaluationOwed"
TIMED = {Reason.SAMPLING: "sampleSeconds", Reason.LEARNING: "learnSeconds", Reason.SENDING_WEIGHTS: "sendSeconds"}


class TrainingRecorder(RunRecorder):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._faults = FaultLimit()
        self._of_evaluation: list[Alert] = []
        self._scoring_change: str | None = None
        self.owes_evaluation = bool(self.checkpoint and self.checkpoint.manifest.state.get(EVALUATION_OWED))
        """Whether an eviction cut the last step's evaluation short."""
        if self.checkpoint:
            # A checkpoint without this key was scored under the first edition of the rules.
            since_then = resume_checks.scoring_changed(self._spec, self.progress)
            self._scoring_change = self.checkpoint.manifest.state.get(SCORING_CHANGE, since_then)
        if self._scoring_change:
            log.warning("%s", self._scoring_change)
            self._notes.append(Alert(type=SCORING_CHANGED, reason=Reason.UPGRADED, message=self._scoring_change))
            self._update()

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
        summary = summarise(groups, self._spec.is_language) | ({} if groups else {"reward": self.progress.reward})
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
        summary = summarise_evaluation(groups, self._spec.is_language, self._spec.benchmarks)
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
        if split == "eval" and self._spec.is_control and self.steps:  # Its instances are not those that train.
            message = f"In the evaluation after step {step}, {len(errors)} of {len(episodes)} episodes were faults."
            self._of_evaluation = [
                Alert(type=EVALUATION_FAILING, reason=Reason.MANY_FAULTS, message=f"{message} In {first}")
                for first in errors[:1]
            ]
            return
        self._faults.add(episodes)
        # Where episodes outlast the run, the only ones that end are faults.
        self._faults.check(last_chance=step == self.steps and (self._spec.is_language or not self.steps))
