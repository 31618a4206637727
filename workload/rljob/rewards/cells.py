"""Lists and objects that a table holds as text: as JSON, or as Python and NumPy print them."""

import ast
import contextlib
import json
import re
import warnings
from typing import Any

_STRING = r"""(?:'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")"""
_TOKEN = re.compile(rf"(?P<item>{_STRING}|\}})(?P<gap>\s+(?=['\"{{]))?|array\(|,\s*dtype=[^)]*(?=\))")


def parsed(value: Any) -> Any:
    """The list or object that a cell spells, or else the cell as it is."""
    if not (isinstance(value, str) and re.match(r"\s*[\[{]", value)):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    unreadable = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
    with contextlib.suppress(*unreadable), warnings.catch_warnings(action="ignore"):
        found = ast.literal_eval(_TOKEN.sub(_as_python, value.strip()))
        if isinstance(found, list | dict):
            return json.loads(json.dumps(found))
    return value


def _as_python(token: re.Match[str]) -> str:
    """NumPy prints an array without commas, and an array within one as array([...], dtype=object)."""
    if token["item"]:
        return token["item"] + ("," if token["gap"] else "")
    return "(" if token[0] == "array(" else ""
