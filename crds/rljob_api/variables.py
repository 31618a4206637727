"""`{fromEnv: NAME}` in a `config` stands for a variable, so that the spec itself holds no secret."""

import os
from collections.abc import Iterator
from typing import Any

from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

MARKER = "fromEnv"


def named_by(node: Any) -> str | None:
    """The variable that this value stands for, if it is a marker."""
    if isinstance(node, dict) and node.keys() == {MARKER} and isinstance(node[MARKER], str):
        return str(node[MARKER])
    return None


def named_in(node: Any, path: str, in_config: bool = False) -> Iterator[tuple[str, str]]:
    """The field and the variable of each marker in any `config` of a spec."""
    if in_config and (name := named_by(node)):
        yield path, name
    elif isinstance(node, dict):
        for key, value in node.items():
            yield from named_in(value, f"{path}.{key}", in_config or key == "config")
    elif isinstance(node, list):
        for index, item in enumerate(node):
            yield from named_in(item, f"{path}[{index}]", in_config)


def require_set(spec: Json) -> None:
    for field, name in named_in(spec, "spec"):
        _value(name, field)


def filled(node: Any, path: str = "config") -> Any:
    """A copy of a `config` with each variable's value in place of its marker."""
    if name := named_by(node):
        return _value(name, path)
    if isinstance(node, dict):
        return {key: filled(value, f"{path}.{key}") for key, value in node.items()}
    if isinstance(node, list):
        return [filled(item, f"{path}[{index}]") for index, item in enumerate(node)]
    return node


def _value(name: str, field: str) -> str:
    if name not in os.environ:
        raise Refusal(
            Reason.VARIABLE_NOT_SET,
            f"{field} names the variable {name}, which is not set. "
            "Export it, or in a cluster give it in spec.pod.env or spec.pod.envFrom.",
        )
    return os.environ[name]
