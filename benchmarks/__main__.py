"""Runs the named benchmarks, or all of them, and merges their results into build/bench.json.

Each benchmark is a module whose `run` returns or yields results, each with a `name`, a `ratio` and a `target`. A higher
ratio is better. To select cases of a benchmark, list them after a colon, as in learning:ppo,async.
"""

import importlib
import json
import sys
from pathlib import Path

from benchmarks import comparison

GPU_BENCHMARKS = ("grpo", "trainer", "rollouts", "turns", "sft")
BENCHMARKS = (
    *GPU_BENCHMARKS,
    "asynchrony",
    "kv_cache",
    "cartpole",
    "start",
    "ceiling",
    "learning",
    "images",
    "seeds",
    "distillation",
    "reward_model",
    "data_memory",
    "trainer_memory",
    "expert_parallel",
    "checkpoints",
    "long_run",
    "report",
    "gym",
    "large_observations",
    "sandboxes",
    "scale",
)
RESULTS_FILE = Path(__file__).parents[1] / "build" / "bench.json"


def main(arguments):
    """Runs the benchmarks, stores their results, and returns whether any missed its target."""
    if not arguments:
        arguments = GPU_BENCHMARKS if comparison.GPU else BENCHMARKS
    selected = [argument.replace(":", ",").split(",") for argument in arguments]
    if unknown := {name for name, *_ in selected} - set(BENCHMARKS):
        sys.exit(f"There is no benchmark {unknown.pop()}. There are: {', '.join(BENCHMARKS)}")
    stored_results = json.loads(RESULTS_FILE.read_text()) if RESULTS_FILE.exists() else []
    new_results = []
    for name, *cases in selected:
        new_results += importlib.import_module(f"benchmarks.{name}").run(*cases)
    for result in new_results:
        spread = " ({:.2f} to {:.2f})".format(*result["spread"]) if "spread" in result else ""
        print(f"{result['name']}: {result['ratio']:.2f}{spread}, against a target of {result['target']}")
    RESULTS_FILE.parent.mkdir(exist_ok=True)
    results_by_name = {result["name"]: result for result in stored_results + new_results}
    RESULTS_FILE.write_text(json.dumps(list(results_by_name.values()), indent=2) + "\n")
    return any(result["ratio"] < result["target"] for result in new_results)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
