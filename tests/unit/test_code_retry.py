"""The code reward's second try, on sandboxes whose results are scripted."""

import asyncio
import contextlib
import subprocess
import sys
from unittest import mock

import pytest

from rljob.rewards.code.harness import FAILED, KILLED, PASSED
from rljob.rewards.code.reward import CodeReward
from rljob.sandboxes.client import CommandResult
from rljob.sandboxes.errors import Died, Gone
from rljob_api.sandboxes import SandboxTemplate

ROW = {"test_list": ["assert one() == 1"]}
PASSES, DIES = CommandResult(PASSED, "", None), Died("the sandbox ran out of memory")


def score(run, reply="def one(): return 1"):
    sandbox_client = mock.Mock(lease=lambda _: contextlib.nullcontext(mock.Mock(run=run)))
    return asyncio.run(CodeReward(sandbox_client, SandboxTemplate(environment="code"), {}, 10).score(reply, ROW))


@pytest.mark.parametrize(
    ("results", "reward"),
    [
        ([DIES, PASSES], 1),
        ([CommandResult(-9, "", None), PASSES], 1),
        ([Gone("evicted"), Gone("evicted"), DIES, PASSES], 1),
        ([DIES, DIES], 0),
        ([CommandResult(-9, "", "timeout")], 0),
        ([CommandResult(-9, "", "memory")], 0),
        ([CommandResult(FAILED, "", None)], 0),
    ],
)
def test_only_a_death_is_tried_again_and_only_once(results, reward):
    run = mock.AsyncMock(side_effect=results)
    assert (score(run), run.call_count) == (reward, len(results))


@pytest.mark.parametrize(("ending", "codes"), [("os.kill(os.getpid(), 9)", [KILLED] * 2), ("os._exit(0)", [FAILED])])
def test_a_kill_of_the_replys_process_alone_counts_as_a_death(ending, codes):
    async def run(command, seconds, data):
        found.append(subprocess.run([sys.executable, *command[1:]], input=data).returncode)  # noqa: ASYNC221
        return CommandResult(found[-1], "", None)

    found = []
    assert (score(run, f"import os\ndef one(): {ending}"), found) == (0, codes)
