"""Generates the RLJob CRD's CEL transition rules, which restrict edits, from the table in `spec.editable`."""

import json
from collections.abc import Iterator

from rljob_api.base import Json
from rljob_api.spec.editable import EDITABLE_FIELDS, IMMUTABLE_PARTS, IMMUTABLE_STORAGE_FIELDS

ADVICE = "revert the edit, or create a job with a new name. With spec.from, it can start from this job's checkpoint"
# These objects only hold hyperparameters, so an edit may add or remove them. The mere presence of any other object
# changes what the job does.
OPTIONAL_OBJECTS = ("algorithm", "algorithm.critic")


def add_transition_rules(root: Json) -> None:
    """Adds the transition rules to an RLJob's root schema, in place."""
    spec = root["properties"]["spec"]
    root["x-kubernetes-validations"] = list(_root_rules())
    spec["x-kubernetes-validations"] += _spec_rules(spec)
    environment = spec["properties"]["environments"]["items"]
    environment["x-kubernetes-validations"] += _environment_rules(environment)


def _root_rules() -> Iterator[Json]:
    """Yields the rules that read the status, and so must be attached to the root of the schema."""
    yield {
        "rule": "!has(oldSelf.spec.steps) || (has(self.spec.steps) && self.spec.steps >= oldSelf.spec.steps)"
        " || oldSelf.?status.?edit.hasValue()",
        "message": "spec.steps can only be raised",
    }
    same_location = " && ".join(_cel_unchanged(f".spec.?storage.?{name}") for name in IMMUTABLE_STORAGE_FIELDS)
    yield {
        "rule": f"({same_location}) || oldSelf.?status.?reason.orValue('') == 'NoStorage'",
        "message": "only size and retain can be edited in spec.storage. To move the run, start a job with "
        "spec.from: {job: NAME, resume: true}",
    }


def _spec_rules(spec: Json) -> Iterator[Json]:
    """Yields the rules for `spec`, except those for the fields of each environment."""
    for part in IMMUTABLE_PARTS:
        if part != "environments":
            for path, rule in _immutability_checks(spec["properties"][part], part, f".?{part}"):
                yield {"rule": rule, "message": f"spec.{path} cannot be edited: {ADVICE}"}
    yield {
        "rule": f"{_cel_trained_subset('oldSelf', 'self')} && {_cel_trained_subset('self', 'oldSelf')}",
        "message": f"only environments with weight 0 can be added to or removed from spec.environments: {ADVICE}",
    }


def _cel_trained_subset(one: str, other: str) -> str:
    """Returns a CEL expression: every environment of `one` that has a nonzero weight is also in `other`."""
    is_present = f"has({other}.environments) && {other}.environments.exists(o, o.name == e.name)"
    return f"(!has({one}.environments) || {one}.environments.all(e, e.weight == 0.0 || ({is_present})))"


def _environment_rules(environment: Json) -> Iterator[Json]:
    """Yields the rules for one environment. The API server matches the old and new environments by name."""
    for name, schema in environment["properties"].items():
        if name == "name":
            continue
        for path, rule in _immutability_checks(schema, f"environments[].{name}", f".?{name}"):
            yield {
                "rule": f"oldSelf.weight == 0.0 || {rule}",
                "message": f"spec.{path} cannot be edited: {ADVICE}",
            }


def _immutability_checks(schema: Json, path: str, selector: str) -> Iterator[tuple[str, str]]:
    """Yields a path and a CEL immutability check for each largest part of a field that has nothing editable in it.

    `path` is the field's path as `spec.editable` writes it, and `selector` is the CEL suffix that selects it.
    """
    if path in EDITABLE_FIELDS:
        return
    if not any(editable.startswith((f"{path}.", f"{path}[]")) for editable in EDITABLE_FIELDS):
        # The API server stores a default only once the enclosing object exists, and an allowed edit may add that.
        default = f".orValue({json.dumps(schema['default'])})" if "default" in schema else ""
        yield path, _cel_unchanged(selector + default)
    elif "items" in schema:
        fixed = [name for name in schema["items"]["properties"] if f"{path}[].{name}" not in EDITABLE_FIELDS]
        same_fields = " && ".join(
            _cel_unchanged(f"{selector.replace('?', '')}.map(item, item.?{name})") for name in fixed
        )
        is_present = f"{selector}.hasValue()"
        yield path, f"({_cel_unchanged(is_present)} && (!self{is_present} || ({same_fields})))"
    else:
        if path not in OPTIONAL_OBJECTS:
            yield path, _cel_unchanged(f"{selector}.hasValue()")
        for name, child in schema["properties"].items():
            yield from _immutability_checks(child, f"{path}.{name}", f"{selector}.?{name}")


def _cel_unchanged(selector: str) -> str:
    """Returns a CEL expression that is true if the selected value is unchanged.

    The values are wrapped in lists. Otherwise the API server would estimate the cost of the comparison from the longest
    string that a request can hold.
    """
    return f"[self{selector}] == [oldSelf{selector}]"
