"""Finds the answer within a reference solution."""

import re
from decimal import Decimal
from typing import Any


def as_text(value: Any) -> str:
    """A cell as text. A spreadsheet or a JSON writer may have turned 7 into 7.0, and 0.00001 into 1e-05."""
    if isinstance(value, list) and len(value) == 1:
        return as_text(value[0])
    if isinstance(value, float):
        return format(Decimal(repr(value)).normalize(), "f")
    return str(value).strip()


def final_answer(value: Any) -> str:
    """The end of a worked solution in GSM8K's styles, after #### or a line of "A:". Other text stays whole."""
    text = as_text(value)
    marked = re.search(r"(?:####|\nA:)([^\n#]+)\Z", text)
    return marked[1].strip() if marked else text
