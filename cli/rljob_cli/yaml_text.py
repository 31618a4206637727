"""Parses YAML the way kubectl does, so that a manifest means the same to `rljob` and to kubectl."""

import json
import re
from typing import Any

import yaml

from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

# The size limit of one object in etcd.
MAX_CHARACTERS = 1_500_000


class _Loader(yaml.SafeLoader):
    """A safe loader that rejects duplicate keys. The registrations below give it kubectl's numbers and dates."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen_keys:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen_keys.add(key.value)
        return super().construct_mapping(node, deep)


def _construct_number(loader: _Loader, node: yaml.ScalarNode) -> int | float | str:
    if ":" in node.value:  # YAML 1.1 would read 1:30 as 90.
        return str(node.value)
    if node.tag.endswith("int"):
        return loader.construct_yaml_int(node)
    value = loader.construct_yaml_float(node)
    is_integer_with_exponent = value.is_integer() and abs(value) < 2**53 and "e" in node.value.lower()
    return int(value) if is_integer_with_exponent else value


# By default, PyYAML reads 1e-5 as a string and 2026-01-01 as a date.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:int", _construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _construct_number)


def load_documents(text: str) -> list[Any]:
    """Returns the non-empty documents of a YAML or JSON text, as JSON values. Raises `Refusal` if it is invalid."""
    if len(text) > MAX_CHARACTERS:
        raise Refusal(Reason.INVALID_SPEC, "This is over 1.5 MB, more than Kubernetes stores. Is it the manifest?")
    try:
        return [_expand_aliases(document) for document in _parse(text) if document is not None]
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


def _expand_aliases(document: Any) -> Any:
    """Copies a document through JSON, so that changing one use of a YAML alias does not change the others."""
    chunks = []
    size = 0
    for chunk in json.JSONEncoder().iterencode(document):
        chunks.append(chunk)
        size += len(chunk)
        if size > 2 * MAX_CHARACTERS:
            raise ValueError("with its aliases expanded it is more than Kubernetes stores")
    return json.loads("".join(chunks))
