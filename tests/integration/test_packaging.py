"""The chart as it is published, and the distribution as it is installed."""

import shutil
import subprocess
import sys
from importlib import metadata

import pytest
import yaml

from tests.support import jobs, needs, runs

HELM = [needs.ROOT / "tests/rig/tools", "helm"]
VERSION = metadata.version("rljob")


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def rendered(chart, *flags):
    done = run(*HELM, "template", "test", chart, *flags)
    assert done.returncode == 0, done.stderr
    return {(body["kind"], body["metadata"]["name"]): body for body in yaml.safe_load_all(done.stdout) if body}


@pytest.mark.parametrize(
    "value", ["namespace=a", "namespaces={Team_A}", "operator.replicas=two", "defaults.pod.images=a", "logFormat=xml"]
)
def test_a_wrong_value_is_refused_by_name(value):
    done = run(*HELM, "template", "test", needs.ROOT / "helm/rljob", "--set", value)
    assert done.returncode and value.partition("=")[0].rpartition(".")[2] in done.stderr


def test_values_that_an_older_chart_lacked_may_be_absent_and_each_switch_works():
    chart, switches = needs.ROOT / "helm/rljob", ("upgradeCrds", "aggregateRoles", "networkPolicies")
    usual = rendered(chart)
    absent = (*switches, "namespaces", "operator.replicas", "operator.priorityClassName", "monitoring.serviceMonitor")
    assert rendered(chart, *(f"--set={name}=null" for name in absent)) == usual
    other = rendered(
        chart, *(f"--set={name}=false" for name in switches), "--set=operator.replicas=1,monitoring.serviceMonitor=true"
    )
    assert {kind for kind, _ in other.keys() - usual.keys()} == {"Service", "ServiceMonitor"}
    assert {("Job", "test-crds"), ("PodDisruptionBudget", "test-operator")} <= usual.keys() - other.keys()
    assert "aggregate" not in str(other["ClusterRole", "test-editor"])
    assert "{'name': 'RLJOB_NETWORK_POLICIES', 'value': 'false'}" in str(other["Deployment", "test-operator"])


def test_the_published_chart_names_the_published_images(tmp_path):
    script = needs.ROOT / "scripts/package-chart"
    chart = run(script, "registry.example.com/team", VERSION, tmp_path, check=True).stdout.strip()
    deployment = str(rendered(chart)["Deployment", "test-operator"])
    assert all(f"registry.example.com/team/rljob-{part}:{VERSION}" in deployment for part in ("operator", "workload"))
    assert "does not say" in run(script, "registry.example.com/team", "99.0.0", tmp_path).stderr


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installation_outside_the_checkout_runs_a_job(tmp_path, source):
    uv = needs.ROOT / "scripts/uv"
    run(uv, "build", "--wheel", "--out-dir", tmp_path, needs.ROOT, check=True)
    url = next(tmp_path.glob("*.whl")).as_uri() if source == "wheel" else f"git+{needs.ROOT.as_uri()}"
    run(uv, "venv", "--python", sys.executable, venv := tmp_path / "venv", check=True)
    try:
        done = run(
            uv, "pip", "install", "--python", venv, "-c", needs.ROOT / "requirements.lock", f"rljob[train] @ {url}"
        )
        assert done.returncode == 0, done.stderr
        file = jobs.write(tmp_path, jobs.CARTPOLE | {"steps": 2})
        where = run(venv / "bin/python", "-c", "import rljob; print(rljob.__file__)", cwd=tmp_path).stdout
        assert where.startswith(str(venv))
        for command in (["run", file, "--output", "run"], ["report", "run"], ["init", "starter"]):
            done = run(venv / "bin/rljob", *command, cwd=tmp_path)
            assert done.returncode == 0, done.stdout + done.stderr
        assert runs.status(tmp_path / "run")["phase"] == "Succeeded"
    finally:
        shutil.rmtree(venv)
