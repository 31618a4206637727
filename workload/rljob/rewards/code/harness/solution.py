"""The solution process, which runs the reply's code and serves the test process's requests."""

from __future__ import annotations

import builtins
import importlib
import os
import sys
import types
import typing
from typing import Any

from rljob.rewards.code.harness.channel import Channel

# LeetCode and the harnesses of APPS and LiveCodeBench give a solution these modules, and all their public names.
STAR_IMPORTED_MODULES = (
    "string",
    "re",
    "collections",
    "heapq",
    "bisect",
    "copy",
    "math",
    "random",
    "itertools",
    "functools",
    "operator",
    "typing",
)
# These modules are provided too, but without their names.
PLAIN_IMPORTED_MODULES = ("sys", "json", "time", "datetime", "fractions")
# A solution that does not get those imports still gets these names from `typing`, for its annotations.
TYPING_NAMES = ("Any", "Callable", "Dict", "List", "Optional", "Set", "Tuple", "Union")


def start() -> Channel:
    """Forks the solution process, and returns the test process's end of the channel. The child never returns."""
    solution_reads, tests_write = os.pipe()
    tests_read, solution_writes = os.pipe()
    if os.fork():
        os.close(solution_reads)
        os.close(solution_writes)
        channel = Channel(os.fdopen(tests_read, "rb"), os.fdopen(tests_write, "wb"), is_test_side=True)
        channel.operations["stdin"] = lambda _: sys.stdin
        return channel
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # The real standard input carries the tests.
    os.close(tests_write)
    os.close(tests_read)
    channel = Channel(os.fdopen(solution_reads, "rb"), os.fdopen(solution_writes, "wb"), is_test_side=False)
    channel.operations.update(
        load=lambda *operands: _load(channel, *operands),
        module=importlib.import_module,
        move=_set_environment,
        type=type,
    )
    channel.serve()
    os._exit(0)


def _load(channel: Channel, sources: list[str], record_names: list[str], entry_point: str | None) -> types.ModuleType:
    """Executes the reply's code as the module `solution`, and returns that module.

    A contest-style task has an `entry_point`, the function or class to be called. Its code gets the contest imports,
    except any with the entry point's own name.
    """
    module = sys.modules["solution"] = types.ModuleType("solution")
    if entry_point:
        vars(module).update({name: value for name, value in _contest_imports().items() if name != entry_point})
        sys.setrecursionlimit(50_000)
    else:
        vars(module).update({name: getattr(typing, name) for name in TYPING_NAMES})
    sys.stdin = _RemoteStdin(channel)
    sys.stdout, sys.stderr = channel.captured_output
    for source in sources:
        exec(compile(source, "solution.py", "exec", dont_inherit=True), vars(module))
    for name in record_names:
        record_class = getattr(module, name, None)
        channel.copier.record_classes[name] = record_class if isinstance(record_class, type) else type(name, (), {})
    return module


class _RemoteStdin:
    """Forwards every read to whatever `sys.stdin` currently is in the test process."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def __getattr__(self, name: str) -> Any:
        return getattr(self._channel.request("stdin", None), name)

    def __iter__(self) -> Any:
        return iter(self._channel.request("stdin", None))


def _set_environment(working_directory: str, variables: dict[str, str]) -> None:
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(variables)


def _contest_imports() -> dict[str, Any]:
    """Returns the modules and names that a contest solution may use without importing them. None shadows a built-in."""
    modules = {name: importlib.import_module(name) for name in (*STAR_IMPORTED_MODULES, *PLAIN_IMPORTED_MODULES)}
    members: dict[str, Any] = {}
    for module_name in STAR_IMPORTED_MODULES:
        for name, value in vars(modules[module_name]).items():
            if not name.startswith("_") and not hasattr(builtins, name):
                members.setdefault(name, value)
    return {**members, **modules}
