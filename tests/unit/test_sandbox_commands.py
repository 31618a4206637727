"""The sandbox helper's commands, outside a sandbox."""

import subprocess
import sys

# The helper becomes a subreaper, so it needs a process of its own.
RUN_CAT = """
import asyncio, os
vars(os).pop("memfd_create", None)
from rljob_sandbox.commands import CommandRunner
from rljob_sandbox.processes import ProcessTree

async def main():
    runner = CommandRunner(ProcessTree(), None, {}, lambda: False)
    print((await runner.run(["cat"], seconds=60, limit=100, data=b"the input"))["output"])

asyncio.run(main())
"""


def test_a_command_gets_its_input_on_a_python_without_memfd_create(tmp_path):
    """conda's builds lack it, and a local sandbox's helper is a copy of the user's Python."""
    result = subprocess.run([sys.executable, "-c", RUN_CAT], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.stdout == "the input\n", result.stderr
