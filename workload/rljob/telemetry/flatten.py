"""Nested figures and settings, each under its path."""

import math
from collections.abc import Iterator
from typing import Any


def leaves(node: Any, separator: str, path: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(node, dict | list):
        yield path, node
        return
    for name, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield from leaves(value, separator, f"{path}{separator}{name}" if path else str(name))


def numbers(node: Any) -> dict[str, float]:
    return {name: value for name, value in leaves(node, "/") if isinstance(value, int | float) and math.isfinite(value)}
