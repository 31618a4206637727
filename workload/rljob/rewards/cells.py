"""Parses lists and objects that a dataset cell stores as text: JSON, or the repr of Python or NumPy."""

import ast
import contextlib
import json
import re
import warnings
from typing import Any

# Matches a quoted Python string.
_STRING = r"""(?:'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")"""
# Matches the places where NumPy's repr differs from a Python literal: the end of an element (a string or "}"), with
# the gap before the next element if the comma is missing; "array("; and ", dtype=...".
_TOKEN = re.compile(rf"(?P<item>{_STRING}|\}})(?P<gap>\s+(?=['\"{{]))?|array\(|,\s*dtype=[^)]*(?=\))")


def parse_structured(value: Any) -> Any:
    """Returns the list or dict that a cell's text represents. Any other value is returned unchanged."""
    if not (isinstance(value, str) and re.match(r"\s*[\[{]", value)):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    parse_errors = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
    with contextlib.suppress(*parse_errors), warnings.catch_warnings(action="ignore"):
        literal = ast.literal_eval(_TOKEN.sub(_as_python, value.strip()))
        if isinstance(literal, list | dict):
            return json.loads(json.dumps(literal))
    return value


def _as_python(token: re.Match[str]) -> str:
    """Rewrites one token of NumPy's repr as Python.

    NumPy prints an array without commas, and a nested array as array([...], dtype=object).
    """
    if token["item"]:
        return token["item"] + ("," if token["gap"] else "")
    return "(" if token[0] == "array(" else ""
