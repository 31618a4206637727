"""Separates a model's reasoning from its answer."""

import re

_THINKING = "think|thinking|thought|reasoning|scratchpad"


def after_thinking(reply: str) -> str:
    """The reply without its thinking. What a model tries out there is not its answer."""
    reply = re.split(rf"</(?:{_THINKING})>", reply)[-1]
    return re.split(rf"<(?:{_THINKING})>", reply)[0]
