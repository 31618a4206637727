"""Shows the progress of a local run."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from rich import progress as rich_progress

from rljob_api.base import Json
from rljob_api.status import Alert, HeldOutResult, Progress
from rljob_cli import terminal

STOPPING_MESSAGE = "Saving after this step; Ctrl-C again to quit"


class ProgressDisplay:
    """Prints a line for each step, from the run's metrics.jsonl. In a terminal, it draws a progress bar below them."""

    def __init__(self, steps: int | None, folder: Path, with_bar: bool = True, benchmarks: Sequence[str] = ()) -> None:
        self._benchmarks = benchmarks
        self._total_steps = steps
        self._metrics_path = folder / "metrics.jsonl"
        self._metrics_offset = 0
        self._metrics_inode = 0
        self._shown_step: int | None = None
        self._shown_first_evaluation = False
        self._shown_stopping = False
        self._active_alert_types: set[str] = set()
        self._bar = rich_progress.Progress(
            rich_progress.SpinnerColumn(),
            rich_progress.TextColumn("{task.description:<20}", markup=False),
            rich_progress.BarColumn(),
            rich_progress.MofNCompleteColumn(),
            rich_progress.TimeElapsedColumn(),
            rich_progress.TimeRemainingColumn(),
            console=terminal.out,
            transient=True,
            speed_estimate_period=3600,
            refresh_per_second=4,
            disable=not (with_bar and terminal.out.is_terminal),
        )
        self._bar_task = self._bar.add_task("Checking", total=steps)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def show_alerts(self, alerts: Sequence[Alert]) -> None:
        """Prints those of the active alerts that were not active at the previous call."""
        for alert in alerts:
            if alert.type not in self._active_alert_types:
                terminal.notice(alert.message)
        self._active_alert_types = {alert.type for alert in alerts}

    def update(self, activity: str, progress: Progress | None, stopping: bool) -> None:
        """Prints the steps that have finished, and labels the bar with `activity`, such as "SendingWeights"."""
        activity_label = re.sub(r"(?<=.)([A-Z])", r" \1", activity).capitalize()
        self._bar.update(self._bar_task, description=STOPPING_MESSAGE if stopping else activity_label)
        if stopping and self._bar.disable and not self._shown_stopping:
            self._shown_stopping = True
            terminal.echo(f"{STOPPING_MESSAGE}.")
        if progress is None:
            return
        if self._shown_step is None or progress.step < self._shown_step:
            self._shown_step = progress.step
            self._metrics_offset = 0
            self._bar.reset(self._bar_task, completed=progress.step)
            if progress.step:
                terminal.echo(f"Resuming after step {progress.step}.")
        if progress.evaluation and self._total_steps and not self._shown_first_evaluation:
            self._shown_first_evaluation = True
            first = progress.evaluation.first
            text = first.describe_measure() if first.reward is None else first.describe_all()
            terminal.echo(f"Held-out {first.measure} before training: {text}")
            for name, benchmark in (first.benchmarks or {}).items():
                terminal.echo(f"  {name}: {benchmark.describe_all()}")
        if progress.step > self._shown_step:
            for step_metrics in self._read_metrics(after_step=self._shown_step, last_step=progress.step):
                terminal.echo(self._format_step(step_metrics, shows_loss=progress.loss is not None))
            self._shown_step = progress.step
            self._bar.update(self._bar_task, completed=progress.step)

    def _read_metrics(self, after_step: int, last_step: int) -> list[Json]:
        """Returns the metrics of the steps in (after_step, last_step], reading on from where the last call stopped."""
        new_metrics = []
        with self._metrics_path.open("rb") as file:
            inode = os.fstat(file.fileno()).st_ino
            if inode != self._metrics_inode:  # The driver replaces the file when a step is reported a second time.
                self._metrics_inode = inode
                self._metrics_offset = 0
            file.seek(self._metrics_offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                step_metrics = json.loads(line)
                if step_metrics["step"] > last_step:
                    break
                self._metrics_offset += len(line)
                if step_metrics["step"] > after_step:
                    new_metrics.append(step_metrics)
        return new_metrics

    def _format_step(self, step_metrics: Json, shows_loss: bool) -> str:
        step = str(step_metrics["step"]).rjust(len(str(self._total_steps)))
        if self._total_steps:
            step += f"/{self._total_steps}"
        figure = terminal.format_step_figure(step_metrics["reward"], step_metrics["loss"] if shows_loss else None)
        text = f"step {step}  {figure}  {step_metrics['seconds']:5.1f}s"
        if step_metrics.get("faulted"):
            text += f"  faults {step_metrics['faulted']}"
        if evaluation := step_metrics.get("evaluation"):
            benchmarks = {name: evaluation["environments"].get(name) for name in self._benchmarks}
            for name, summary in {"held-out": evaluation, **benchmarks}.items():
                if summary and HeldOutResult.is_in(summary):
                    text += f"  {name} {HeldOutResult.from_summary(summary).describe_all()}"
        return text
