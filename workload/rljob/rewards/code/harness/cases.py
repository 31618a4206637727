"""Runs tests that are pairs of an input and its expected output, on a whole program or on one function."""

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
from rljob.rewards.code.harness.proxy import RemoteProxy

# The absolute and relative error that contest judges usually allow for a non-integer number.
TOLERANCE = 1e-6
MAX_OUTPUT_BYTES = 2**26


def run_tests(job: dict[str, Any], channel: Channel) -> bool:
    """Returns whether all cases pass, and stops at the first failure. A case that times out kills this process."""
    if not job["function"]:
        return all(_program_passes(job["code"][0], stdin, stdout, job["seconds"]) for stdin, stdout in job["cases"])
    signal.setitimer(signal.ITIMER_REAL, job["seconds"])
    module = channel.request("load", job["code"], [], job["function"])
    # For some tasks, APPS wraps every expected output in a list. All cases must then match in that way.
    matches_bare = True
    matches_wrapped = True
    with open(os.devnull, "w") as devnull, contextlib.redirect_stdout(devnull):
        for arguments, expected in job["cases"]:
            signal.setitimer(signal.ITIMER_REAL, job["seconds"])
            owner = module.Solution() if hasattr(getattr(module, "Solution", None), job["function"]) else module
            function = getattr(owner, job["function"])
            if isinstance(arguments, dict):
                result = _to_json(function(**arguments))
            else:
                result = _to_json(function(*map(_restore_int_keys, arguments)))
            matches_bare = matches_bare and _is_same_value(result, expected)
            matches_wrapped = matches_wrapped and _is_same_value([result], expected)
            if not (matches_bare or matches_wrapped):
                return False
    return True


def _program_passes(code: str, input_text: str, expected: str, timeout: float) -> bool:
    """Runs the code in a new interpreter, and returns whether it exits successfully with the expected output."""
    if not input_text.endswith("\n"):
        input_text += "\n"
    with contextlib.ExitStack() as stack:
        program = stack.enter_context(tempfile.NamedTemporaryFile("wb", suffix=".py"))
        stdin = stack.enter_context(tempfile.TemporaryFile())
        stdout = stack.enter_context(tempfile.TemporaryFile())
        program.write(code.encode(errors="replace"))
        program.flush()
        stdin.write(input_text.replace("\r\n", "\n").encode(errors="replace"))
        stdin.seek(0)
        command = [sys.executable, "-I", "-X", "utf8", "-X", "int_max_str_digits=0", program.name]
        signal.setitimer(signal.ITIMER_REAL, timeout)
        exit_code = subprocess.call(command, stdin=stdin, stdout=stdout, stderr=subprocess.DEVNULL)
        signal.setitimer(signal.ITIMER_REAL, 0)
        stdout.seek(0)
        return exit_code == 0 and _is_same_output(stdout.read(MAX_OUTPUT_BYTES).decode(errors="replace"), expected)


def _is_same_output(printed: str, expected: str) -> bool:
    """Compares two outputs line by line and word by word, ignoring the amount of whitespace and empty lines."""
    printed_lines = _words_by_line(printed)
    expected_lines = _words_by_line(expected)
    if printed_lines == expected_lines:
        return True
    if list(map(len, printed_lines)) != list(map(len, expected_lines)):
        return False
    return all(map(_is_same_word, itertools.chain(*printed_lines), itertools.chain(*expected_lines)))


def _words_by_line(text: str) -> list[list[str]]:
    return [line.split() for line in text.splitlines() if line.strip()]


def _is_same_word(printed: str, expected: str) -> bool:
    """Compares two words. An expected decimal allows `TOLERANCE`, and an expected integer may be printed as 5.0."""
    if re.fullmatch(r"-?\d+\.\d+([eE][-+]?\d+)?", expected) and re.fullmatch(r"-?\d+\.?\d*([eE][-+]?\d+)?", printed):
        return math.isclose(float(printed), float(expected), rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return re.sub(r"^(-?\d+)\.0+$", r"\1", printed) == expected or printed == expected


def _restore_int_keys(argument: Any) -> Any:
    """Converts a dict's keys to integers if they all look like integers, since JSON stores every key as a string."""
    if isinstance(argument, dict) and all(re.fullmatch(r"0|-?[1-9]\d*", key) for key in argument):
        return {int(key): value for key, value in argument.items()}
    return argument


def _to_json(result: Any) -> Any:
    """Converts a result to what a round trip through JSON would give, to compare it with the expected output."""
    if type(result) is RemoteProxy:
        return _proxy_to_json(result)
    if isinstance(result, dict):
        return {str(key): _to_json(value) for key, value in result.items()}
    if hasattr(result, "tolist"):
        return result.tolist()
    return [_to_json(element) for element in result] if isinstance(result, (list, tuple)) else result


def _proxy_to_json(proxy: Any) -> Any:
    """Converts a remote iterator or sequence to a list, and any other remote object to one that equals nothing."""
    if hasattr(proxy, "__next__") or isinstance(proxy, (list, tuple)):
        return [_to_json(element) for element in proxy]
    return object()


def _is_same_value(result: Any, expected: Any) -> bool:
    if isinstance(expected, float) and type(result) in (int, float):
        return math.isclose(result, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    if isinstance(expected, list) and isinstance(result, list):
        return len(result) == len(expected) and all(map(_is_same_value, result, expected))
    if isinstance(expected, dict) and isinstance(result, dict):
        return result.keys() == expected.keys() and all(_is_same_value(result[key], expected[key]) for key in expected)
    return bool(result == expected)
