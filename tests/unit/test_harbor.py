import io

import pytest

from rljob.envs.agent import harbor
from rljob.envs.agent.loading import check_command
from rljob.envs.agent.task import BadTask
from rljob_api import paths
from rljob_api.errors import Refusal
from rljob_cli import shipment
from tests.support import agents, jobs


def read(folder, agent=None, **task):
    settings = jobs.spec(**jobs.agent(**agent or {})).environments[0].agent
    return harbor.read(agents.task(folder, **task), "t", "a", settings)


def test_a_tasks_settings_hold_unless_the_manifest_has_its_own_and_it_opens_no_egress(tmp_path):
    toml = """\ufeffversion = "1.0"
        agent = {timeout_sec = 90, network_mode = "no-network"}
        verifier = {timeout_sec = 30, env = {KEY = "${KEY}", OTHER = "${OTHER:-usual}"}}
        environment = {docker_image = "a/b:1", cpus = 0.5, memory = "2G", storage_mb = 512, workdir = "/app"}
    """.replace("\n", "\r\n")
    given = {
        "env": {"KEY": "k"},
        "verifier": {"timeout": "1m"},
        "sandbox": {"egress": {"agent": "internet", "verifier": "internet"}},
    }
    work = read(tmp_path, given, toml=toml, prompt="<!-- harbor-canary GUID 26b5 -->\n\nCafé.\n".encode("cp1252"))
    (step,), template = work.steps, work.template
    assert (template.image, template.cpu, template.memory, template.disk, template.folder) == (
        "a/b:1",
        "0.5",
        "2Gi",
        "512Mi",
        "/app",
    )
    assert (step.prompt, step.agent.seconds, step.agent.egress) == ("Café.", 90, "none")
    assert (step.verifier.seconds, step.verifier.egress, step.verifier.env) == (
        60,
        "internet",
        {"KEY": "k", "OTHER": "usual"},
    )


@pytest.mark.parametrize(
    ("toml", "words"),
    [
        ("environment.gpus = 1", "environment.gpus = 1 in task.toml, which is not supported"),
        ("environment.mcp_servers = [{name = 'a'}]", "environment.mcp_servers"),
        ("environment.network_mode = 'allowlist'", "network_mode = 'allowlist'"),
        ("schema_version = '2.0'", "schema_version"),
        ("agent.timeout_sec = 'soon'", "at agent.timeout_sec"),
        ("[oops", "not TOML"),
        ("agent.user = 'root'", "set sandbox.runAsUser to 0"),
        ("verifier.env.KEY = '${HF_TOKEN}'", "needs the variable HF_TOKEN"),
        ("steps = [{name = 'one'}]", "has no instruction.md in one"),
        ("steps = [{name = '../other'}]", "steps.0.name"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, monkeypatch, toml, words):
    monkeypatch.setenv("HF_TOKEN", "secret")
    with pytest.raises(BadTask, match=words):
        read(tmp_path, toml=toml)


@pytest.mark.parametrize(
    "command", [["sh", "-c", "agent '{prompt}'"], ["/bin/bash", "-lc", "{prompt}"], ["a", "Do {prompt}"]]
)
def test_a_prompt_is_never_pasted_into_a_line(command):
    with pytest.raises(Refusal, match="promptFile"):
        check_command(command, "command")
    check_command(["sh", "-c", 'agent "$0" <{promptFile}', "{prompt}", "--task={prompt}"], "command")


def test_tasks_are_shipped_with_their_hidden_files_and_without_what_lies_between_them(tmp_path):
    agents.task(tmp_path / "here/tasks/deep/a", files={"tests/.config": "x"})
    agents.write(tmp_path / "here/tasks", {".git/task.toml": "", "notes.md": ""})
    folder = shipment.pack(jobs.spec(environments=[agents.environment()]), tmp_path / "here", packed := io.BytesIO())
    base = paths.unpack(io.BytesIO(packed.getvalue()), folder, tmp_path / "there")
    assert [folder.name for folder in (base / "tasks").iterdir()] == ["deep"] and (
        base / "tasks/deep/a/tests/.config"
    ).exists()
