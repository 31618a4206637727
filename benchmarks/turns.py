"""Runs two sides in turn, so that both meet the same machine, and gives their ratio with its spread."""

import json
import os
import statistics
import subprocess
import sys

from tests.support import needs

GPU = bool(os.environ.get("RLJOB_BENCH_GPU"))
# Our actors set this for themselves. The peers, and a trainer without Ray, get it from here.
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
ROUNDS = int(os.environ.get("RLJOB_BENCH_ROUNDS", "3"))


def in_turn(*sides):
    """Each side takes the round's number as its seed. Returns each one's results."""
    found = [[] for _ in sides]
    for seed in range(ROUNDS):
        for side, own in zip(sides, found, strict=True):
            own.append(side(seed))
            print(f"  round {seed + 1}, {side.__name__}: {own[-1]}", flush=True)
    return found


def ratio(name, above, below, target):
    """The median of the rounds' ratios."""
    ratios = [each / other for each, other in zip(above, below, strict=True)]
    print(f"{name}: {statistics.median(above):,.2f} and {statistics.median(below):,.2f}, as medians", flush=True)
    return {
        "name": name + " (GPU)" * GPU,
        "ratio": statistics.median(ratios),
        "spread": [min(ratios), max(ratios)],
        "target": target,
    }


def peer(name, given, packages=None):
    """In a process of its own, which reads JSON and ends its output with a line of it."""
    variables = os.environ | ({"PYTHONPATH": packages} if packages else {})
    command = [sys.executable, "-m", f"benchmarks.peers.{name}"]
    done = subprocess.run(command, input=json.dumps(given), capture_output=True, text=True, env=variables)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(next(line for line in reversed(done.stdout.splitlines()) if line.startswith("{")))


def tool(name):
    return subprocess.check_output([needs.ROOT / "tests/rig/tools", name], text=True).strip()
