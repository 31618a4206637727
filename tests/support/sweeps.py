"""Manifests and code for tests of sweeps."""

import json
import shutil

from tests.support import jobs, needs

SOURCES = ["own", "shared"]
CODE = """
import gymnasium

def make(env_config):
    env = gymnasium.make("CartPole-v1")
    env.unwrapped.length = env_config["length"]
    return env
"""


def write(folder, source, trials):
    """Writes sweep.yaml, evaluate-best.yaml and their code into the folder, and returns it.

    If `source` is "shared", they are copied from ../shared, and `trials` is ignored.
    """
    if source == "shared":
        return shutil.copytree(needs.shared("manifests"), folder)
    (folder / "code").mkdir(parents=True)
    (folder / "code/rods.py").write_text(CODE)
    template = {
        "steps": 2,
        "environments": [{"name": "rod", "gymnasium": {"class": "rods:make"}}],
        "code": {"path": "code"},
        "evaluation": {"episodes": 5},
    }
    parameters = [
        {"path": "environments[0].gymnasium.config.length", "min": 0.1, "max": 2},
        {"path": "algorithm.learningRate", "values": [1e-3, 1e-4]},
    ]
    spec = {"trials": trials, "parallel": 2, "parameters": parameters, "template": {"spec": template}}
    (folder / "sweep.yaml").write_text(json.dumps(jobs.manifest(spec, "pole") | {"kind": "RLSweep"}))
    spec = {"mode": "evaluate", "from": {"sweep": "pole", "checkpoint": "best"}, "evaluation": {"episodes": 10}}
    (folder / "evaluate-best.yaml").write_text(json.dumps(jobs.manifest(spec, "pole-best")))
    return folder
