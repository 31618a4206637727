"""Resolves `{fromEnv: NAME}` references in a `config` to environment variables, which keeps secrets out of the spec."""

import os
from collections.abc import Iterator
from typing import Any

from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

REFERENCE_KEY = "fromEnv"


def referenced_variable(node: Any) -> str | None:
    """Returns the variable's name if the value is a `{fromEnv: NAME}` reference, and otherwise None."""
    if isinstance(node, dict) and node.keys() == {REFERENCE_KEY} and isinstance(node[REFERENCE_KEY], str):
        return str(node[REFERENCE_KEY])
    return None


def find_references(node: Any, path: str, in_config: bool = False) -> Iterator[tuple[str, str]]:
    """Yields the field path and the variable name of each reference in any `config` of a spec."""
    name = referenced_variable(node) if in_config else None
    if name:
        yield path, name
    elif isinstance(node, dict):
        for key, value in node.items():
            yield from find_references(value, f"{path}.{key}", in_config or key == "config")
    elif isinstance(node, list):
        for index, element in enumerate(node):
            yield from find_references(element, f"{path}[{index}]", in_config)


def require_set(spec: Json) -> None:
    """Raises a `Refusal` if the spec refers to an environment variable that is not set."""
    for field, name in find_references(spec, "spec"):
        _read_variable(name, field)


def substitute(node: Any, path: str = "config") -> Any:
    """Returns a copy of a `config` with each reference replaced by the variable's value."""
    if name := referenced_variable(node):
        return _read_variable(name, path)
    if isinstance(node, dict):
        return {key: substitute(value, f"{path}.{key}") for key, value in node.items()}
    if isinstance(node, list):
        return [substitute(element, f"{path}[{index}]") for index, element in enumerate(node)]
    return node


def _read_variable(name: str, field: str) -> str:
    if name not in os.environ:
        raise Refusal(
            Reason.VARIABLE_NOT_SET,
            f"{field} names the variable {name}, which is not set. "
            "Export it, or in a cluster set it in spec.pod.env or spec.pod.envFrom.",
        )
    return os.environ[name]
