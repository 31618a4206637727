"""Compares two stored specs field by field."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from rljob_api import variables
from rljob_api.base import Json
from rljob_api.secret_names import HIDDEN
from rljob_api.spec.editable import IMMUTABLE_PARTS
from rljob_api.spec_secrets import without_secrets

COMPARED_PARTS = (*IMMUTABLE_PARTS, "evaluation", "steps")
# Stands for any item of a list in a path, as in environments[].weight.
LIST_ITEM = "[]"


@dataclass(frozen=True)
class Difference:
    """A field that has different values in two specs."""

    keys: tuple[str, ...]
    """The path from the top of the spec, with `LIST_ITEM` for an item of a list."""
    field: str
    """The path as messages show it, with environments by name."""
    old: Any
    new: Any
    environment: str | None = None
    """The name of the environment that the field belongs to."""

    def is_within(self, paths: Iterable[str]) -> bool:
        """Returns whether the field is one of `paths`, such as environments[].weight, or is nested in one."""
        prefixes = (tuple(path.replace(LIST_ITEM, f".{LIST_ITEM}").split(".")) for path in paths)
        return any(self.keys[: len(prefix)] == prefix for prefix in prefixes)


def between(old: Json, new: Json) -> list[Difference]:
    """Returns the differences within `COMPARED_PARTS`, after `without_secrets` has been applied to both specs."""
    old = without_secrets(old)
    new = without_secrets(new)
    differences: list[Difference] = []
    for part in COMPARED_PARTS:
        if part == "environments":
            differences += _compare_environments(old.get(part, []), new.get(part, []))
        else:
            differences += _compare(Difference((part,), f"spec.{part}", old.get(part), new.get(part)))
    return differences


def environment_field(environment: str) -> str:
    """Returns the path by which messages and records refer to the environment with this name."""
    return f"spec.environments[{environment}]"


def _compare_environments(old: list[Json], new: list[Json]) -> Iterator[Difference]:
    """Compares environments by name, regardless of their order."""
    old_by_name = {environment["name"]: environment for environment in old}
    new_by_name = {environment["name"]: environment for environment in new}
    keys = ("environments", LIST_ITEM)
    for name in old_by_name | new_by_name:
        yield from _compare(
            Difference(keys, environment_field(name), old_by_name.get(name), new_by_name.get(name), name)
        )


def _compare(node: Difference) -> Iterator[Difference]:
    """Yields the innermost fields in which `node.old` and `node.new` differ, if they differ at all."""
    old, new = node.old, node.new
    if (
        _is_secret(old)
        and _is_secret(new)
        and (variables.referenced_variable(old) or variables.referenced_variable(new))
    ):
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            field = f"{node.field}.{key}"
            yield from _compare(Difference((*node.keys, key), field, old.get(key), new.get(key), node.environment))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (old_value, new_value) in enumerate(zip(old, new, strict=True)):
            field = f"{node.field}[{index}]"
            yield from _compare(Difference((*node.keys, LIST_ITEM), field, old_value, new_value, node.environment))
    elif old != new:
        yield node


def _is_secret(value: Any) -> bool:
    """Returns whether the value is a {fromEnv: NAME} reference, or a string from which a secret was removed."""
    return bool(variables.referenced_variable(value)) or (isinstance(value, str) and HIDDEN in value)
