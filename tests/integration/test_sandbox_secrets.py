"""What the model's code must not find in a sandbox on this machine."""

import asyncio
import contextlib
import os

from rljob.envs.text.sandboxed import SandboxedTextEnv
from rljob.sandboxes import broker, bubblewrap_mounts
from rljob.sandboxes.client import SandboxClient
from rljob.usercode.base import CodeLocation
from rljob_api.sandboxes import SandboxTemplate
from rljob_api.spec import TextEnvSpec
from tests.support import agents, jobs, needs

TEMPLATE = SandboxTemplate(environment="shell", memory="256Mi")
READER = """
import os, pathlib
HERE = pathlib.Path(__file__).parent

class Reader:
    def reset(self, *, seed, options):
        return (HERE / "id_rsa").read_text(), {}

    def step(self, action):
        return " ".join(sorted(file.name for file in HERE.iterdir() if file.is_file())), 0.0, True, False, {}
"""


def with_sandbox_client(work, base, run_folder=None):
    async def using(address):
        with contextlib.closing(SandboxClient(address)) as sandbox_client:
            return await work(sandbox_client)

    needs.bubblewrap()
    with contextlib.closing(broker.start(jobs.spec(environments=[agents.environment()]), base, run_folder)) as started:
        return asyncio.run(using(started.address))


def test_the_project_the_run_and_most_of_etc_are_hidden_and_python_is_not(tmp_path, monkeypatch):
    async def work(sandbox_client):
        async with sandbox_client.lease(TEMPLATE) as sandbox:
            return [(await sandbox.run(line, 30)).output.split() for line in (f"find {opt} -type f", "ls /etc")]

    opt = tmp_path / "opt"
    agents.write(opt, dict.fromkeys(["project/tasks/solution", "project/venv/library", "run/episodes", "tool"], "x"))
    monkeypatch.setattr(bubblewrap_mounts, "HOST_FOLDERS", (*bubblewrap_mounts.HOST_FOLDERS, str(opt).lstrip("/")))
    monkeypatch.setattr(bubblewrap_mounts, "_python_prefixes", lambda: {opt / "project/venv"})
    files, settings = with_sandbox_client(work, opt / "project", opt / "run")
    assert sorted(os.path.relpath(file, opt) for file in files) == ["project/venv/library", "tool"]
    assert "passwd" in settings and not {"shadow", "pip.conf", "environment", "fstab"} & set(settings)


def test_a_text_environment_has_its_credential_files_only_until_the_model_acts(tmp_path):
    async def work(sandbox_client):
        text = TextEnvSpec.model_validate({"class": "reader:Reader"})
        async with SandboxedTextEnv(
            text, sandbox_client, TEMPLATE, CodeLocation(tmp_path, base=tmp_path), [], 30
        ).instance() as env:
            return await env.reset(0, "train"), (await env.step("ls")).observation

    agents.write(tmp_path, {"reader.py": READER, "id_rsa": "key", "words.txt": "a"})
    assert with_sandbox_client(work, tmp_path) == ("key", "reader.py words.txt")
