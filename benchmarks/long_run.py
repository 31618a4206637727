"""Checks that the memory of the driver and the actors, and the size of the status, stay flat over 2,000 small steps."""

import contextlib
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from tests.support import jobs, runs, tiny

STEPS = 2000
WINDOW = 200
PROCESSES = ("rljob.driver", "ray::TrainerActor", "ray::EngineActor", "ray::RolloutActor", "gcs_server --", "raylet --")
# The allowed growth from the second window of steps to the last. During the first, caches are still filling.
MAX_GROWTH = 1.03


def sizes(pid, output):
    """Returns the size of status.json and each process's memory without mapped files, in bytes."""
    bytes_by_name = {"status.json": (output / "status.json").stat().st_size}
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            command = " ".join(process.cmdline()[:4])
            memory = process.memory_info()
            bytes_by_name |= {name.strip(" -"): memory.rss - memory.shared for name in PROCESSES if name in command}
    return bytes_by_name


def run():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "tasks.jsonl").write_text(tiny.tasks_text())
        # The entropy bonus makes every step train. The job also evaluates, saves and prunes throughout. It learns too
        # slowly for the reward to rise, so the status has the FlatReward condition in every window that is compared.
        algorithm = {
            "groupSize": 4,
            "groupsPerStep": 2,
            "learningRate": 1e-7,
            "maxStaleness": 1,
            "loss": {"entropy": 0.01},
        }
        spec = tiny.spec(
            tiny.make_model(folder / "model"),
            "tasks.jsonl",
            steps=STEPS,
            algorithm=algorithm,
            evaluation={"episodes": 8, "every": 50},
            checkpoint={"every": 10},
            inference={"engine": "transformers"},
        )
        samples = defaultdict(lambda: defaultdict(list))
        output = folder / "run"
        command = [*runs.RLJOB, "run", jobs.write(folder, spec), "--output", output]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                if runs.steps_done(output):
                    step = runs.status(output)["step"]
                    if step < STEPS - 10:
                        for name, size in sizes(process.pid, output).items():
                            samples[name][step // WINDOW].append(size)
                time.sleep(2)
        assert (process.returncode, runs.status(output)["restarts"]) == (0, 0), runs.logs(output)

    assert len(samples) == len(PROCESSES) + 1, list(samples)
    results = []
    for name, windows in samples.items():
        medians = [statistics.median(windows[window]) for window in range(1, STEPS // WINDOW)]
        print(
            f"{name:20}",
            *(f"{median:.0f} B" if name == "status.json" else f"{median / 2**20:.1f}" for median in medians),
        )
        results.append(
            {"name": f"long_run/{name}", "ratio": medians[0] / medians[-1], "target": round(1 / MAX_GROWTH, 3)}
        )
    return results
