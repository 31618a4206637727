"""Keeps a run's progress: in its folder, in the log, and for whoever syncs."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from rljob.driver import health
from rljob.driver.faults import FaultWatch
from rljob.driver.figures import Groups, metric_in, summarise
from rljob.storage import files
from rljob.storage.checkpoints import CheckpointStore, Stream
from rljob.storage.folder import EVALUATIONS, METRICS, RunFolder, RunRecord
from rljob_api.base import Json, seconds
from rljob_api.spec import RLJobSpec
from rljob_api.status import Alert, Evaluations, Phase, Progress, RLJobStatus, Score, now

log = logging.getLogger(__name__)
TIMED = {"Sampling": "sampleSeconds", "Learning": "learnSeconds", "SendingWeights": "sendSeconds"}


class Journal:
    def __init__(self, spec: RLJobSpec, record: RunRecord, folder: RunFolder, publish: Callable[..., None]) -> None:
        """Takes the run up from its newest whole checkpoint."""
        self._spec, self._record, self._folder, self._publish = spec, record, folder, publish
        self._store = CheckpointStore(folder)
        self._faults = FaultWatch()
        self._saved_at = time.monotonic()
        self.steps = spec.steps
        self.checkpoint = self._store.newest_whole()
        self.progress = self.checkpoint.manifest.progress if self.checkpoint else Progress()
        if self.checkpoint:
            log.info("Resuming after step %d, from %s", self.step, self.checkpoint.path.name)
        folder.write_record(record)
        folder.rewind(self.step if self.checkpoint else -1)
        self._recent = folder.last_lines(METRICS, health.TREND)
        self._alerts: list[Alert] = []
        earlier = folder.status()
        self._status = RLJobStatus(
            restarts=len(folder.attempts()) - 1,
            resolved=record.resolved,
            start_time=earlier.start_time if earlier else now(),
        )
        self._running = False
        self._update(checkpoint=self._store.summary())

    @property
    def step(self) -> int:
        return self.progress.step

    def collected(self, step: int, groups: Groups) -> None:
        self._keep_episodes("train", step, groups)

    def stepped(self, step: int, groups: Groups, figures: Json, timings: dict[str, float]) -> None:
        summary = summarise(groups)
        parts = {key: round(timings[phase], 3) for phase, key in TIMED.items()}
        line = {"step": step, **summary, "seconds": round(sum(parts.values()), 3), **parts, **figures}
        self._folder.add_line(METRICS, line)
        shown = "none" if line["reward"] is None else f"{line['reward']:.3f}"
        log.info("Step %d/%d: reward %s, %d faults, %.1fs", step, self.steps, shown, line["faulted"], line["seconds"])
        self._recent.append(line)
        alerts = health.alerts(list(self._recent))
        for alert in alerts:
            if alert not in self._alerts:
                log.warning("%s", alert.message)
        self._running, self._alerts = True, alerts
        self._update(step=step, last_step_time=now(), reward=line["reward"])

    def evaluation_due(self, step: int) -> bool:
        return step == self.steps or step % (self._spec.evaluation.every or self.steps) == 0

    def evaluated(self, step: int, groups: Groups) -> Json:
        if not groups:
            return {}
        self._keep_episodes("eval", step, groups)
        summary = summarise(groups)
        self._folder.add_line(EVALUATIONS, {"step": step, **summary})
        name = self._spec.evaluation.metric
        if (metric := metric_in(summary, name)) is not None:
            counts = {key: summary[key] for key in ("reward", "scored", "faulted")}
            score = Score(step=step, metric=None if name == "reward" else metric, **counts)
            log.info("Held-out reward after step %d: %.3f, over %d episodes", step, score.reward, score.scored)
            so_far = self.progress.evaluation or Evaluations(first=score, last=score, best=score)
            self._update(evaluation=so_far.after(score))
        else:
            log.warning("The evaluation after step %d gave no value for %s", step, name)
        return {"evaluation": summary}

    def checkpoint_due(self) -> bool:
        every, evaluation = self._spec.checkpoint.every, self.progress.evaluation
        if self.step == self.steps or (evaluation and evaluation.best.step == self.step):
            return True
        return self.step % every == 0 if isinstance(every, int) else time.monotonic() - self._saved_at >= seconds(every)

    def save(self, state: Json, content: Stream) -> None:
        self._store.save(self._record, self.progress, state, content)
        self._store.prune(self._spec.checkpoint.keep)
        self._saved_at = time.monotonic()
        log.info("Saved step %d", self.step)
        self._update(checkpoint=self._store.summary())

    def export(self, write: Callable[[Path], None]) -> None:
        with files.whole_folder(self._folder.path / "export", self._folder.path) as folder:
            write(folder)
            self._folder.require_current()
        self._update(export=f"{self._folder.uri}/export")

    def end(self, phase: Phase, reason: str, message: str) -> None:
        self._folder.write_status(self._status.in_phase(phase, reason, message, now()))

    def _keep_episodes(self, split: str, step: int, groups: Groups) -> None:
        lines = ({"group": number, **episode.to_json()} for number, group in enumerate(groups) for episode in group)
        self._folder.write_episodes(split, step, lines)
        episodes = [episode for group in groups for episode in group]
        if errors := [f"{episode.environment}: {episode.error}" for episode in episodes if episode.error]:
            log.warning("%d of %d episodes were faults. The first, in %s", len(errors), len(episodes), errors[0])
        self._faults.add(episodes)
        self._faults.check(last_chance=step == self.steps)

    def _update(self, **changes: object) -> None:
        self.progress = self.progress.but(**changes)
        phase = Phase.RUNNING if self._running else Phase.STARTING
        self._status = (
            self._status.with_progress(self.progress, self.steps).with_alerts(self._alerts, now()).but(phase=phase)
        )
        self._folder.write_status(self._status)
        self._publish(progress=self.progress, running=self._running, alerts=self._alerts)
