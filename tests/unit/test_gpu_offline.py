"""`make gpu-offline`: its report, with stand-ins for its parts, and the packages that it needs."""

import json
import re
import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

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


LIST_IMPORTS = """
import builtins, json, sys
imported = set()
plain_import = builtins.__import__
def recording_import(name, variables=None, *arguments, **options):
    if (variables or {}).get("__name__", "").startswith(("rljob", "benchmarks", "tests")):
        imported.add(name.partition(".")[0])
    return plain_import(name, variables, *arguments, **options)
builtins.__import__ = recording_import
import benchmarks.gpu_offline.checks, benchmarks.gpu_offline.measurements, rljob.driver.in_process
print(json.dumps(sorted(imported)))
"""


def packages_listed_in(script):
    [listing] = re.findall(r"=\(\n(.*?)\n\)", (gpu_offline.ROOT / script).read_text(), re.DOTALL)
    return {canonicalize_name(word.partition("==")[0]) for word in re.sub("#.*", "", listing).split()}


def test_the_gpu_machine_has_or_is_brought_every_package_that_a_job_imports():
    present = packages_listed_in("tests/rig/gpu-rehearsal")
    requirements = [Requirement(text) for name in present for text in metadata.requires(name) or ()]
    present |= {canonicalize_name(requirement.name) for requirement in requirements if not requirement.marker}
    present |= packages_listed_in("scripts/gpu-wheels") | {"rljob", "deepspeed"}

    output = subprocess.check_output([sys.executable, "-c", LIST_IMPORTS], cwd=gpu_offline.ROOT, text=True)
    distributions = metadata.packages_distributions()
    modules = set(json.loads(output.splitlines()[-1])) & distributions.keys() - {"tests", "benchmarks"}
    assert "torch" in modules
    assert {module for module in modules if present.isdisjoint(map(canonicalize_name, distributions[module]))} == set()
