"""Builds the CustomResourceDefinitions from the pydantic models. `make generate` writes them to files."""

from collections.abc import Iterator

from rljob_api import GROUP, KIND, PLURAL, SWEEP_KIND, SWEEP_PLURAL, VERSION, edit_rules
from rljob_api.base import ApiModel, Json, StrictModel
from rljob_api.spec import RLJobSpec
from rljob_api.status import RLJobStatus
from rljob_api.sweep import RLSweepSpec, RLSweepStatus

# The columns of `kubectl get`, each as its name, type and JSON path.
_PHASE_COLUMN = ("Phase", "string", ".status.phase")
_REWARD_COLUMN = ("Reward", "string", ".status.summary.reward")
_LOSS_COLUMN = ("Eval-Loss", "string", ".status.summary.heldOutLoss")
_TRAILING_COLUMNS = [
    ("Age", "date", ".metadata.creationTimestamp"),
    ("Reason", "string", ".status.reason"),
    ("Message", "string", ".status.message"),
]
JOB_COLUMNS = [
    _PHASE_COLUMN,
    ("Step", "string", ".status.summary.step"),
    _REWARD_COLUMN,
    _LOSS_COLUMN,
    ("Restarts", "integer", ".status.restarts"),
    *_TRAILING_COLUMNS,
]
SWEEP_COLUMNS = [
    _PHASE_COLUMN,
    ("Trials", "string", ".status.summary.trials"),
    ("Best", "string", ".status.best.job"),
    _REWARD_COLUMN,
    _LOSS_COLUMN,
    *_TRAILING_COLUMNS,
]
SWEEP_TRANSITION_RULES = [
    {
        "rule": "self.template == oldSelf.template && self.parameters == oldSelf.parameters",
        "message": "spec.template and spec.parameters cannot be edited: give the sweep a new name",
    },
    {"rule": "self.trials >= oldSelf.trials", "message": "spec.trials can only be raised"},
]


def custom_resource_definition() -> Json:
    """Returns the CRD of RLJob."""
    description = "An RLJob trains a model by reinforcement learning, on its own Ray cluster."
    definition = _definition(KIND, PLURAL, description, RLJobSpec, RLJobStatus, [], JOB_COLUMNS)
    edit_rules.add_transition_rules(definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"])
    return definition


def sweep_definition() -> Json:
    """Returns the CRD of RLSweep."""
    description = "An RLSweep searches for a job's best settings. Each of its trials is an RLJob."
    return _definition(
        SWEEP_KIND, SWEEP_PLURAL, description, RLSweepSpec, RLSweepStatus, SWEEP_TRANSITION_RULES, SWEEP_COLUMNS
    )


def definitions() -> list[Json]:
    """Returns all CRDs of this release."""
    return [custom_resource_definition(), sweep_definition()]


def fields_of(definition: Json) -> set[str]:
    """Returns the dotted path of every field in any version of a CRD."""

    def walk(schema: Json, prefix: str) -> Iterator[str]:
        for name, child in schema.get("items", schema).get("properties", {}).items():
            yield prefix + name
            yield from walk(child, f"{prefix}{name}.")

    versions = definition["spec"]["versions"]
    return {path for version in versions for path in walk(version["schema"]["openAPIV3Schema"], "")}


def _definition(
    kind: str,
    plural: str,
    description: str,
    spec_model: type[StrictModel],
    status_model: type[ApiModel],
    transition_rules: list[dict[str, str]],
    columns: list[tuple[str, str, str]],
) -> Json:
    spec = structural_schema(spec_model.model_json_schema(), defaults=True)
    spec.setdefault("x-kubernetes-validations", []).extend(transition_rules)
    schema = {
        "description": description,
        "type": "object",
        "required": ["spec"],
        "properties": {"spec": spec, "status": structural_schema(status_model.model_json_schema(), defaults=False)},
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
                        {"name": name, "type": column_type, "jsonPath": path} for name, column_type, path in columns
                    ],
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


def structural_schema(schema: Json, *, defaults: bool) -> Json:
    """Converts pydantic's JSON Schema to a Kubernetes structural schema.

    References and unions are removed, and the models' CEL rules are added. Defaults are kept only if `defaults` is
    true.
    """
    definitions = schema.get("$defs", {})
    rules = {model.__name__: model.rules for model in _subclasses(StrictModel)}

    def inline(node: Json) -> Json:
        """Replaces a reference with its definition, and a union with its one non-null type or with int-or-string."""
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
        if "description" in node:  # A long docstring has line breaks.
            node["description"] = " ".join(node["description"].split())
        if "properties" in node:
            node["properties"] = {name: convert(child) for name, child in node["properties"].items()}
            if model_rules := rules.get(title):
                node["x-kubernetes-validations"] = [{"rule": rule.cel, "message": rule.message} for rule in model_rules]
        if "items" in node:
            node["items"] = convert(node["items"])
        match node.pop("additionalProperties", False):
            case True:
                node["x-kubernetes-preserve-unknown-fields"] = True
            case dict(values):
                node["additionalProperties"] = convert(values)
        return _with_default(_to_openapi_keywords(node), keep=defaults)

    return convert(schema)


def _to_openapi_keywords(node: Json) -> Json:
    """Rewrites the JSON Schema keywords that OpenAPI 3.0 spells differently."""
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "exclusiveMinimum" in node:
        node |= {"minimum": node["exclusiveMinimum"], "exclusiveMinimum": True}
    return node


def _with_default(node: Json, keep: bool) -> Json:
    """Keeps or drops a field's default. One that is marked `NO_CRD_DEFAULT` is moved into the description."""
    default = node.pop("default", None)
    not_stored = node.pop("notStored", False)
    if default is None or not keep:
        return node
    if not not_stored:
        return node | {"default": default}
    if "Defaults to" not in node["description"]:
        text = f"`{default}`" if isinstance(default, str) else str(default).lower()
        node["description"] += f" Defaults to {text}."
    return node


def _subclasses(model: type[StrictModel]) -> Iterator[type[StrictModel]]:
    for child in model.__subclasses__():
        yield child
        yield from _subclasses(child)
