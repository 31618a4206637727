"""Tests and measures on one GPU with no network, Ray or vLLM: python -m benchmarks.gpu_offline WHEELS REPORT.

Each part has a process and a deadline of its own, and the report is written again as each one ends. On a machine with
no NVIDIA device it is a rehearsal: the same parts run on the CPU, at small sizes and with longer deadlines.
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

ROOT = Path(__file__).parents[2]
PACKAGES = ("cli", "crds", "operator", "sandbox", "workload")
REHEARSAL = not (glob.glob("/dev/nvidia[0-9]*") or glob.glob("/dev/nvidiactl"))
SLOWNESS = 4 if REHEARSAL else 1
TOTAL_SECONDS = 465 * SLOWNESS
# What a part that hangs must leave to each later one.
RESERVED_SECONDS = 45 * SLOWNESS
# These only pass or fail, so they may share the GPU.
CHECKS = ("checks:trainer_tests", "checks:memory_tests", "checks:job_tests", "checks:learning", "checks:gsm8k")
MEASUREMENTS = ("measurements:trainer", "measurements:offloading", "measurements:sending", "measurements:saving")


def install(wheels, site):
    """Returns the variables that make the wheels and the checkout importable."""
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
    return os.environ | variables | ({"RLJOB_GPU_REHEARSAL": "1"} if REHEARSAL else {})


def run_part(part, variables, scratch, deadline):
    """Returns its name and its entry in the report."""
    name, started = part.partition(":")[2], time.monotonic()
    (folder := scratch / name).mkdir()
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
    if (figures := folder / "figures.json").exists():
        entry |= json.loads(figures.read_text())
    if error:
        entry |= {"error": error, "log": (folder / "log").read_text(errors="replace")[-6000:]}
    return name, entry


def main(wheels, report_file):
    started = time.monotonic()
    versions = {"python": sys.version.split()[0]} | {name: metadata.version(name) for name in ("torch", "transformers")}
    report = {"rehearsal": REHEARSAL, "versions": versions, "parts": {}}
    report_file.parent.mkdir(parents=True, exist_ok=True)
    if REHEARSAL:
        print("This machine has no GPU. This is a rehearsal, and its figures say nothing about one.", flush=True)

    def record(name, entry):
        report["parts"][name] = entry
        report["seconds"] = round(time.monotonic() - started)
        report_file.write_text(json.dumps(report, indent=2) + "\n")
        shown = {key: value for key, value in entry.items() if key != "log"}
        print(f"{name}: {json.dumps(shown)}\n{entry.get('log', '')[-1200:]}".rstrip(), flush=True)

    def deadline(parts_after):
        return started + TOTAL_SECONDS - parts_after * RESERVED_SECONDS

    with tempfile.TemporaryDirectory(prefix="rljob-gpu-") as path, ThreadPoolExecutor(1 if REHEARSAL else None) as pool:
        variables = install(wheels, Path(path, "site"))
        until = deadline(len(MEASUREMENTS) + 1)
        for name, entry in pool.map(lambda part: run_part(part, variables, Path(path), until), CHECKS):
            record(name, entry)
        for number, part in enumerate(MEASUREMENTS, 1):
            record(*run_part(part, variables, Path(path), deadline(len(MEASUREMENTS) - number)))

    failed = [name for name, entry in report["parts"].items() if not entry["passed"]]
    print(f"The report is in {report_file}." + (f" These parts failed: {', '.join(failed)}." if failed else ""))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).absolute(), Path(sys.argv[2])))
