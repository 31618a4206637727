"""The report of `make gpu-offline`, with stand-ins for its parts."""

import json
import sys

from benchmarks.gpu_offline import __main__ as gpu_offline

PARTS = """
import os, time
def crashes(folder):
    yield {"early": 1}
    print("last words")
    os.abort()
def hangs(folder):
    time.sleep(999)
    yield {}
def works(folder):
    yield {"figure": 2}
"""


def test_a_part_that_crashes_or_hangs_hides_no_other(tmp_path, monkeypatch):
    (package := tmp_path / "benchmarks/gpu_offline").mkdir(parents=True)
    (package / "part.py").write_text((gpu_offline.ROOT / "benchmarks/gpu_offline/part.py").read_text())
    (package / "stand_ins.py").write_text(PARTS)
    monkeypatch.setattr(gpu_offline, "ROOT", tmp_path)
    monkeypatch.setattr(gpu_offline, "CHECKS", ["stand_ins:crashes"])
    monkeypatch.setattr(gpu_offline, "MEASUREMENTS", ["stand_ins:hangs", "stand_ins:works"])
    monkeypatch.setattr(gpu_offline, "TOTAL_SECONDS", 9)
    monkeypatch.setattr(gpu_offline, "RESERVED_SECONDS", 2)

    assert gpu_offline.main(tmp_path, tmp_path / "report.json")

    report = json.loads((tmp_path / "report.json").read_text())
    crashes, hangs, works = report["parts"].values()
    assert (crashes["passed"], crashes["early"], "last words" in crashes["log"]) == (False, 1, True)
    assert (hangs["passed"], hangs["error"]) == (False, "It ran out of time.")
    assert (works["passed"], works["figure"], report["versions"]["python"]) == (True, 2, sys.version.split()[0])
