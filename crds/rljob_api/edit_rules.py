"""The CRD's transition rules, in CEL, made from the table of what may change."""

import json
from collections.abc import Iterator

from rljob_api.base import Json
from rljob_api.spec.editable import EDITABLE, FIXED, FIXED_STORAGE

ADVICE = "undo that, or start a job with a new name. spec.from lets it start from this one's checkpoint"
_TRAINED_NAMES = "(!has({0}.environments) || {0}.environments.all(e, e.weight == 0.0 || e.name in {1}))"
_NAMES = "(has({0}.environments) ? {0}.environments.map(e, e.name) : [])"


def add_to(root: Json) -> None:
    """`root` is an RLJob's schema. A rule there can read the status too."""
    spec = root["properties"]["spec"]
    root["x-kubernetes-validations"] = list(_by_status())
    spec["x-kubernetes-validations"] += _of_spec(spec)
    environment = spec["properties"]["environments"]["items"]
    environment["x-kubernetes-validations"] += _of_environment(environment)


def _by_status() -> Iterator[Json]:
    yield {
        "rule": "!has(oldSelf.spec.steps) || (has(self.spec.steps) && self.spec.steps >= oldSelf.spec.steps)"
        " || oldSelf.?status.?edit.hasValue()",
        "message": "spec.steps can only be raised",
    }
    same_place = " && ".join(f"self.spec.?storage.?{name} == oldSelf.spec.?storage.?{name}" for name in FIXED_STORAGE)
    yield {
        "rule": f"({same_place}) || oldSelf.?status.?reason == optional.of('NoStorage')",
        "message": "of spec.storage only size and retain can be edited. To move the run, start a job with "
        "spec.from: {job: NAME, resume: true}",
    }


def _of_spec(spec: Json) -> Iterator[Json]:
    for part in FIXED:
        if part != "environments":
            for path, rule in _unchanged(spec["properties"][part], part, f".?{part}"):
                yield {"rule": rule, "message": f"spec.{path} cannot be edited: {ADVICE}"}
    stays, was_there = (_TRAINED_NAMES.format(one, _NAMES.format(other)) for one, other in _both_ways())
    yield {
        "rule": f"{stays} && {was_there}",
        "message": f"of spec.environments only one of weight 0 can be added or removed: {ADVICE}",
    }


def _both_ways() -> list[tuple[str, str]]:
    return [("oldSelf", "self"), ("self", "oldSelf")]


def _of_environment(environment: Json) -> Iterator[Json]:
    """The API server pairs the old and the new environments by name."""
    for name, schema in environment["properties"].items():
        for path, rule in _unchanged(schema, f"environments[].{name}", f".?{name}") if name != "name" else ():
            yield {
                "rule": f"oldSelf.weight == 0.0 || {rule}",
                "message": f"spec.{path} cannot be edited: {ADVICE}",
            }


def _unchanged(schema: Json, path: str, selector: str) -> Iterator[tuple[str, str]]:
    """A path and a rule for each largest part of that field which holds nothing editable."""
    if path in EDITABLE:
        return
    if not any(editable.startswith((f"{path}.", f"{path}[]")) for editable in EDITABLE):
        # A default is stored only once the object around it is, which an allowed edit may bring.
        default = f".orValue({json.dumps(schema['default'])})" if "default" in schema else ""
        yield path, f"self{selector}{default} == oldSelf{selector}{default}"
    elif "items" in schema:
        fixed = [name for name in schema["items"]["properties"] if f"{path}[].{name}" not in EDITABLE]
        columns = [f"{selector}.orValue([]).map(item, item.?{name})" for name in fixed]
        yield path, "(" + " && ".join(f"self{column} == oldSelf{column}" for column in columns) + ")"
    else:
        if path not in ("algorithm", "algorithm.critic"):  # These only tune. Any other object means something as such.
            yield path, f"self{selector}.hasValue() == oldSelf{selector}.hasValue()"
        for name, inner in schema["properties"].items():
            yield from _unchanged(inner, f"{path}.{name}", f"{selector}.?{name}")
