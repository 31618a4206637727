"""Starts vLLM's `AsyncLLM`, and explains why if it cannot start."""

import contextlib
import copy
import logging
import sys
import types
from collections.abc import Iterator
from typing import Any

from rljob import machine
from rljob.inference.vllm_errors import FirstErrorFile
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

log = logging.getLogger(__name__)
# Each of vLLM's errors about a configuration or a kernel that cannot report routing has one of these, in lower case.
ROUTING_ERROR_MARKS = ("auxoutput", "routed-experts")


def start(arguments: Any, stat_logger: type, first_error: FirstErrorFile, returns_experts: bool) -> Any:
    """Starts vLLM with these `AsyncEngineArgs`. With `returns_experts` it reports routing, unless it says it cannot."""
    if returns_experts:
        with_experts = copy.deepcopy(arguments)
        with_experts.aux_output_config.enable_return_routed_experts = True
        try:
            return _start(with_experts, stat_logger, first_error)
        except (ValueError, Failure) as error:
            if not any(mark in str(error).lower() for mark in ROUTING_ERROR_MARKS):
                raise
            log.warning("vLLM cannot report routing: %s", " ".join(str(error).split())[:300])
            first_error.clear()
    return _start(arguments, stat_logger, first_error)


def _start(arguments: Any, stat_logger: type, first_error: FirstErrorFile) -> Any:
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.async_llm import AsyncLLM

    try:
        with _without_main_module():
            # Without a usage context, vLLM's batch limit on an H100 is an eighth of what its `LLM` class gets.
            return AsyncLLM.from_engine_args(
                arguments, usage_context=UsageContext.LLM_CLASS, stat_loggers=[stat_logger]
            )
    except RuntimeError:
        if cause := first_error.read():
            raise Failure(
                Reason.WORKER_ERROR,
                f"vLLM on {machine.name()} could not start: {cause}.",
                final=False,
                pod=machine.name(),
            ) from None
        raise


@contextlib.contextmanager
def _without_main_module() -> Iterator[None]:
    """Hides `__main__` from the processes that vLLM spawns. They would import it, and might call `rljob.run` again."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
