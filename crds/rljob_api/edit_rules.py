"""The CRD's transition rules, in CEL, made from the table of what may change."""

import json
from collections.abc import Iterator

from rljob_api.base import Json
from rljob_api.spec.editable import EDITABLE, FIXED, FIXED_STORAGE

ADVICE = "undo that, or start a job with a new name. spec.from lets it start from this one's checkpoint"
# These objects only tune, so an edit may bring or remove them. Any other means something by being there.
ONLY_TUNING = ("algorithm", "algorithm.critic")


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
    same_place = " && ".join(_same(f".spec.?storage.?{name}") for name in FIXED_STORAGE)
    yield {
        "rule": f"({same_place}) || oldSelf.?status.?reason.orValue('') == 'NoStorage'",
        "message": "of spec.storage only size and retain can be edited. To move the run, start a job with "
        "spec.from: {job: NAME, resume: true}",
    }


def _of_spec(spec: Json) -> Iterator[Json]:
    for part in FIXED:
        if part != "environments":
            for path, rule in _unchanged(spec["properties"][part], part, f".?{part}"):
                yield {"rule": rule, "message": f"spec.{path} cannot be edited: {ADVICE}"}
    yield {
        "rule": f"{_trained_among('oldSelf', 'self')} && {_trained_among('self', 'oldSelf')}",
        "message": f"of spec.environments only one of weight 0 can be added or removed: {ADVICE}",
    }


def _trained_among(one: str, other: str) -> str:
    """Each environment of `one` that is trained on is in `other` too."""
    is_there = f"has({other}.environments) && {other}.environments.exists(o, o.name == e.name)"
    return f"(!has({one}.environments) || {one}.environments.all(e, e.weight == 0.0 || ({is_there})))"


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
        yield path, _same(selector + default)
    elif "items" in schema:
        fixed = [name for name in schema["items"]["properties"] if f"{path}[].{name}" not in EDITABLE]
        columns = " && ".join(_same(f"{selector.replace('?', '')}.map(item, item.?{name})") for name in fixed)
        is_there = f"{selector}.hasValue()"
        yield path, f"({_same(is_there)} && (!self{is_there} || ({columns})))"
    else:
        if path not in ONLY_TUNING:
            yield path, _same(f"{selector}.hasValue()")
        for name, inner in schema["properties"].items():
            yield from _unchanged(inner, f"{path}.{name}", f"{selector}.?{name}")


def _same(selector: str) -> str:
    """Within a list, since the API server would else estimate the cost by the longest text that a request can hold."""
    return f"[self{selector}] == [oldSelf{selector}]"
