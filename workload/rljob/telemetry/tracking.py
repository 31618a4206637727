"""Keeps each tracker up with the run, on a thread of its own. One that was down catches up from the run's folder."""

import contextlib
import hashlib
import json
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from functools import partial

from rljob_api.reasons import Reason

from rljob.storage.backend import lines_of
from rljob.storage.folder import EVALUATIONS, METRICS, RunFolder, RunRecord
from rljob.telemetry import mlflow_tracker, wandb_tracker
from rljob.telemetry.flatten import leaves
from rljob.telemetry.tracker import TrackedRun, TrackedStep, Tracker, TrackerError
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.spec.tracking import Tracking
from rljob_api.status import TRACKER_DOWN, Alert, Phase

log = logging.getLogger(__name__)
KEPT_LINES = 100
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0
# The ids of stored runs follow from these two, so they never change.
_IN_ID = (
    *("mode", "seed", "from", "model", "network", "environments", "algorithm", "sampling", "evaluation", "code"),
    "entrypoint",
)
_NOT_IN_ID = (
    *("spec.evaluation.every", "spec.evaluation.video", "spec.model.name", "lora.merge", ".maxStaleness"),
    *(".path", ".evalPath", ".tasks.tests", ".timeout", ".concurrency"),
)


def check(settings: Tracking, folder: RunFolder | None) -> None:
    """Only what cannot mend itself. A server may be down now, and up by the first step."""
    if settings.mlflow:
        mlflow_tracker.address(settings.mlflow)
    if settings.wandb and wandb_tracker.is_offline() and folder and not folder.place.renames:
        raise Refusal(
            Reason.INVALID_SPEC, "With WANDB_MODE=offline, spec.tracking.wandb needs the run on a volume, to write to."
        )


class Trackers:
    def __init__(
        self, settings: Tracking | None, record: RunRecord, run_id: str, folder: RunFolder, last_step: int
    ) -> None:
        """`last_step` is the last that the folder's logs hold."""
        self._folder, self._last = folder, last_step
        self._recent: deque[Json] = deque(maxlen=KEPT_LINES)
        self._changed = threading.Condition()
        self._phase: Phase | None = None
        self._down: dict[str, str] = {}
        self._threads = [
            threading.Thread(target=self._follow, args=each, name=each[0], daemon=True)
            for each in (_chosen(settings, TrackedRun(run_id, record, folder)) if settings else ())
        ]
        for thread in self._threads:
            thread.start()

    def add(self, line: Json) -> None:
        """Once it is recorded in the folder."""
        with self._changed:
            self._recent.append(line)
            self._last = line["step"]
            self._changed.notify_all()

    def alerts(self) -> list[Alert]:
        said = " ".join(self._down.copy().values())
        return (
            [Alert(type=TRACKER_DOWN, reason=Reason.FAILING, message=f"{said} It catches up once it works.")]
            if said
            else []
        )

    def close(self, phase: Phase, patience: float) -> None:
        with self._changed:
            self._phase, deadline = phase, time.monotonic() + patience
            self._changed.notify_all()
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive() or thread.name in self._down:
                log.warning("%s may lack the last steps. metrics.jsonl has them all.", thread.name)

    def _follow(self, name: str, make: Callable[[], Tracker]) -> None:
        tracker, pause = None, FIRST_PAUSE
        while True:
            last_try = self._phase is not None
            try:
                self._feed(name, tracker := tracker or make())
                return
            except Exception as error:  # Whatever a tracker's client raises, training goes on.
                # Others' messages may quote an address with its password.
                cause = str(error) if isinstance(error, TrackerError) else type(error).__name__
                pause = min(2 * pause, LONGEST_PAUSE) if name in self._down else FIRST_PAUSE
                self._down[name] = f"{name} fails: {cause}."
            if last_try:
                return
            with self._changed:
                self._changed.wait_for(lambda: self._phase, pause)

    def _feed(self, name: str, tracker: Tracker) -> None:
        def has_news() -> bool:
            return self._last > has or self._phase is not None

        has = tracker.open()
        while True:
            with self._changed:
                self._changed.wait_for(has_news)
                recent, last, phase = list(self._recent), self._last, self._phase
            in_memory = has >= last or (recent and recent[0]["step"] <= has + 1)
            for line in recent if in_memory else self._stored():
                if has < line["step"] <= last:
                    tracker.log(TrackedStep.of(line))
            has = max(has, last)
            self._down.pop(name, None)
            if phase:
                tracker.close(phase)
                return

    def _stored(self) -> Iterator[Json]:
        self._folder.flush()
        with contextlib.closing(self._lines(EVALUATIONS)) as evaluations:
            if (first := next(evaluations, None)) and first["step"] == 0:
                yield {"step": 0, "evaluation": first | {"step": None}}
        yield from self._lines(METRICS)

    def _lines(self, name: str) -> Generator[Json, None, None]:
        yield from map(json.loads, lines_of(self._folder.place.read(name)))


def _chosen(settings: Tracking, run: TrackedRun) -> Iterator[tuple[str, Callable[[], Tracker]]]:
    def tensorboard() -> Tracker:
        from rljob.telemetry.tensorboard_tracker import TensorBoardTracker

        return TensorBoardTracker(run)

    if settings.tensorboard:
        yield "TensorBoard", tensorboard
    if settings.mlflow:
        yield "MLflow", partial(mlflow_tracker.MLflowTracker, run, settings.mlflow)
    if settings.wandb:
        yield "Weights & Biases", partial(wandb_tracker.WandbTracker, run, settings.wandb)


def first_id(record: RunRecord, folder: RunFolder) -> str:
    """The id of a run whose checkpoint holds none. A folder that starts afresh with other settings gets another."""
    settings = leaves({part: record.spec.get(part) for part in _IN_ID}, ".", "spec")
    # Not whatever is false or empty, or a field that a later release adds would make it another run.
    identity = {path: value for path, value in settings if value and not path.endswith(_NOT_IN_ID)}
    # The first attempt's mark is random, so a folder that is removed and made again holds another run.
    mark = folder.content(f"attempts/{min(folder.attempts())}") or folder.uri.encode()
    return hashlib.sha256(mark + json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
