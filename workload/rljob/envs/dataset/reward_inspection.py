"""Infers from a reward function's bytecode which inputs it reads. This module runs in the function's own process."""

import dis
import inspect
from collections.abc import Callable, Collection
from typing import Any, Literal

RewardInputs = Literal["answer", "reply", "unknown"]
"""Whether a reward reads the task's reference answer, reads only the reply, or could do either."""

# The arguments that reveal nothing about the task.
REPLY_ONLY_ARGUMENTS = {
    "completion",
    "completions",
    "completion_ids",
    "completion_answer",
    "completion_thinking",
    "stop_reason",
    "stop_string",
    "trainer_state",
    "log_metric",
    "log_extra",
}
# A function that uses one of these as a variable, attribute or string is assumed to read the answer.
ANSWER_NAMES = {"answer", "ground_truth", "reward_model", "final_answer", "solution", "target", "label"}


def infer_inputs(function: Callable[..., Any], config: Collection[str]) -> RewardInputs:
    """Returns what `function` reads. The parameters that are named in `config` are ignored."""
    if not inspect.isfunction(function):
        return "unknown"
    loaded_names = set()
    for instruction in dis.get_instructions(function):
        if "LOAD" in instruction.opname:
            values = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
            loaded_names |= {value for value in values if isinstance(value, str)}
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    used_by_closures = set(function.__code__.co_cellvars)
    used_parameters = (loaded_names | used_by_closures).intersection(parameters) - set(config)
    if used_parameters <= REPLY_ONLY_ARGUMENTS:
        return "reply"
    return "answer" if loaded_names & ANSWER_NAMES else "unknown"
