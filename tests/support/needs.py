"""What a test needs of the machine."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def lacking(reason):
    """Skips the test. CI must run everything, so there it fails."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"With CI=true no test may be skipped, but {reason}")
    pytest.skip(reason)


def vllm():
    from rljob.inference.choice import why_not_vllm

    if reason := why_not_vllm(gpus=False):
        lacking(f"{reason}. `make rig` builds the kernels")


def shared(path):
    """Public data and sample inputs, which are kept beside the checkout and not in it."""
    file = ROOT.parent / "shared" / path
    if not file.exists():
        pytest.skip(f"../shared/{path} is not here")
    return file


def bubblewrap():
    from rljob.sandboxes.bubblewrap import bubblewrap_problem

    if reason := bubblewrap_problem():
        lacking(reason)
