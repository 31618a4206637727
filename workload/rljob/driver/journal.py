"""Adds what our own loop knows to a run's logbook: episodes, evaluations and signs of trouble."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from rljob.driver import health
from rljob.driver.faults import FaultWatch
from rljob.driver.figures import Groups, metric_in, summarise
from rljob.driver.logbook import Logbook
from rljob.storage.folder import EVALUATIONS
from rljob_api.base import Json
from rljob_api.status import EVALUATION_FAILING, Alert, Evaluations, Score

log = logging.getLogger(__name__)
TIMED = {"Sampling": "sampleSeconds", "Learning": "learnSeconds", "SendingWeights": "sendSeconds"}


class Journal(Logbook):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._faults = FaultWatch()
        self._of_evaluation: list[Alert] = []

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
        if not groups:
            return {}
        self._keep_episodes("eval", step, groups)
        summary = summarise(groups, self._spec.is_language)
        self._folder.add_line(EVALUATIONS, {"step": step, **summary})
        if step == 0:
            self.trackers.add(first := {"step": 0, "evaluation": summary})
            self._observe(first)
        name = self._spec.evaluation.metric
        if (metric := metric_in(summary, name)) is not None:
            counts = {key: summary[key] for key in ("reward", "scored", "faulted")}
            score = Score(step=step, metric=None if name == "reward" else metric, **counts)
            log.info("Held-out reward after step %d: %.3f, over %d episodes", step, score.reward, score.scored)
            so_far = self.progress.evaluation or Evaluations(first=score, last=score, best=score)
            self._update(evaluation=so_far.after(score), **({} if self.steps else {"reward": score.reward}))
        else:
            log.warning("The evaluation after step %d gave no value for %s", step, name)
        return {"evaluation": summary}

    def _keep_episodes(self, split: str, step: int, groups: Groups) -> None:
        lines = ({"group": number, **episode.to_json()} for number, group in enumerate(groups) for episode in group)
        self._folder.write_episodes(split, step, lines, prune=self.trains)
        episodes = [episode for group in groups for episode in group]
        if errors := [f"{episode.environment}: {episode.error}" for episode in episodes if episode.error]:
            log.warning("%d of %d episodes were faults. The first, in %s", len(errors), len(episodes), errors[0])
        if split == "eval" and self._spec.is_control and self.steps:  # Its instances are not those that train.
            message = f"In the evaluation after step {step}, {len(errors)} of {len(episodes)} episodes were faults."
            self._of_evaluation = [
                Alert(type=EVALUATION_FAILING, reason="ManyFaults", message=f"{message} In {first}")
                for first in errors[:1]
            ]
            return
        self._faults.add(episodes)
        # Where episodes outlast the run, the only ones that end are faults.
        self._faults.check(last_chance=step == self.steps and (self._spec.is_language or not self.steps))
