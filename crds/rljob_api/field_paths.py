"""Sets one field of a manifest, given a path such as spec.environments[0].weight."""

import re
from typing import Any

# The pattern of a path: field names separated by dots, and list indexes in brackets.
PATH_PATTERN = r"[^.\[\]=\s]+(\.[^.\[\]=\s]+|\[[0-9]+\])*"


def set_field(document: Any, path: str, value: Any) -> None:
    """Sets the field at `path` in place, creating missing parents. A value of None removes the field.

    Raises a LookupError that explains the problem if the path does not fit the document.
    """
    keys = [int(index) if index else name for name, index in re.findall(r"([^.\[\]]+)|\[([0-9]+)\]", path)]
    _set_at(document, keys, value, "the manifest")


def _set_at(node: Any, keys: list[Any], value: Any, name: str | int) -> None:
    """Follows `keys` from `node` and sets the value there. `name` is what error messages call `node`."""
    key, *remaining = keys
    is_index = isinstance(key, int)
    has_expected_type = isinstance(node, list if is_index else dict)
    if not has_expected_type:
        raise LookupError(f"{name} has no {'item' if is_index else 'field'} {key}")
    if is_index and key > len(node):
        raise LookupError(f"{name} has only {len(node)} items, counted from 0")
    is_missing = key == len(node) if is_index else node.get(key) is None
    if is_missing:
        if value is None:
            return
        if is_index:
            node.append(None)
        node[key] = [] if remaining and isinstance(remaining[0], int) else {}
    if remaining:
        _set_at(node[key], remaining, value, key)
    elif value is None:
        del node[key]
    else:
        node[key] = value
