"""What a reward function's code shows that it looks at. It runs in the user's process."""

import dis
import inspect
from collections.abc import Callable, Collection
from typing import Any, Literal

Sight = Literal["answer", "reply", "unknown"]
"""Whether a reward reads the task's answer, sees only the reply, or may do either."""

OF_THE_REPLY = {
    "completion",
    "completions",
    "completion_ids",
    "stop_reason",
    "stop_string",
    "trainer_state",
    "log_metric",
    "log_extra",
}
ANSWER_COLUMNS = {"answer", "ground_truth", "reward_model", "final_answer", "solution", "target", "label"}


def sight_of(function: Callable[..., Any], config: Collection[str]) -> Sight:
    if not inspect.isfunction(function):
        return "unknown"
    names = set()
    for instruction in dis.get_instructions(function):
        if "LOAD" in instruction.opname:
            values = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
            names |= {value for value in values if isinstance(value, str)}
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    given = (names | set(function.__code__.co_cellvars)).intersection(parameters) - set(config)
    if given <= OF_THE_REPLY:
        return "reply"
    return "answer" if names & ANSWER_COLUMNS else "unknown"
