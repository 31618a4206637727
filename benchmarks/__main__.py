"""Runs the benchmarks that are named, or all, and adds their results to build/bench.json. A higher ratio is better.

A benchmark with several cases takes them after a colon, as in learning:ppo,async.
"""

import importlib
import json
import sys
from pathlib import Path

from benchmarks import turns

ON_GPUS = ("grpo", "trainer", "rollouts")
PARTS = (
    *ON_GPUS,
    "asynchrony",
    "cartpole",
    "start",
    "ceiling",
    "learning",
    "seeds",
    "data_memory",
    "trainer_memory",
    "long_run",
    "report",
    "control",
    "large_observations",
    "sandboxes",
    "scale",
)
RESULTS = Path(__file__).parents[1] / "build" / "bench.json"

if __name__ == "__main__":
    asked = [part.replace(":", ",").split(",") for part in sys.argv[1:] or (ON_GPUS if turns.GPU else PARTS)]
    if unknown := {name for name, *_ in asked} - set(PARTS):
        sys.exit(f"There is no benchmark {unknown.pop()}. There are: {', '.join(PARTS)}")
    results = {each["name"]: each for each in json.loads(RESULTS.read_text())} if RESULTS.exists() else {}
    new = [result for name, *cases in asked for result in importlib.import_module(f"benchmarks.{name}").run(*cases)]
    for result in new:
        spread = " ({:.2f} to {:.2f})".format(*result["spread"]) if "spread" in result else ""
        print(f"{result['name']}: {result['ratio']:.2f}{spread}, against a target of {result['target']}")
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(list((results | {each["name"]: each for each in new}).values()), indent=2) + "\n")
    sys.exit(any(result["ratio"] < result["target"] for result in new))
