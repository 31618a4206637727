"""Compares two stored specs field by field, and looks each field up in the table of what may change."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from rljob_api import variables
from rljob_api.base import Json
from rljob_api.secret_names import HIDDEN
from rljob_api.spec.editable import FIXED
from rljob_api.spec_secrets import without_secrets

COMPARED = (*FIXED, "evaluation", "steps")
ITEM = "[]"


@dataclass(frozen=True)
class Difference:
    keys: tuple[str, ...]
    """The path from the top of the spec, with [] for an item of a list."""
    field: str
    """The path as it is shown, with environments by name."""
    old: Any
    new: Any
    environment: str | None = None

    def is_within(self, paths: Iterable[str]) -> bool:
        """Whether the field is one of these, such as environments[].weight, or is part of one."""
        prefixes = (tuple(path.replace(ITEM, f".{ITEM}").split(".")) for path in paths)
        return any(self.keys[: len(prefix)] == prefix for prefix in prefixes)


def between(old: Json, new: Json) -> list[Difference]:
    """Secrets are never compared, and no difference shows one."""
    old, new = without_secrets(old), without_secrets(new)
    found: list[Difference] = []
    for part in COMPARED:
        if part == "environments":
            found += _in_environments(old.get(part, []), new.get(part, []))
        else:
            found += _within(Difference((part,), f"spec.{part}", old.get(part), new.get(part)))
    return found


def field_of(environment: str) -> str:
    return f"spec.environments[{environment}]"


def _in_environments(old: list[Json], new: list[Json]) -> Iterator[Difference]:
    before, now = ({environment["name"]: environment for environment in listed} for listed in (old, new))
    for name in before | now:
        yield from _within(Difference(("environments", ITEM), field_of(name), before.get(name), now.get(name), name))


def _within(at: Difference) -> Iterator[Difference]:
    old, new = at.old, at.new
    if _is_secret(old) and _is_secret(new) and (variables.named_by(old) or variables.named_by(new)):
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            inner = Difference((*at.keys, key), f"{at.field}.{key}", old.get(key), new.get(key), at.environment)
            yield from _within(inner)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (was, now) in enumerate(zip(old, new, strict=True)):
            yield from _within(Difference((*at.keys, ITEM), f"{at.field}[{index}]", was, now, at.environment))
    elif old != new:
        yield at


def _is_secret(value: Any) -> bool:
    return bool(variables.named_by(value)) or (isinstance(value, str) and HIDDEN in value)
