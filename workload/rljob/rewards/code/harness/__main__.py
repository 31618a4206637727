"""Reads `job`, the tests and the reply's code as JSON, from standard input, and exits with the tests' verdict."""

import contextlib
import functools
import io
import json
import os
import sys
import traceback
from typing import Callable

from rljob.rewards.code.harness import CANNOT_RUN, FAILED, PASSED

# The prctl option that controls whether other processes may trace this one or read its memory.
PR_SET_DUMPABLE = 4


def prepare() -> Callable[[], bool]:
    """Returns the function that runs the tests. None of the reply's code runs before that function is called."""
    with contextlib.suppress(ImportError, OSError):
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)
    from rljob.rewards.code.harness import solution

    channel = solution.start()  # Forks before the job is read, so the tests are never in the solution's memory.
    job = json.load(sys.stdin)
    sys.stdin = io.StringIO()
    if "tests" in job:
        from rljob.rewards.code.harness import scripts

        return functools.partial(scripts.run_tests, job, channel, scripts.prepare_namespace(job))
    from rljob.rewards.code.harness import cases

    return functools.partial(cases.run_tests, job, channel)


try:
    run_tests = prepare()
except Exception as error:
    print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
    os._exit(CANNOT_RUN)
try:
    os._exit(PASSED if run_tests() else FAILED)
except BaseException:
    traceback.print_exc()
    os._exit(FAILED)
