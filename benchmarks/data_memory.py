"""Peak memory of `rljob check` on ten thousand rows and on a million."""

import json
import re
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support import jobs, runs, tiny


def check(folder, rows):
    """Peak memory in MiB."""
    with (folder / "data.jsonl").open("w") as file:
        for number in range(rows):
            print(
                json.dumps(
                    {"prompt": f"Task {number}. " + "How many are left? " * 15, "answer": number, "notes": "n" * 500}
                ),
                file=file,
            )
    spec = tiny.spec(folder / "model", "data.jsonl", model={"name": str(folder / "model")})
    started = time.monotonic()
    process = subprocess.Popen([*runs.RLJOB, "check", "--json", jobs.write(folder, spec)], stdout=subprocess.PIPE)
    # Not from wait4, whose figure starts at this process's own.
    while process.poll() is None:
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peak = int(found[1]) / 1024
        time.sleep(0.05)
    assert json.load(process.stdout)["environments"][0]["tasks"] == rows
    size = (folder / "data.jsonl").stat().st_size / 2**20
    print(f"{rows:,} rows, {size:.0f} MiB: {peak:.0f} MiB at the peak, {time.monotonic() - started:.0f} s", flush=True)
    return peak


def run():
    with tempfile.TemporaryDirectory() as scratch:
        tiny.make_model(Path(scratch, "model"))
        few, many = (check(Path(scratch), rows) for rows in (10_000, 1_000_000))
    return [{"name": "data: memory on 10,000 rows, over that on a million", "ratio": few / many, "target": 0.85}]
