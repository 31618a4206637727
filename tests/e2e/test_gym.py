"""Gymnasium and PettingZoo jobs and sweeps on the cluster."""

import json

import pytest

from tests.support import needs, sweeps
from tests.support.cluster import RELEASE
from tests.support.runs import until


@pytest.mark.long
@pytest.mark.parametrize("source", sweeps.SOURCES)
def test_a_sweep_outlives_its_operator_and_its_best_is_evaluated(namespace, tmp_path, source):
    folder, trials = sweeps.write(tmp_path / "manifests", source, 2), 2 if source == "own" else 4

    def sweep():
        return json.loads(namespace.kubectl("get", "rlsweep", "pole", "-o", "json").stdout).get("status", {})

    before = namespace.names()
    namespace.submit(folder / "sweep.yaml")
    namespace.kubectl("apply", "-f", folder / "evaluate-best.yaml")
    namespace.wait("pole-best", lambda row: row["REASON"] == "WaitingForSweep", seconds=60)
    proposed = until(lambda: sweep().get("trials"), "the first trials", 60)
    namespace.cluster.run("kubectl", "delete", "pod", "-n", RELEASE, "--all")
    refused = namespace.submit(folder / "sweep.yaml", "--set=spec.template.spec.seed=1", check=False)
    assert "cannot be edited" in refused.stderr

    status = until(lambda: "completionTime" in (found := sweep()) and found, "the sweep to end", 1200, pause=2)
    namespace.kubectl("wait", "--for=condition=Complete", "rlsweep/pole", "--timeout=1s")
    assert [trial["state"] for trial in status["trials"]] == ["Succeeded"] * trials
    assert [trial["parameters"] for trial in status["trials"][:2]] == [trial["parameters"] for trial in proposed]
    assert len(namespace.items("rljobs")) == trials + 1
    assert [job["status"]["restarts"] for job in namespace.items("rljobs")] == [0] * (trials + 1)
    best = status["best"]
    assert namespace.status(best["job"])["checkpoint"]["best"] == best["checkpoint"]
    assert best["job"] in namespace.kubectl("get", "rlsweeps").stdout

    namespace.wait("pole-best", lambda row: row["PHASE"] == "Succeeded")
    found = namespace.rljob("episodes", "pole-best", "-o", "json").stdout.splitlines()
    assert sum(json.loads(line)["reward"] for line in found) / 5 == best["reward"]
    namespace.kubectl("delete", "rlsweep/pole")
    until(lambda: len(namespace.items("rljobs")) == 1, "the trials to go", seconds=60, pause=1)
    assert f"Runs: {trials}." in namespace.rljob("report", "rlsweep/pole", "--output", tmp_path / "report.html").stdout
    for name in ("rlsweep/pole", "pole-best"):
        namespace.rljob("delete", name, "--with-data")
    until(lambda: namespace.names() == before, "the runs to go", seconds=120, pause=1)


@pytest.mark.long
@pytest.mark.parametrize(("name", "min_reward"), [("cartpole", 475), ("herd", 42), ("ellipses", 0)])
def test_a_shared_manifest_runs_unchanged(namespace, name, min_reward):
    namespace.submit(needs.shared(f"manifests/{name}.yaml"))
    namespace.wait(name, lambda row: row["PHASE"] == "Succeeded")
    print(namespace.rljob("status", name).stdout)
    assert namespace.status(name)["evaluation"]["last"]["reward"] > min_reward
