"""Converts a dataset cell to the text of its reference answer."""

import re
from decimal import Decimal
from typing import Any


def as_text(value: Any) -> str:
    """Returns a cell's value as text, and unwraps a list of one element.

    Floats are written in plain digits, since a spreadsheet or JSON writer may turn 7 into 7.0 and 0.00001 into 1e-05.
    """
    if isinstance(value, list) and len(value) == 1:
        return as_text(value[0])
    if isinstance(value, float):
        return format(Decimal(repr(value)).normalize(), "f")
    return str(value).strip()


def final_answer(value: Any) -> str:
    """Returns the answer at the end of a GSM8K-style solution, after "####" or "A:". Other text is returned whole."""
    text = as_text(value)
    match = re.search(r"(?:####|\nA:)([^\n#]+)\Z", text)
    return match[1].strip() if match else text
