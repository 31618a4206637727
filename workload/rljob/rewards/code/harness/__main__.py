"""Reads a job from the standard input, and ends with its verdict."""

import contextlib
import functools
import io
import json
import os
import sys
import traceback
from typing import Callable

from rljob.rewards.code.harness import CANNOT_RUN, FAILED, PASSED


def prepare() -> Callable[[], bool]:
    """Returns the function that runs the tests. None of the reply's code has run before that is called."""
    with contextlib.suppress(ImportError, OSError):
        import ctypes

        ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # Not dumpable: no other process may read or trace this one.
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)
    from rljob.rewards.code.harness import solution

    channel = solution.start()  # Before the tests are read.
    job = json.load(sys.stdin)
    sys.stdin = io.StringIO()
    if "tests" in job:
        from rljob.rewards.code.harness import scripts

        return functools.partial(scripts.passes, job, channel, scripts.prepare(job))
    from rljob.rewards.code.harness import cases

    return functools.partial(cases.passes, job, channel)


try:
    passes = prepare()
except Exception as error:
    print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
    os._exit(CANNOT_RUN)
try:
    os._exit(PASSED if passes() else FAILED)
except BaseException:
    traceback.print_exc()
    os._exit(FAILED)
