"""kill -9 at any moment of saving and pruning."""

import os
import random
import signal
import subprocess
import sys
import time

from rljob.storage.backend import PendingFile
from rljob.storage.checkpoints import CheckpointStore
from tests.support import needs, recorders

FILES = ("weights-00001.safetensors", "exp_avg-00001.safetensors", "exp_avg_sq-00001.safetensors")


def content(step, name):
    return [f"{step} {name} {piece};".encode() * 500 for piece in range(8)]


def save_for_ever(path, attempt, saved):
    def file(name):
        return PendingFile(name, 1, lambda backend, at: backend.write(at, content(recorder.step, name)))

    recorder = recorders.start_attempt(path, attempt, checkpoint={"keep": 1})
    while True:
        recorder.progress = recorder.progress.updated(step=recorder.step + 1)
        recorders.save(recorder, map(file, FILES))
        os.write(saved, f"{recorder.step}\n".encode())


def kill_many(path):
    rng, interrupted = random.Random(0), 0
    for attempt in range(1, 101):
        reading, writing = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                save_for_ever(path, attempt, writing)
            finally:
                os._exit(1)
        os.close(writing)
        with os.fdopen(reading) as saved:
            saved.readline()
            started = time.monotonic()
            saved_lines = [saved.readline()]
            time.sleep(rng.uniform(0, 2) * (time.monotonic() - started))
            os.kill(pid, signal.SIGKILL)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
            saved_lines += saved.readlines()
        interrupted += any(path.glob(".partial-*"))
        found = CheckpointStore(recorders.folder_at(path)).all()
        assert len(found) == len(list(path.glob("checkpoints/*")))
        assert found[-1].step >= int(saved_lines[-1])
        for checkpoint in found:
            assert (checkpoint.find_damage(), checkpoint.manifest.state["at"]) == (None, checkpoint.step)
            assert all(
                (path / checkpoint.path / name).read_bytes() == b"".join(content(checkpoint.step, name))
                for name in FILES
            )
    assert interrupted > 30, "most kills must land in the middle of a write"


def test_a_killed_save_leaves_the_newest_whole_checkpoint_and_nothing_that_loads_wrong(tmp_path):
    """In a process of its own, which has no threads and so may fork."""
    script = f"import pathlib, sys; from {__name__} import kill_many; kill_many(pathlib.Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=needs.ROOT, check=True)
