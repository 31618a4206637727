"""The health check for Argo CD, run by Lua 5.1 with no library but those that Argo CD opens."""

import json
import shutil
import subprocess

import pytest

from rljob_api.status import Phase
from tests.support import needs

SCRIPT = needs.ROOT / "helm/rljob/argocd/health.lua"
HEALTH = {"Running": "Healthy", "Succeeded": "Healthy", "Suspended": "Suspended", "Failed": "Degraded"}


def as_lua(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {as_lua(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "{" + ", ".join(map(as_lua, value)) + "}"
    return json.dumps(value)


def health(**status):
    if not shutil.which("lua5.1"):
        needs.missing("lua5.1 is not installed")
    resource = {"metadata": {"generation": 2}} | ({"status": {"observedGeneration": 2} | status} if status else {})
    program = f"""
        local check = assert(loadfile({as_lua(str(SCRIPT))}))
        setfenv(check, {{obj = {as_lua(resource)}, ipairs = ipairs, pairs = pairs, table = table}})
        getmetatable("").__index = nil
        local found = check()
        io.write(found.status, "\\n", found.message or "")
    """
    return tuple(subprocess.check_output(["lua5.1", "-e", program], text=True).split("\n"))


@pytest.mark.parametrize("phase", [str(phase) for phase in Phase])
def test_each_phase_has_its_health_once_the_spec_is_seen(phase):
    assert health(phase=phase) == (HEALTH.get(phase, "Progressing"), phase)
    assert health(phase=phase, observedGeneration=1)[0] == "Progressing"


def test_a_job_without_a_status_or_a_phase_is_progressing():
    assert health()[0] == health(restarts=0)[0] == "Progressing"


def test_a_failure_shows_its_message():
    assert health(phase="Failed", reason="Stalled", message="No step.") == ("Degraded", "Stalled: No step.")


@pytest.mark.parametrize("kind", ["Degraded", "EditRefused"])
def test_a_running_job_with_a_problem_is_degraded(kind):
    def conditions(status):
        condition = {"type": kind, "status": status, "reason": "Why", "message": "Because."}
        return [{"type": "Durable", "status": "True", "reason": "Claim"}, condition]

    assert health(phase="Running", conditions=conditions("True")) == ("Degraded", "Why: Because.")
    assert health(phase="Running", conditions=conditions("False"))[0] == "Healthy"
