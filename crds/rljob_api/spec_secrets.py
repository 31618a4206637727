"""Removes secrets from a spec before it is stored or shown. The result does not depend on environment variables."""

import re
from collections.abc import Iterator
from typing import Any

from rljob_api import secret_names, secret_patterns, variables
from rljob_api.base import Json
from rljob_api.secret_names import HIDDEN

# Fields whose keys the user chooses, or that hold command lines.
FREE_FORM_FIELDS = ("config", "configOverrides", "chatTemplateArgs", "engineArgs", "env", "command")
# Fields whose text the model reads. These are left alone, because the stored episodes contain that text anyway.
PROMPT_FIELDS = ("prompt", "systemPrompt", "examples", "chatTemplate")
_PROSE_NAME = re.compile(r"\b(prompt|template|rubric|instructions?|pattern|regex|criteria|description)$")


def without_secrets(spec: Json) -> Json:
    """Returns a copy of the spec with each recognised secret replaced by [hidden], except in `PROMPT_FIELDS`."""
    cleaned: Json = _SecretRemover().clean_field(spec)
    return cleaned


def find_secrets(spec: Json) -> set[str]:
    """Returns the strings that `without_secrets` would remove."""
    remover = _SecretRemover()
    remover.clean_field(spec)
    return remover.secrets


def redacted_paths(spec: Json) -> list[str]:
    """Returns the path of each value from which a secret has been removed."""
    return list(_hidden_paths(spec, "spec"))


def _hidden_paths(node: Any, path: str) -> Iterator[str]:
    if isinstance(node, dict):
        for name, value in node.items():
            if name not in PROMPT_FIELDS:
                yield from _hidden_paths(value, f"{path}.{name}")
    elif isinstance(node, list):
        for index, element in enumerate(node):
            yield from _hidden_paths(element, f"{path}[{index}]")
    elif isinstance(node, str) and HIDDEN in node:
        yield path


class _SecretRemover:
    """Copies a spec without its secrets, and collects the secrets that it removes."""

    def __init__(self) -> None:
        self.secrets: set[str] = set()

    def clean_field(self, node: Any, name: str = "") -> Any:
        """Cleans a field that the spec defines, judging only by its value: imagePullSecrets holds no secret."""
        if name in FREE_FORM_FIELDS:
            return self._clean_setting(node, "")
        if isinstance(node, dict):
            return {key: self.clean_field(value, name if name in PROMPT_FIELDS else key) for key, value in node.items()}
        if isinstance(node, list | tuple):
            return [self.clean_field(element, name) for element in node]
        if isinstance(node, str) and name not in PROMPT_FIELDS:
            return self._remove_spans(node, secret_patterns.find_in_prose(node))
        return node

    def _clean_setting(self, node: Any, name: str) -> Any:
        """Cleans a free-form value, whose name the user chose and which may therefore indicate a secret."""
        if variables.referenced_variable(node):
            return dict(node)
        if isinstance(node, dict):
            return {key: self._clean_setting(value, _name_in_dict(node, key, name)) for key, value in node.items()}
        if isinstance(node, list | tuple):
            return [
                self._clean_element(element, node[index - 1] if index else None, name)
                for index, element in enumerate(node)
            ]
        if secret_names.is_secret(name, node):
            self.secrets.add(str(node))
            return HIDDEN
        if not isinstance(node, str):
            return node
        is_prose = _PROSE_NAME.search(secret_names.split_words(name))
        return self._remove_spans(
            node, secret_patterns.find_in_prose(node) if is_prose else secret_patterns.find_in_setting(node)
        )

    def _clean_element(self, element: Any, previous: Any, name: str) -> Any:
        """Cleans a list element. In a command line, the `previous` element may be the option that names it."""
        if isinstance(element, list | tuple) and len(element) == 2 and isinstance(element[0], str):  # A header pair.
            if not secret_names.is_secret_name(name):
                return [self._clean_setting(element[0], name), self._clean_setting(element[1], element[0])]
        elif previous in ("-u", "--user") and isinstance(element, str):
            return self._clean_setting(f"-u {element}", "").removeprefix("-u ")
        elif isinstance(previous, str) and re.fullmatch(r"--?[\w.-]+", previous) and not str(element).startswith("--"):
            return self._clean_setting(element, previous)
        return self._clean_setting(element, name)

    def _remove_spans(self, text: str, spans: list[secret_patterns.Span]) -> str:
        self.secrets |= {text[start:end] for start, end in spans} - {HIDDEN}
        return secret_patterns.redact_spans(text, spans)


def _name_in_dict(node: Json, key: Any, outer: str) -> str:
    """Returns the name by which to judge whether `node[key]` is a secret. `outer` is the name of the dict itself.

    In a pair such as {name: API_KEY, value: ...}, the value is judged by the pair's name.
    """
    label = node.get("name", node.get("key"))
    if "value" in node and isinstance(label, str):
        if key in ("name", "key"):
            return ""
        if key == "value" and not secret_names.is_secret_name(outer):
            return label
    if secret_names.is_secret_name(outer) and not secret_names.is_metadata_name(str(key)):
        return "secrets"
    return outer if key == "value" else str(key)
