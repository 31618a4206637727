"""Finds the answer within a reference solution or a reply."""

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
    """In GSM8K's style, a worked solution ends with #### and the answer."""
    text = as_text(value)
    _, mark, last = text.rpartition("####")
    return last.strip() if mark and "\n" not in last.strip() else text


def after_thinking(reply: str) -> str:
    """What a model tries out while it thinks is not its answer."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]
