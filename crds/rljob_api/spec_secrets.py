"""Takes the secrets out of a spec, for all that is stored or shown. No variable of this process affects the result."""

import re
from collections.abc import Iterator
from typing import Any

from rljob_api import secret_forms, secret_names, variables
from rljob_api.base import Json
from rljob_api.secret_names import HIDDEN

# Fields in which users choose the names, or write commands.
FREE_FORM = ("config", "configOverrides", "chatTemplateArgs", "engineArgs", "env", "command")
# Fields whose text the model reads, so that episodes show it anyway.
PROMPTS = ("prompt", "systemPrompt", "examples", "chatTemplate")
_PROSE = re.compile(r"\b(prompt|template|rubric|instructions?|pattern|regex|criteria|description)$")


def without_secrets(spec: Json) -> Json:
    """A copy in which every secret is [hidden]."""
    cleaned: Json = _Search().in_field(spec)
    return cleaned


def secrets_of(spec: Json) -> set[str]:
    """The texts that `without_secrets` takes out."""
    search = _Search()
    search.in_field(spec)
    return search.found


def hidden_in(spec: Json) -> list[str]:
    """The path of each value from which a secret was taken."""
    return list(_hidden_paths(spec, "spec"))


def _hidden_paths(node: Any, path: str) -> Iterator[str]:
    if isinstance(node, dict):
        for name, value in node.items():
            if name not in PROMPTS:
                yield from _hidden_paths(value, f"{path}.{name}")
    elif isinstance(node, list):
        for index, item in enumerate(node):
            yield from _hidden_paths(item, f"{path}[{index}]")
    elif isinstance(node, str) and HIDDEN in node:
        yield path


class _Search:
    """Copies a part of a spec, and collects the secrets that it leaves out."""

    def __init__(self) -> None:
        self.found: set[str] = set()

    def in_field(self, node: Any, name: str = "") -> Any:
        """For the spec's own fields, whose names say nothing: imagePullSecrets holds no secret."""
        if name in FREE_FORM:
            return self._in_setting(node, "")
        if isinstance(node, dict):
            return {key: self.in_field(value, name if name in PROMPTS else key) for key, value in node.items()}
        if isinstance(node, list | tuple):
            return [self.in_field(item, name) for item in node]
        if isinstance(node, str) and name not in PROMPTS:
            return self._without(node, secret_forms.in_prose(node))
        return node

    def _in_setting(self, node: Any, name: str) -> Any:
        if variables.named_by(node):
            return dict(node)
        if isinstance(node, dict):
            return {key: self._in_setting(value, _name_in_dict(node, key, name)) for key, value in node.items()}
        if isinstance(node, list | tuple):
            return [self._in_item(item, node[index - 1] if index else None, name) for index, item in enumerate(node)]
        if secret_names.is_secret(name, node):
            self.found.add(str(node))
            return HIDDEN
        if not isinstance(node, str):
            return node
        is_prose = _PROSE.search(secret_names.words(name))
        return self._without(node, secret_forms.in_prose(node) if is_prose else secret_forms.in_setting(node))

    def _in_item(self, item: Any, previous: Any, name: str) -> Any:
        if isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str):  # A header as a pair.
            if not secret_names.names_secrets(name):
                return [self._in_setting(item[0], name), self._in_setting(item[1], item[0])]
        elif previous in ("-u", "--user") and isinstance(item, str):
            return self._in_setting(f"-u {item}", "").removeprefix("-u ")
        elif isinstance(previous, str) and re.fullmatch(r"--?[\w.-]+", previous) and not str(item).startswith("--"):
            return self._in_setting(item, previous)
        return self._in_setting(item, name)

    def _without(self, text: str, spans: list[secret_forms.Span]) -> str:
        self.found |= {text[start:end] for start, end in spans} - {HIDDEN}
        return secret_forms.hidden(text, spans)


def _name_in_dict(node: Json, key: Any, outer: str) -> str:
    """The name by which a dict's value is judged."""
    label = node.get("name", node.get("key"))
    if "value" in node and isinstance(label, str):
        if key in ("name", "key"):
            return ""
        if key == "value" and not secret_names.names_secrets(outer):
            return label
    if secret_names.names_secrets(outer) and not secret_names.describes(str(key)):
        return "secrets"
    return outer if key == "value" else str(key)
