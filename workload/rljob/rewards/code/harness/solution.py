"""The process in which the reply's code runs."""

from __future__ import annotations

import builtins
import importlib
import os
import sys
import types
import typing
from typing import Any

from rljob.rewards.code.harness.channel import Channel

# LeetCode and the harnesses of APPS and LiveCodeBench import these for a solution.
USUAL_MODULES = (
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
ANNOTATIONS = ("Any", "Callable", "Dict", "List", "Optional", "Set", "Tuple", "Union")
FURTHER_MODULES = ("sys", "json", "time", "datetime", "fractions")


def start() -> Channel:
    """Forks the process, and returns the tests' end of the channel to it."""
    calls_out, calls_in = os.pipe()
    answers_out, answers_in = os.pipe()
    if os.fork():
        os.close(calls_out)
        os.close(answers_in)
        channel = Channel(os.fdopen(answers_out, "rb"), os.fdopen(calls_in, "wb"), is_tests=True)
        channel.operations["stdin"] = lambda _: sys.stdin
        return channel
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.close(calls_in)
    os.close(answers_out)
    channel = Channel(os.fdopen(calls_out, "rb"), os.fdopen(answers_in, "wb"), is_tests=False)
    channel.operations.update(
        load=lambda *given: _load(channel, *given), module=importlib.import_module, move=_move, type=type
    )
    channel.serve()
    os._exit(0)


def _load(channel: Channel, sources: list[str], records: list[str], called: str | None) -> types.ModuleType:
    """If a function or class is to be `called`, the usual imports come first, without any of that name."""
    module = sys.modules["solution"] = types.ModuleType("solution")
    if called:
        vars(module).update({name: value for name, value in _usual_names().items() if name != called})
        sys.setrecursionlimit(50_000)
    else:
        vars(module).update({name: getattr(typing, name) for name in ANNOTATIONS})
    sys.stdin = _TestsInput(channel)
    sys.stdout, sys.stderr = channel.printed
    for source in sources:
        exec(compile(source, "solution.py", "exec", dont_inherit=True), vars(module))
    for name in records:
        own = getattr(module, name, None)
        channel.copier.records[name] = own if isinstance(own, type) else type(name, (), {})
    return module


class _TestsInput:
    """Reads whatever the tests have as their sys.stdin at the moment."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def __getattr__(self, name: str) -> Any:
        return getattr(self._channel.request("stdin", None), name)

    def __iter__(self) -> Any:
        return iter(self._channel.request("stdin", None))


def _move(folder: str, variables: dict[str, str]) -> None:
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)


def _usual_names() -> dict[str, Any]:
    modules = {name: importlib.import_module(name) for name in (*USUAL_MODULES, *FURTHER_MODULES)}
    names: dict[str, Any] = {}
    for name in USUAL_MODULES:
        for key, value in vars(modules[name]).items():
            if not key.startswith("_") and not hasattr(builtins, key):
                names.setdefault(key, value)
    return {**names, **modules}
