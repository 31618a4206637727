"""Writes the files that are made from others. With --check, fails if any is out of date."""

import json
import sys
from pathlib import Path

import yaml
from chart_values import schema as values_schema
from dashboard import dashboard

from rljob_api.crd import custom_resource_definition, sweep_definition

ROOT = Path(__file__).parent.parent
NOTE = "Made from the models in crds/rljob_api by `make generate`."


def reference(schema, path=""):
    """The rows of a table of all fields."""
    schema = schema.get("items", schema)
    for name, field in schema.get("properties", {}).items():
        kind = " or ".join(f"`{each}`" for each in field.get("enum", [])) or field.get("type", "integer or string")
        default = "required" if name in schema.get("required", []) else ""
        default = f"`{str(field['default']).lower()}`" if "default" in field else default
        full = path + name + "[]" * (field.get("type") == "array")
        yield f"| `{full}` | {kind} | {default} | {' '.join(field['description'].split())} |"
        if (name != "pod" or not path) and full != "template.spec":
            yield from reference(field, f"{full}.")


def generated():
    files, page = {}, [f"<!-- {NOTE} -->", "# RLJob reference", "", "`kubectl explain rljob.spec` shows the same."]
    for crd, title in ((custom_resource_definition(), ""), (sweep_definition(), "An RLSweep's ")):
        text = f"# {NOTE}\n" + yaml.safe_dump(crd, sort_keys=False, width=120, allow_unicode=True)
        files |= {f"{folder}/{crd['spec']['names']['plural']}.yaml": text for folder in ("crds", "helm/rljob/crds")}
        for name, schema in crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"].items():
            head = ["| Field | Type | Default | Meaning |", "|---|---|---|---|"]
            page += ["", f"## {title}`{name}`", "", *head, *reference(schema)]
    return files | {
        "helm/rljob/monitoring/dashboard.json": json.dumps(dashboard(), indent=2) + "\n",
        "helm/rljob/values.schema.json": json.dumps(values_schema(), indent=2) + "\n",
        "docs/reference.md": "\n".join(page) + "\n",
    }


if __name__ == "__main__":
    for name, text in generated().items():
        path = ROOT / name
        if "--check" not in sys.argv:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{name} is out of date. Run: make generate")
