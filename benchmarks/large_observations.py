"""Checks that a job with observations of 3 MiB peaks at less than 1.5 times its raw batch above its idle memory."""

import contextlib
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import jobs, runs

TRANSITIONS = 256
OBSERVATION_BYTES = 3 * 2**20
MAX_BATCHES = 1.5
CODE = """
import gymnasium, numpy

class Noise(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (1024, 1024, 3), numpy.uint8)
    action_space = gymnasium.spaces.MultiDiscrete([827, 827, 9])

    def reset(self, *, seed, options):
        return numpy.full((1024, 1024, 3), seed % 256, numpy.uint8), {}

    def step(self, action):
        return self.reset(seed=action[0], options={})[0], action[2], action[2] == 0, False, {}
"""


def memory(pid):
    """Returns the bytes that a process's descendants use, without mapped files. Ray's object store counts once."""
    total = 0
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(OSError):
            rows = (line.split() for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines())
            total += 1024 * sum(int(row[1]) for row in rows if row[0] in ("Pss_Anon:", "Pss_Shmem:"))
    return total


def measure(manifest, output):
    """Runs the job, and returns its memory just before the first transition and its peak until the last step."""
    idle = 0
    peak = 0
    with subprocess.Popen([*runs.RLJOB, "run", manifest, "--output", output], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and runs.steps_done(output) < 2:
            current = memory(process.pid)
            # The first evaluation starts once every process is up, and no batch exists until that evaluation ends.
            if not (output / "episodes/eval-00000000.jsonl").exists():
                idle = current
            peak = max(peak, current)
            time.sleep(0.05)
    assert process.returncode == 0, runs.logs(output)
    return idle, peak


def run(manifest=None):
    with tempfile.TemporaryDirectory() as scratch:
        code = Path(scratch, "code")
        code.mkdir()
        (code / "noise.py").write_text(CODE)
        spec = {
            "steps": 2,
            "environments": [{"name": "noise", "gymnasium": {"class": "noise:Noise", "maxTurns": 16}}],
            "code": {"path": "code"},
            "algorithm": {"transitionsPerStep": TRANSITIONS, "epochs": 1},
            "evaluation": {"episodes": 1},
        }
        idle, peak = measure(manifest or jobs.write(Path(scratch), spec), Path(scratch, "run"))
    batches = (peak - idle) / (TRANSITIONS * OBSERVATION_BYTES)
    print(f"Idle: {idle / 2**20:.0f} MiB. Peak: {peak / 2**20:.0f} MiB, or {batches:.2f} raw batches more.")
    return [{"name": "large_observations", "ratio": MAX_BATCHES / batches, "target": 1}]
