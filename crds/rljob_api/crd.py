"""Turns the models into a CustomResourceDefinition. `make generate` writes it to its files."""

from collections.abc import Iterator

from rljob_api import GROUP, KIND, PLURAL, SWEEP_KIND, SWEEP_PLURAL, VERSION, edit_rules
from rljob_api.base import Json, Record, Settings
from rljob_api.spec import RLJobSpec
from rljob_api.status import RLJobStatus
from rljob_api.sweep import RLSweepSpec, RLSweepStatus

COLUMNS = [
    ("Phase", "string", ".status.phase"),
    ("Step", "string", ".status.summary.step"),
    ("Reward", "string", ".status.summary.reward"),
    ("Restarts", "integer", ".status.restarts"),
    ("Age", "date", ".metadata.creationTimestamp"),
    ("Reason", "string", ".status.reason"),
    ("Message", "string", ".status.message"),
]
SWEEP_COLUMNS = [
    COLUMNS[0],
    ("Trials", "string", ".status.summary.trials"),
    ("Best", "string", ".status.best.job"),
    *COLUMNS[2:3],
    *COLUMNS[4:],
]
SWEEP_EDITS = [
    {
        "rule": "self.template == oldSelf.template && self.parameters == oldSelf.parameters",
        "message": "spec.template and spec.parameters cannot be edited: give the sweep a new name",
    },
    {"rule": "self.trials >= oldSelf.trials", "message": "spec.trials can only be raised"},
]


def custom_resource_definition() -> Json:
    about = "An RLJob trains a model by reinforcement learning, on a Ray cluster of its own."
    definition = _definition(KIND, PLURAL, about, RLJobSpec, RLJobStatus, [], COLUMNS)
    edit_rules.add_to(definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"])
    return definition


def sweep_definition() -> Json:
    about = "An RLSweep searches for a job's best settings. Each of its trials is an RLJob."
    return _definition(SWEEP_KIND, SWEEP_PLURAL, about, RLSweepSpec, RLSweepStatus, SWEEP_EDITS, SWEEP_COLUMNS)


def definitions() -> list[Json]:
    return [custom_resource_definition(), sweep_definition()]


def fields_of(definition: Json) -> set[str]:
    def under(schema: Json, path: str) -> Iterator[str]:
        for name, inner in schema.get("items", schema).get("properties", {}).items():
            yield path + name
            yield from under(inner, f"{path}{name}.")

    return {name for each in definition["spec"]["versions"] for name in under(each["schema"]["openAPIV3Schema"], "")}


def _definition(
    kind: str,
    plural: str,
    about: str,
    wanted: type[Settings],
    status: type[Record],
    edits: list[dict[str, str]],
    columns: list[tuple[str, str, str]],
) -> Json:
    spec = structural(wanted.model_json_schema(), defaults=True)
    spec.setdefault("x-kubernetes-validations", []).extend(edits)
    schema = {
        "description": about,
        "type": "object",
        "required": ["spec"],
        "properties": {"spec": spec, "status": structural(status.model_json_schema(), defaults=False)},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": kind, "listKind": f"{kind}List", "plural": plural, "singular": kind.lower()},
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}},
                    "additionalPrinterColumns": [
                        {"name": name, "type": form, "jsonPath": path} for name, form, path in columns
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
