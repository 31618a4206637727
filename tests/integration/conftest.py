import os
from importlib.util import find_spec
from unittest import mock

import pytest


@pytest.fixture(scope="session", autouse=True)
def vllm_on_cpu():
    """Has vLLM pick the CPU in this process. It picks once, and a test of its parsers may import it before an engine's."""
    if find_spec("vllm"):
        with mock.patch.dict(os.environ, VLLM_TARGET_DEVICE="cpu"):
            from vllm.platforms import current_platform  # noqa: F401
