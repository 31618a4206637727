"""Separates a model's reasoning from its answer."""

import re

_THINKING_TAGS = "think|thinking|thought|reasoning|scratchpad"


def strip_thinking(reply: str) -> str:
    """Returns the reply without its reasoning, in which a model may try out answers that are not final.

    The result is the text after the last closing tag, up to any tag that is opened and never closed.
    """
    reply = re.split(rf"</(?:{_THINKING_TAGS})>", reply)[-1]
    return re.split(rf"<(?:{_THINKING_TAGS})>", reply)[0]
