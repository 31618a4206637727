"""Flattens nested metrics and settings into paths and values."""

import math
from collections.abc import Iterator
from typing import Any


def leaves(node: Any, separator: str, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the path and value of each leaf in nested dicts and lists. A list's indexes become parts of the path."""
    if not isinstance(node, dict | list):
        yield path, node
        return
    children = node.items() if isinstance(node, dict) else enumerate(node)
    for key, child in children:
        child_path = f"{path}{separator}{key}" if path else str(key)
        yield from leaves(child, separator, child_path)


def finite_numbers(node: Any) -> dict[str, float]:
    """Returns the leaves that are finite numbers, keyed by their slash-separated paths."""
    return {path: value for path, value in leaves(node, "/") if isinstance(value, int | float) and math.isfinite(value)}
