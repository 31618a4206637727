"""Turns the models into a CustomResourceDefinition. `make generate` writes it to its files."""

from collections.abc import Iterator

from rljob_api import GROUP, KIND, PLURAL, VERSION
from rljob_api.base import Json, Settings
from rljob_api.spec import RLJobSpec
from rljob_api.spec.job import FIXED
from rljob_api.status import RLJobStatus

COLUMNS = [
    ("Phase", "string", ".status.phase"),
    ("Step", "string", ".status.summary.step"),
    ("Reward", "string", ".status.summary.reward"),
    ("Restarts", "integer", ".status.restarts"),
    ("Age", "date", ".metadata.creationTimestamp"),
    ("Reason", "string", ".status.reason"),
    ("Message", "string", ".status.message"),
]
EDITS = [
    *(
        {
            "rule": f"has(self.{name}) == has(oldSelf.{name}) && (!has(self.{name}) || self.{name} == oldSelf.{name})",
            "message": f"spec.{name} cannot be edited: delete the job and apply it again, or give it a new name",
        }
        for name in (*FIXED, "storage")
    ),
    {"rule": "self.steps >= oldSelf.steps", "message": "spec.steps can only be raised"},
]


def custom_resource_definition() -> Json:
    spec = structural(RLJobSpec.model_json_schema(), defaults=True)
    spec["x-kubernetes-validations"].extend(EDITS)
    schema = {
        "description": "An RLJob trains a model by reinforcement learning, on a Ray cluster of its own.",
        "type": "object",
        "required": ["spec"],
        "properties": {"spec": spec, "status": structural(RLJobStatus.model_json_schema(), defaults=False)},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{PLURAL}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "listKind": f"{KIND}List", "plural": PLURAL, "singular": KIND.lower()},
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}},
                    "additionalPrinterColumns": [
                        {"name": name, "type": kind, "jsonPath": path} for name, kind, path in COLUMNS
                    ],
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


def structural(schema: Json, *, defaults: bool) -> Json:
    """Pydantic's JSON Schema as Kubernetes takes it: no references, no unions, and the CEL rules added."""
    definitions = schema.get("$defs", {})
    rules = {model.__name__: model.rules for model in _subclasses(Settings)}

    def inline(node: Json) -> Json:
        node = dict(node)
        if reference := node.pop("$ref", None):
            return inline(definitions[reference.rpartition("/")[2]] | node)
        if options := [option for option in node.pop("anyOf", []) if option.get("type") != "null"]:
            if len(options) == 1:
                return inline(options[0] | node)
            node |= {"anyOf": [{"type": "integer"}, {"type": "string"}], "x-kubernetes-int-or-string": True}
        return node

    def convert(node: Json) -> Json:
        node = inline(node)
        node.pop("$defs", None)
        title = node.pop("title", None)
        if "properties" in node:
            node["properties"] = {name: convert(child) for name, child in node["properties"].items()}
            if own := rules.get(title):
                node["x-kubernetes-validations"] = [{"rule": rule.cel, "message": rule.message} for rule in own]
        if "items" in node:
            node["items"] = convert(node["items"])
        match node.pop("additionalProperties", False):
            case True:
                node["x-kubernetes-preserve-unknown-fields"] = True
            case dict(values):
                node["additionalProperties"] = convert(values)
        return _with_default(_in_openapi_words(node), defaults)

    return convert(schema)


def _in_openapi_words(node: Json) -> Json:
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "exclusiveMinimum" in node:
        node |= {"minimum": node["exclusiveMinimum"], "exclusiveMinimum": True}
    return node


def _with_default(node: Json, keep: bool) -> Json:
    default, not_stored = node.pop("default", None), node.pop("notStored", False)
    if default is None or not keep:
        return node
    if not not_stored:
        return node | {"default": default}
    if "By default" not in node["description"]:
        node["description"] += f" By default {default}."
    return node


def _subclasses(model: type[Settings]) -> Iterator[type[Settings]]:
    for child in model.__subclasses__():
        yield child
        yield from _subclasses(child)
