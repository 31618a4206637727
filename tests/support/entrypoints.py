"""Manifests and code for jobs with an entrypoint."""

import shutil
import subprocess
from pathlib import Path

import yaml

from tests.support import jobs, needs

SMALL = {"resources": {"requests": {"cpu": "100m", "memory": "512Mi"}}}
# An entrypoint that counts steps in a Ray actor, and reports and checkpoints the count from there.
COUNTER = """
import os, sys, time, ray
from rljob import client

@ray.remote
class Counter:
    def count(self):
        import pace
        state = {"count": 0}
        client.restore(lambda folder: state.update(count=int((folder / "deep/count").read_text())))
        print("Counting from", state["count"])

        def save(folder):
            (folder / "deep").mkdir()
            (folder / "deep/count").write_text(str(state["count"]))

        while True:
            pace.step(state["count"])
            state["count"] += 1
            client.report(state["count"] / 10, save=save, loss=1 / state["count"])

ray.get(Counter.remote().count.remote())
"""
SLEEP = "import time\n\ndef step(count):\n    time.sleep(1)\n"


def counter(folder, name="test", pace=SLEEP, **changes):
    """Writes a job that runs COUNTER, and returns the manifest's path.

    `pace` is the source of a module whose `step(count)` is called before each step.
    """
    code = folder / f"{name}-code"
    code.mkdir()
    (code / "count.py").write_text(COUNTER)
    (code / "pace.py").write_text(pace)
    spec = {
        "entrypoint": {"command": ["python", "count.py"]} | changes.pop("entrypoint", {}),
        "code": {"path": code.name},
    }
    return jobs.write(folder, spec | {"checkpoint": {"every": 1}, "trainer": SMALL, "driver": SMALL} | changes, name)


def rllib(folder, **changes):
    """Writes the RLlib example, and returns the manifest's path.

    Its requirements are wheels in its code folder, because the tests cannot reach a package index.
    """
    result = subprocess.run([needs.ROOT / "tests/rig/tools", "rllib"], capture_output=True, text=True)
    if result.returncode:
        needs.missing(result.stderr.strip()[-500:])
    spec = yaml.safe_load((needs.ROOT / "examples/rllib.yaml").read_text())["spec"]
    shutil.copytree(needs.ROOT / "examples/rllib", folder / "rllib")
    wheels = [Path(shutil.copy(wheel, folder / "rllib")) for wheel in Path(result.stdout.strip()).glob("*.whl")]
    spec["code"]["requirements"] = [wheel.name for wheel in wheels]
    spec["pod"] = {"env": [{"name": "PIP_NO_INDEX", "value": "1"}]}
    return jobs.write(folder, spec | changes, "rllib")
