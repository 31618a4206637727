"""Writes TensorBoard event files to the run folder."""

import io
import time

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rljob.telemetry.tracker import TrackedRun, TrackedStep
from rljob_api.status import Phase

FOLDER = "tensorboard"


class TensorBoardTracker:
    """A `Tracker` that rewrites the whole event file in each attempt, so that steps lost in a restart disappear."""

    def __init__(self, run: TrackedRun) -> None:
        self._folder = run.folder

    def open(self) -> int:
        now = time.time()
        old_files = [name for name in self._folder.names(FOLDER) if name.endswith(".rljob")]
        self._path = f"{FOLDER}/events.out.tfevents.{int(now * 1000)}.rljob"
        version = Event(wall_time=now, file_version="brain.Event:2")
        # This event makes a running TensorBoard discard what it has loaded from step 0 on.
        session_start = Event(wall_time=now, step=0, session_log=SessionLog(status=SessionLog.START))
        self._folder.writer.start_log(self._path, lambda: map(_to_tfrecord, [version, session_start]))
        for name in old_files:
            self._folder.writer.remove(f"{FOLDER}/{name}")
        return -1

    def log(self, step: TrackedStep) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in step.metrics.items()]
        event = Event(wall_time=step.time.timestamp(), step=step.number, summary=Summary(value=values))
        self._folder.writer.append(self._path, _to_tfrecord(event))

    def close(self, phase: Phase) -> None:
        self._folder.flush()


def _to_tfrecord(event: Event) -> bytes:
    buffer = io.BytesIO()
    RecordWriter(buffer).write(event.SerializeToString())
    return buffer.getvalue()
