"""Runs checks and measurements on one GPU, without a network, Ray or vLLM.

Usage: python -m benchmarks.gpu_offline WHEELS REPORT

Each check or measurement is a "part", with its own process and deadline. The report is rewritten after each part. On a
machine without an NVIDIA device, the same parts run on the CPU as a rehearsal, at small sizes and with longer
deadlines.
"""

import contextlib
import glob
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from benchmarks.released import PACKAGES

ROOT = Path(__file__).parents[2]
REHEARSAL = not (glob.glob("/dev/nvidia[0-9]*") or glob.glob("/dev/nvidiactl"))
DEADLINE_FACTOR = 4 if REHEARSAL else 1
TOTAL_SECONDS = 465 * DEADLINE_FACTOR
# The time that is reserved for each remaining part, in case an earlier one hangs.
RESERVED_SECONDS = 45 * DEADLINE_FACTOR
# Checks only pass or fail, so they can share the GPU. Measurements run one at a time.
CHECKS = (
    "checks:trainer_tests",
    "checks:memory_tests",
    "checks:job_tests",
    "checks:kernel_tests",
    "checks:turn_tests",
    "checks:other_tests",
    "checks:learning",
    "checks:gsm8k",
)
# The hardware tests fill the GPU's memory, so they too need it for themselves.
MEASUREMENTS = ("measurements:trainer", "checks:hardware_tests", "measurements:turns", "measurements:saving")


def install(wheels, site):
    """Installs the wheels into `site`, and returns environment variables that make them and the checkout importable."""
    if files := sorted(wheels.glob("*.whl")):
        pip = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-index",
            "--no-deps",
            "--root-user-action=ignore",
        ]
        subprocess.run([*pip, "--target", site, *files], check=True)
    else:
        print(f"There are no wheels in {wheels}. Run `make gpu-wheels` where there is a network, and bring them.")
    path = os.pathsep.join(map(str, [site, ROOT, *(ROOT / package for package in PACKAGES)]))
    variables = {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "RLJOB_GPU_WHEELS": str(wheels)}
    if REHEARSAL:
        variables["RLJOB_GPU_REHEARSAL"] = "1"
    return os.environ | variables


def run_part(part, variables, scratch, deadline):
    """Runs one part in a subprocess until the deadline, and returns its name and its entry in the report."""
    name = part.partition(":")[2]
    started = time.monotonic()
    folder = scratch / name
    folder.mkdir()
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-u", "-m", "benchmarks.gpu_offline.part", part, folder]
        process = subprocess.Popen(command, env=variables, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
    try:
        code = process.wait(max(deadline - started, 0))
        error = f"It ended with code {code}." if code else None
    except subprocess.TimeoutExpired:
        error = "It ran out of time."
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    entry = {"passed": error is None, "seconds": round(time.monotonic() - started, 1)}
    results_file = folder / "results.json"
    if results_file.exists():
        entry |= json.loads(results_file.read_text())
    if error:
        entry |= {"error": error, "log": (folder / "log").read_text(errors="replace")[-6000:]}
    return name, entry


@contextlib.contextmanager
def shared_gpu():
    """Has another process hold some GPU memory. Otherwise a job's device test would take nearly all that is free."""
    if REHEARSAL:
        yield
        return
    hold = "import torch; held = torch.empty(3 * 2**30, dtype=torch.uint8, device='cuda'); print(); open(0).read()"
    with subprocess.Popen([sys.executable, "-u", "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield


def main(wheels, report_file):
    """Runs all parts, and returns whether any failed."""
    started = time.monotonic()
    versions = {"python": sys.version.split()[0]} | {name: metadata.version(name) for name in ("torch", "transformers")}
    report = {"rehearsal": REHEARSAL, "versions": versions, "parts": {}}
    report_file.parent.mkdir(parents=True, exist_ok=True)
    if REHEARSAL:
        print("This machine has no GPU. This is a rehearsal, and its results say nothing about a GPU.", flush=True)

    def record(name, entry):
        report["parts"][name] = entry
        report["seconds"] = round(time.monotonic() - started)
        report_file.write_text(json.dumps(report, indent=2) + "\n")
        shown = {key: value for key, value in entry.items() if key not in ("log", "testErrors")}
        print(f"{name}: {json.dumps(shown)}\n{entry.get('log', '')[-1200:]}".rstrip(), flush=True)

    def deadline(parts_after):
        return started + TOTAL_SECONDS - parts_after * RESERVED_SECONDS

    with tempfile.TemporaryDirectory(prefix="rljob-gpu-") as path, ThreadPoolExecutor(1 if REHEARSAL else None) as pool:
        variables = install(wheels, Path(path, "site"))
        checks_deadline = deadline(len(MEASUREMENTS) + 1)
        with shared_gpu():
            for name, entry in pool.map(lambda part: run_part(part, variables, Path(path), checks_deadline), CHECKS):
                record(name, entry)
        for number, part in enumerate(MEASUREMENTS, 1):
            record(*run_part(part, variables, Path(path), deadline(len(MEASUREMENTS) - number)))

    failed = [name for name, entry in report["parts"].items() if not entry["passed"]]
    print(f"The report is in {report_file}." + (f" These parts failed: {', '.join(failed)}." if failed else ""))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).absolute(), Path(sys.argv[2])))
