"""Sends a run's metrics to its experiment trackers. A slow or failing tracker neither delays nor fails a step."""

import contextlib
import hashlib
import json
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from functools import partial

from rljob.storage.backend import split_lines
from rljob.storage.folder import RunFolder, RunRecord, marker_path
from rljob.storage.layout import EVALUATIONS_FILE, METRICS_FILE
from rljob.telemetry import mlflow_tracker, wandb_tracker
from rljob.telemetry.flatten import leaves
from rljob.telemetry.tracker import TrackedRun, TrackedStep, Tracker, TrackerError
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec.tracking import TrackingSpec
from rljob_api.status import TRACKER_DOWN, Alert, Phase

log = logging.getLogger(__name__)
# This many latest lines of metrics.jsonl are kept in memory.
MAX_RECENT_LINES = 100
INITIAL_BACKOFF_SECONDS = 1.0
MAX_BACKOFF_SECONDS = 60.0
# The parts of the spec that a run's ID is derived from, and the suffixes of the paths within them that are left out.
# The IDs of stored runs depend on both, so neither may ever change.
_RUN_ID_FIELDS = (
    "mode",
    "seed",
    "from",
    "model",
    "network",
    "environments",
    "algorithm",
    "sampling",
    "evaluation",
    "code",
    "entrypoint",
)
_RUN_ID_IGNORED_SUFFIXES = (
    "spec.evaluation.every",
    "spec.evaluation.video",
    "spec.model.name",
    "lora.merge",
    ".maxStaleness",
    ".path",
    ".evalPath",
    ".tasks.tests",
    ".timeout",
    ".concurrency",
)


def check(settings: TrackingSpec, folder: RunFolder | None) -> None:
    """Refuses tracker settings that can never work. It contacts no server, since one that is down may recover."""
    if settings.mlflow:
        mlflow_tracker.server_uri(settings.mlflow)
    if settings.wandb and wandb_tracker.is_offline() and folder and not folder.backend.supports_rename:
        raise Refusal(
            Reason.INVALID_SPEC, "With WANDB_MODE=offline, spec.tracking.wandb needs the run on a volume, to write to."
        )


