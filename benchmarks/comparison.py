"""Compares implementations by running them alternately, so that all see the same machine conditions."""

import json
import os
import statistics
import subprocess
import sys

from tests.support import needs

GPU = bool(os.environ.get("RLJOB_BENCH_GPU"))
# RLJob's actors enable huge pages for themselves. The peers, and a trainer without Ray, inherit the setting from here.
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
ROUNDS = int(os.environ.get("RLJOB_BENCH_ROUNDS", "3"))


def alternate(*sides):
    """Calls each function once per round, with the round's number as its seed. Returns each one's list of results."""
    results = [[] for _ in sides]
    for seed in range(ROUNDS):
        for side, side_results in zip(sides, results, strict=True):
            side_results.append(side(seed))
            print(f"  round {seed + 1}, {side.__name__}: {side_results[-1]}", flush=True)
    return results


def median_ratio(name, numerators, denominators, target):
    """Returns a benchmark result with the median, minimum and maximum of the rounds' ratios."""
    ratios = [numerator / denominator for numerator, denominator in zip(numerators, denominators, strict=True)]
    print(
        f"{name}: {statistics.median(numerators):,.2f} and {statistics.median(denominators):,.2f}, as medians",
        flush=True,
    )
    return {
        "name": f"{name} (GPU)" if GPU else name,
        "ratio": statistics.median(ratios),
        "spread": [min(ratios), max(ratios)],
        "target": target,
    }


def run_peer(name, settings, packages=None):
    """Runs a module of benchmarks.peers in a subprocess, and returns its result.

    The module reads `settings` as JSON from its input, and prints a line of JSON last. `packages` is its PYTHONPATH.
    """
    variables = os.environ | ({"PYTHONPATH": packages} if packages else {})
    command = [sys.executable, "-m", f"benchmarks.peers.{name}"]
    result = subprocess.run(command, input=json.dumps(settings), capture_output=True, text=True, env=variables)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(next(line for line in reversed(result.stdout.splitlines()) if line.startswith("{")))


def tool_path(name):
    """Installs a tool with tests/rig/tools if necessary, and returns its path."""
    return subprocess.check_output([needs.ROOT / "tests/rig/tools", name], text=True).strip()
