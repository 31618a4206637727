"""TensorBoard's events, in the run's folder. Each attempt writes them anew, so no step that was lost stays in them."""

import io
import time

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rljob.telemetry.tracker import TrackedRun, TrackedStep
from rljob_api.status import Phase

FOLDER = "tensorboard"


class TensorBoardTracker:
    def __init__(self, run: TrackedRun) -> None:
        self._folder = run.folder

    def open(self) -> int:
        now, older = time.time(), [name for name in self._folder.names(FOLDER) if name.endswith(".rljob")]
        self._name = f"{FOLDER}/events.out.tfevents.{int(now * 1000)}.rljob"
        # A TensorBoard that is open forgets what it has from this step on.
        start = Event(wall_time=now, step=0, session_log=SessionLog(status=SessionLog.START))
        self._folder.recorder.start_log(
            self._name, lambda: map(_framed, [Event(wall_time=now, file_version="brain.Event:2"), start])
        )
        for name in older:
            self._folder.recorder.remove(f"{FOLDER}/{name}")
        return -1

    def log(self, step: TrackedStep) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in step.figures.items()]
        event = Event(wall_time=step.time.timestamp(), step=step.number, summary=Summary(value=values))
        self._folder.recorder.add(self._name, _framed(event))

    def close(self, phase: Phase) -> None:
        self._folder.flush()


def _framed(event: Event) -> bytes:
    RecordWriter(frame := io.BytesIO()).write(event.SerializeToString())
    return frame.getvalue()
