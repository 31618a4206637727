"""Runs a program on inputs, or calls a function with them, and compares the outputs."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
from typing import Any

from rljob.rewards.code.harness.channel import Channel
from rljob.rewards.code.harness.remote import Remote

# What contest judges usually allow a number that is not whole.
TOLERANCE = 1e-6
LARGEST_OUTPUT = 2**26


def passes(job: dict[str, Any], channel: Channel) -> bool:
    """Stops at the first case that fails. One that takes too long ends this process."""
    if not job["function"]:
        return all(_prints(job["code"][0], given, expected, job["seconds"]) for given, expected in job["cases"])
    signal.setitimer(signal.ITIMER_REAL, job["seconds"])
    module = channel.request("load", job["code"], [], job["function"])
    fits_bare = fits_wrapped = True
    with open(os.devnull, "w") as discarded, contextlib.redirect_stdout(discarded):
        for given, expected in job["cases"]:
            signal.setitimer(signal.ITIMER_REAL, job["seconds"])
            owner = module.Solution() if hasattr(getattr(module, "Solution", None), job["function"]) else module
            function = getattr(owner, job["function"])
            result = _as_json(function(**given) if isinstance(given, dict) else function(*map(_with_int_keys, given)))
            # APPS wraps some tasks' outputs in a list, and then all of them.
            fits_bare = fits_bare and _is_same(result, expected)
            fits_wrapped = fits_wrapped and _is_same([result], expected)
            if not (fits_bare or fits_wrapped):
                return False
    return True


def _prints(code: str, given: str, expected: str, seconds: float) -> bool:
    with contextlib.ExitStack() as stack:
        program = stack.enter_context(tempfile.NamedTemporaryFile("wb", suffix=".py"))
        stdin = stack.enter_context(tempfile.TemporaryFile())
        stdout = stack.enter_context(tempfile.TemporaryFile())
        program.write(code.encode(errors="replace"))
        program.flush()
        stdin.write((given if given.endswith("\n") else given + "\n").replace("\r\n", "\n").encode(errors="replace"))
        stdin.seek(0)
        command = [sys.executable, "-I", "-X", "utf8", "-X", "int_max_str_digits=0", program.name]
        signal.setitimer(signal.ITIMER_REAL, seconds)
        failed = subprocess.call(command, stdin=stdin, stdout=stdout, stderr=subprocess.DEVNULL)
        signal.setitimer(signal.ITIMER_REAL, 0)
        stdout.seek(0)
        return not failed and is_same_output(stdout.read(LARGEST_OUTPUT).decode(errors="replace"), expected)


def is_same_output(printed: str, expected: str) -> bool:
    """Line by line and word by word. Spacing and empty lines do not count."""
    ours, theirs = ([line.split() for line in text.splitlines() if line.strip()] for text in (printed, expected))
    if ours == theirs:
        return True
    if list(map(len, ours)) != list(map(len, theirs)):
        return False
    return all(map(_is_same_word, itertools.chain(*ours), itertools.chain(*theirs)))


def _is_same_word(printed: str, expected: str) -> bool:
    if re.fullmatch(r"-?\d+\.\d+([eE][-+]?\d+)?", expected) and re.fullmatch(r"-?\d+\.?\d*([eE][-+]?\d+)?", printed):
        return math.isclose(float(printed), float(expected), rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return re.sub(r"^(-?\d+)\.0+$", r"\1", printed) == expected or printed == expected


def _with_int_keys(value: Any) -> Any:
    """JSON has only text for keys."""
    if isinstance(value, dict) and all(re.fullmatch(r"0|-?[1-9]\d*", key) for key in value):
        return {int(key): item for key, item in value.items()}
    return value


def _as_json(value: Any) -> Any:
    """A result as it would come back from JSON. An object of the solution's own is no value."""
    if type(value) is Remote:
        return _remote_as_json(value)
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return value.tolist()
    return [_as_json(item) for item in value] if isinstance(value, (list, tuple)) else value


def _remote_as_json(value: Any) -> Any:
    return (
        [_as_json(item) for item in value]
        if hasattr(value, "__next__") or isinstance(value, (list, tuple))
        else object()
    )


def _is_same(result: Any, expected: Any) -> bool:
    if isinstance(expected, float) and type(result) in (int, float):
        return math.isclose(result, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    if isinstance(expected, list) and isinstance(result, list):
        return len(result) == len(expected) and all(map(_is_same, result, expected))
    if isinstance(expected, dict) and isinstance(result, dict):
        return result.keys() == expected.keys() and all(_is_same(result[key], expected[key]) for key in expected)
    return bool(result == expected)
