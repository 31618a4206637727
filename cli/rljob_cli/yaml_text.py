"""Reads YAML as kubectl does, so that a manifest means the same in both."""

import json
import re
from typing import Any

import yaml

from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

# What etcd takes for one object.
MAX_CHARACTERS = 1_500_000


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _number(loader: _Loader, node: yaml.ScalarNode) -> int | float | str:
    if ":" in node.value:  # YAML 1.1 would read 1:30 as 90.
        return str(node.value)
    if node.tag.endswith("int"):
        return loader.construct_yaml_int(node)
    value = loader.construct_yaml_float(node)
    return int(value) if value.is_integer() and abs(value) < 2**53 and "e" in node.value.lower() else value


# PyYAML alone reads 1e-5 as text, and 2026-01-01 as a date.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:int", _number)
_Loader.add_constructor("tag:yaml.org,2002:float", _number)


def documents(text: str) -> list[Any]:
    if len(text) > MAX_CHARACTERS:
        raise Refusal(Reason.INVALID_SPEC, "This is over 1.5 MB, more than Kubernetes stores. Is it the manifest?")
    try:
        return [_as_json(document) for document in _parse(text) if document is not None]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        fix = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise Refusal(
            Reason.INVALID_SPEC, f"line {mark.line + 1 if mark else 1}: not valid YAML: {error.problem}.{fix}"
        ) from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise Refusal(Reason.INVALID_SPEC, f"not valid YAML: {str(error).splitlines()[0]}") from None


def _parse(text: str) -> list[Any]:
    try:
        return [json.loads(text)]  # JSON may be indented with tabs, which YAML forbids.
    except ValueError:
        return list(yaml.load_all(text, _Loader))


def _as_json(document: Any) -> Any:
    """Spells aliases out, so that changing one place leaves the others alone."""
    pieces, size = [], 0
    for piece in json.JSONEncoder().iterencode(document):
        pieces.append(piece)
        if (size := size + len(piece)) > 2 * MAX_CHARACTERS:
            raise ValueError("with its aliases spelled out it is more than Kubernetes stores")
    return json.loads("".join(pieces))
