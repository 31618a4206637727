"""Looks up columns in a dataset row, and converts a prompt's cell to chat messages."""

import functools
import math
import re
from typing import Any

from rljob.rewards import cells
from rljob.rewards.answers import as_text
from rljob_api.base import Json


class BadRow(Exception):
    """Raised for a row that cannot be used. The message continues a sentence that starts like "a.csv, row 3"."""


@functools.lru_cache(maxsize=2**16)
def normalise_name(column: str) -> str:
    """Returns a column's name in lower case, without whitespace, underscores, hyphens and byte order marks."""
    return re.sub(r"[\s_\-\ufeff]+", "", column).lower()


def find_column(row: Json, name: str) -> str | None:
    """Returns the path of the column `name` as the row spells it, or None if the row has no such column.

    A dot in a name or path selects a key of a column that holds an object.
    """
    if name in row:
        return name
    spellings = {normalise_name(column): column for column in row}
    if column := spellings.get(normalise_name(name)):
        return column
    outer_name, _, inner_name = name.partition(".")
    outer_column = spellings.get(normalise_name(outer_name))
    if not outer_column:
        return None
    nested = parse_embedded_objects(row[outer_column])
    inner_path = find_column(nested, inner_name) if isinstance(nested, dict) else None
    return f"{outer_column}.{inner_path}" if inner_path else None


def get_cell(row: Json, path: str) -> Any:
    """Returns the value at a path from `find_column`, or None if this row has none."""
    if path in row:
        return row[path]
    outer, _, inner = path.partition(".")
    nested = parse_embedded_objects(row.get(outer))
    return get_cell(nested, inner) if isinstance(nested, dict) else None


def parse_embedded_objects(value: Any) -> Any:
    """Parses text that starts with `{` or `[{`, and returns other values unchanged.

    CSV files and ROLL's datasets store objects as text.
    """
    return cells.parse_structured(value) if isinstance(value, str) and re.match(r"\s*(\[\s*)?\{", value) else value


def is_empty(value: Any) -> bool:
    return value in (None, [], {}) or (isinstance(value, float) and math.isnan(value)) or not as_text(value)


def to_messages(value: Any, column: str) -> list[Json]:
    """Converts a prompt, given as text or as a list of messages, to chat messages. `column` is for errors."""
    if is_empty(value):
        raise BadRow(f"has nothing in the column {column!r}. Fill it in, or remove the row")
    parsed = parse_embedded_objects(value)
    is_chat = isinstance(parsed, list) and all(isinstance(message, dict) and "role" in message for message in parsed)
    if not is_chat:
        # The pattern matches the start of a list of messages in Python's syntax, which could not be parsed.
        if isinstance(value, list | dict) or re.match(r"\[\{'(role|content)': ", str(value)):
            raise BadRow(f"has neither text nor a list of messages with role and content in the column {column!r}")
        return [{"role": "user", "content": value if isinstance(value, str) else as_text(value)}]
    messages = [_clean_message(message, column) for message in parsed]
    # Data for supervised training ends with the reply, which the policy must not see.
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(message["role"] == "user" for message in messages):
        raise BadRow(f"has no user's message in the column {column!r}")
    return messages


def _clean_message(message: Json, column: str) -> Json:
    """Returns the message with its content as one string, and without the keys whose value is None."""
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(part.get("text") or "" for part in content)
    has_only_tool_calls = content is None and message.get("tool_calls")
    if not isinstance(content, str) and not has_only_tool_calls:
        raise BadRow(f"has a message in the column {column!r} whose content is not text")
    return {key: value for key, value in message.items() if value is not None} | {"content": content or ""}
