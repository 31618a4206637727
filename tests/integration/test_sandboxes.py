"""The helper, in bubblewrap."""

import asyncio
import contextlib
import io
import time

import psutil
import pytest

from rljob.sandboxes import broker
from rljob.sandboxes.client import SandboxClient
from rljob.sandboxes.errors import Died
from rljob_api import archive
from rljob_api.sandboxes import SandboxTemplate
from rljob_sandbox import wire
from tests.support import agents, images, jobs, needs

TEMPLATE = SandboxTemplate(environment="shell", memory="256Mi")


@pytest.fixture(scope="module")
def sandbox_broker(tmp_path_factory):
    needs.bubblewrap()
    base = tmp_path_factory.mktemp("images")
    agents.write(images.busybox(base / "busybox"), {"app/given": "from the image"})
    spec = jobs.spec(environments=[agents.environment()], sandboxes={"localImages": {"busybox": "busybox"}})
    with contextlib.closing(broker.start(spec, base)) as started:
        yield started


@pytest.fixture
def inside(sandbox_broker):
    def run(work, template=TEMPLATE):
        async def leased():
            with contextlib.closing(SandboxClient(sandbox_broker.address)) as sandbox_client:
                async with sandbox_client.lease(template) as sandbox:
                    return await work(sandbox)

        return asyncio.run(leased())

    return run


def test_a_shell_keeps_its_state_also_past_a_syntax_error_and_starts_anew_after_an_exit(inside):
    async def work(sandbox):
        lines = ("set -e; cd /tmp; x=7; f() { echo $x$1; }", "if", "f 8; pwd; false", "exit 3", "echo x$x")
        return [await sandbox.shell(line, 30) for line in lines]

    _, broken, kept, left, fresh = inside(work)
    assert broken.code and (kept.output, kept.code, left.code, fresh.output) == ("78\n/tmp\n", 1, 3, "x\n")


def test_a_deadline_kills_all_that_a_command_started_and_nothing_older(inside):
    async def work(sandbox):
        await sandbox.run("sleep 501 >/dev/null 2>&1 &", 30)
        ran = await sandbox.run("echo begun; (setsid sleep 502 &); trap '' TERM; sleep 503", 0.5)
        return ran, (await sandbox.run("cat /proc/[0-9]*/cmdline", 30)).output

    ran, left = inside(work)
    assert (ran.ended, ran.output) == ("timeout", "begun\n")
    assert ["\x00501" in left, "\x00502" in left, "\x00503" in left] == [True, False, False]


@pytest.mark.parametrize(
    ("line", "ended"),
    [
        ("yes", "output"),
        ("tail /dev/zero", "memory"),
    ],
)
def test_a_command_past_a_limit_is_killed_and_the_sandbox_lives_on(inside, line, ended):
    async def work(sandbox):
        return await sandbox.run(line, 120, limit=1000), await sandbox.run("echo here", 30)

    ran, after = inside(work)
    assert (ran.ended, after.output) == (ended, "here\n") and len(ran.output) < 1100


def test_files_move_both_ways_and_a_planted_link_leads_nowhere(inside, tmp_path):
    content = bytes(range(256)) * 9000
    archive.pack({"deep/file": agents.write(tmp_path, {"file": content}) / "file"}, packed := io.BytesIO())

    async def work(sandbox):
        await sandbox.run("mkdir /tmp/own /tests/deep; ln -s /tmp/own/stolen /tests/deep/file", 30)
        await sandbox.call("put", folder="/tests", data=packed.getvalue())
        return await sandbox.call("read", path="/tests/deep/file", limit=2**24), await sandbox.run("ls /tmp/own", 30)

    read, stolen = inside(work)
    assert (read == content, stolen.output) == (True, "")


def test_a_sandbox_has_nothing_of_this_machine_or_of_the_one_before(inside, monkeypatch, tmp_path):
    line = f"ls -A; touch left /usr/left 2>/dev/null; ls {tmp_path} /usr/left 2>/dev/null; env | grep -c PYTEST; id -u; grep -c : /proc/net/dev"
    assert [inside(lambda sandbox: sandbox.run(line, 30)).output for _ in range(2)] == ["0\n1000\n1\n"] * 2


def test_an_unpacked_image_without_python_serves_and_its_working_folder_is_a_copy(inside):
    template, line = TEMPLATE.updated(image="busybox", folder="/app"), "cat given; echo changed >given; which python3"
    assert [inside(lambda sandbox: sandbox.shell(line, 30), template).output for _ in range(2)] == [
        "from the image"
    ] * 2


def test_commands_cannot_kill_the_helper_and_its_death_is_their_own(inside):
    async def work(sandbox):
        assert (await sandbox.run("kill -9 1; kill -STOP 1; echo lives", 30)).output == "lives\n"
        running = asyncio.create_task(sandbox.run(["sleep", "504"], 30))
        while not (found := [child for child in psutil.Process().children(True) if child.name() == "sleep"]):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        found[0].parent().kill()
        await running

    with pytest.raises(Died):
        inside(work)


def test_the_helper_obeys_only_its_token_and_only_one_worker(sandbox_broker):
    async def work():
        with contextlib.closing(
            await wire.connect(sandbox_broker.address.address, broker.NAME, sandbox_broker.address.token)
        ) as connection:
            lease = await connection.call("take", ticket=1, shape=TEMPLATE.to_json())
            with pytest.raises(wire.ConnectionClosed, match="refused"):
                await wire.connect(lease["address"], lease["name"], "guess")
            first, second = [await wire.connect(lease["address"], lease["name"], lease["token"]) for _ in range(2)]
            await first.call("claim", folder=None, env={}, memory=None)
            with pytest.raises(wire.CallError, match="taken"):
                await second.call("claim", folder=None, env={}, memory=None)

    asyncio.run(work())


def test_nothing_is_left_of_sandboxes_that_were_given_back(inside):
    inside(lambda sandbox: sandbox.run("sleep 505 >/dev/null 2>&1 &", 30))
    deadline = time.monotonic() + 30
    while left := [child for child in psutil.Process().children(True) if child.name() in ("bwrap", "sleep", "ld.so")]:
        assert time.monotonic() < deadline, left
        time.sleep(0.05)