class Trackers:
    """Feeds each tracker in spec.tracking on its own thread.

    A tracker that fails is retried with backoff, and then catches up from memory or from the run folder. `last_step`
    is the last step that the folder's metrics and evaluations already hold.
    """

    def __init__(
        self, settings: TrackingSpec | None, record: RunRecord, run_id: str, folder: RunFolder, last_step: int
    ) -> None:
        self._folder = folder
        self._last_step = last_step
        self._recent_lines: deque[Json] = deque(maxlen=MAX_RECENT_LINES)
        self._changed = threading.Condition()
        self._final_phase: Phase | None = None
        """Set by `close`, which tells the threads to finish."""
        self._errors: dict[str, str] = {}
        """A message for each tracker that is failing now, by its name."""
        factories = _tracker_factories(settings, TrackedRun(run_id, record, folder)) if settings else ()
        self._threads = [
            threading.Thread(target=self._feed_with_retries, args=(name, create), name=name, daemon=True)
            for name, create in factories
        ]
        for thread in self._threads:
            thread.start()

    def add(self, line: Json) -> None:
        """Queues a step's metrics for every tracker. The line must already be recorded in the run folder."""
        with self._changed:
            self._recent_lines.append(line)
            self._last_step = line["step"]
            self._changed.notify_all()

    def alerts(self) -> list[Alert]:
        """Returns one alert that names all failing trackers, or none if all work."""
        errors = " ".join(self._errors.copy().values())
        if not errors:
            return []
        return [Alert(type=TRACKER_DOWN, reason=Reason.FAILING, message=f"{errors} It catches up once it works.")]

    def close(self, phase: Phase, timeout: float) -> None:
        """Waits up to `timeout` seconds for the trackers to log the remaining steps and the final status.phase."""
        with self._changed:
            self._final_phase = phase
            deadline = time.monotonic() + timeout
            self._changed.notify_all()
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive() or thread.name in self._errors:
                log.warning("%s may lack the last steps. metrics.jsonl has them all.", thread.name)

    def _feed_with_retries(self, name: str, create_tracker: Callable[[], Tracker]) -> None:
        """Runs one tracker's thread. After `close`, a failing tracker is tried once more."""
        tracker = None
        backoff = INITIAL_BACKOFF_SECONDS
        while True:
            is_last_try = self._final_phase is not None
            try:
                tracker = tracker or create_tracker()
                self._feed(name, tracker)
                return
            except Exception as error:  # Training continues whatever a tracker's client raises.
                # The message of any other exception may contain a URL with a password.
                cause = str(error) if isinstance(error, TrackerError) else type(error).__name__
                backoff = min(2 * backoff, MAX_BACKOFF_SECONDS) if name in self._errors else INITIAL_BACKOFF_SECONDS
                self._errors[name] = f"{name} fails: {cause}."
            if is_last_try:
                return
            with self._changed:
                self._changed.wait_for(lambda: self._final_phase, backoff)

    def _feed(self, name: str, tracker: Tracker) -> None:
        """Opens a tracker, and sends it every step that it lacks until `close` is called."""

        def has_work() -> bool:
            return self._last_step > logged_step or self._final_phase is not None

        logged_step = tracker.open()
        while True:
            with self._changed:
                self._changed.wait_for(has_work)
                recent_lines = list(self._recent_lines)
                last_step = self._last_step
                final_phase = self._final_phase
            memory_suffices = logged_step >= last_step or (recent_lines and recent_lines[0]["step"] <= logged_step + 1)
            lines = recent_lines if memory_suffices else self._stored_lines()
            for line in lines:
                if logged_step < line["step"] <= last_step:
                    tracker.log(TrackedStep.of(line))
            logged_step = max(logged_step, last_step)
            self._errors.pop(name, None)
            if final_phase:
                tracker.close(final_phase)
                return

    def _stored_lines(self) -> Iterator[Json]:
        """Yields the lines of metrics.jsonl, preceded by a line of step 0 for the evaluation before training."""
        self._folder.flush()
        with contextlib.closing(self._read_lines(EVALUATIONS_FILE)) as evaluations:
            first = next(evaluations, None)
            if first and first["step"] == 0:
                yield {"step": 0, "evaluation": first | {"step": None}}
        yield from self._read_lines(METRICS_FILE)

    def _read_lines(self, name: str) -> Generator[Json, None, None]:
        yield from map(json.loads, split_lines(self._folder.backend.read(name)))


def _tracker_factories(settings: TrackingSpec, run: TrackedRun) -> Iterator[tuple[str, Callable[[], Tracker]]]:
    """Yields the display name of each enabled tracker, and a function that creates it."""

    def create_tensorboard() -> Tracker:
        from rljob.telemetry.tensorboard_tracker import TensorBoardTracker

        return TensorBoardTracker(run)

    if settings.tensorboard:
        yield "TensorBoard", create_tensorboard
    if settings.mlflow:
        yield "MLflow", partial(mlflow_tracker.MLflowTracker, run, settings.mlflow)
    if settings.wandb:
        yield "Weights & Biases", partial(wandb_tracker.WandbTracker, run, settings.wandb)


def derive_run_id(record: RunRecord, folder: RunFolder) -> str:
    """Derives the trackers' ID for a run that has none stored in a checkpoint.

    A folder that starts again from scratch with different settings gets a different ID.
    """
    fields = leaves({part: record.spec.get(part) for part in _RUN_ID_FIELDS}, ".", "spec")
    # False and empty values are left out. Otherwise a field that a later release adds would change the ID.
    identity = {path: value for path, value in fields if value and not path.endswith(_RUN_ID_IGNORED_SUFFIXES)}
    # The first attempt's marker is random, so a folder that is deleted and created again gets a new ID.
    marker = folder.content(marker_path(min(folder.attempts()))) or folder.uri.encode()
    return hashlib.sha256(marker + json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
