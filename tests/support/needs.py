"""Skips a test whose prerequisites are missing on this machine."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def missing(reason):
    """Skips the test, or fails it in CI, which must run every test."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"With CI=true no test may be skipped, but {reason}")
    pytest.skip(reason)


def vllm():
    """Requires vLLM's CPU kernels."""
    from rljob.inference.choice import why_not_vllm

    if reason := why_not_vllm(gpus=False):
        missing(f"{reason}. `make rig` builds the kernels")


def shared(path):
    """Returns the path of a public dataset or sample input in ../shared. Skips the test if it is missing, even in CI."""
    file = ROOT.parent / "shared" / path
    if not file.exists():
        pytest.skip(f"../shared/{path} is not here")
    return file


def bubblewrap():
    """Requires a working bubblewrap."""
    from rljob.sandboxes.bubblewrap import bubblewrap_problem

    if reason := bubblewrap_problem():
        missing(reason)
