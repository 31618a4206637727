"""Compares the peak memory of `rljob check` on ten thousand dataset rows and on a million."""

import json
import re
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support import jobs, runs, tiny


def peak_memory(folder, rows):
    """Runs `rljob check` on a dataset with that many rows, and returns its peak memory in MiB."""
    with (folder / "data.jsonl").open("w") as file:
        for number in range(rows):
            row = {"prompt": f"Task {number}. " + "How many are left? " * 15, "answer": number, "notes": "n" * 500}
            print(json.dumps(row), file=file)
    spec = tiny.spec(folder / "model", "data.jsonl", model={"name": str(folder / "model")})
    started = time.monotonic()
    process = subprocess.Popen([*runs.RLJOB, "check", "--json", jobs.write(folder, spec)], stdout=subprocess.PIPE)
    # Poll /proc, because the peak that wait4 reports starts from this parent process's memory.
    while process.poll() is None:
        if match := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peak = int(match[1]) / 1024
        time.sleep(0.05)
    assert json.load(process.stdout)["environments"][0]["tasks"] == rows
    size = (folder / "data.jsonl").stat().st_size / 2**20
    print(f"{rows:,} rows, {size:.0f} MiB: {peak:.0f} MiB at the peak, {time.monotonic() - started:.0f} s", flush=True)
    return peak


def run():
    with tempfile.TemporaryDirectory() as scratch:
        tiny.make_model(Path(scratch, "model"))
        few, many = (peak_memory(Path(scratch), rows) for rows in (10_000, 1_000_000))
    return [{"name": "data: memory on 10,000 rows, over that on a million", "ratio": few / many, "target": 0.85}]
