"""Finds the answer within a reference solution or a reply."""

import re
from decimal import Decimal
from typing import Any


def as_text(value: Any) -> str:
    """A spreadsheet or a JSON writer may have turned 7 into 7.0, and 0.00001 into 1e-05."""
    if isinstance(value, list) and len(value) == 1:
        return as_text(value[0])
    if isinstance(value, float):
        return format(Decimal(repr(value)).normalize(), "f")
    return str(value).strip()


def final_answer(value: Any) -> str:
    """In GSM8K's styles, a worked solution ends with #### or a line of "A:", and the answer."""
    text = as_text(value)
    marked = re.search(r"(?:####|\nA:)([^\n#]+)\Z", text)
    return marked[1].strip() if marked else text


def marked_answer(reply: str) -> str:
    """What the reply marks as its answer, by <answer> tags, \\boxed{} or ####; or else all of it."""
    reply = after_thinking(reply)
    if "<answer>" in reply:
        reply = reply.rpartition("<answer>")[2].partition("</answer>")[0]
    if "\\boxed{" in reply:
        rest, depth = reply.rpartition("\\boxed{")[2], 1
        for end, character in enumerate(rest):
            if (depth := depth + (character == "{") - (character == "}")) == 0:
                return re.sub(r"^\\text(?:bf)?\{(.*)\}$", r"\1", rest[:end].strip())
    return final_answer(reply)


def after_thinking(reply: str) -> str:
    """What a model tries out while it thinks is not its answer."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]
