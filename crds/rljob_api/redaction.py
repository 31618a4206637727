"""Redacts credentials from logs, messages and other output of the current process."""

import functools
import io
import json
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, TextIO, TypeVar
from urllib.parse import quote, unquote

from rljob_api import secret_names, secret_patterns, spec_secrets, variables
from rljob_api.base import Json
from rljob_api.secret_names import HIDDEN

T = TypeVar("T")
# A shorter secret is redacted only where it is a whole word.
MIN_SECRET_LENGTH = 8
MAX_SECRET_LENGTH = 8192
# A secret shorter than this is not redacted at all, because that would garble ordinary text.
MIN_WORD_LENGTH = 4
_SECRET_NAME = re.compile(r"(secret|password|passwd|(api|access|secret|private)_?key)$", re.IGNORECASE)
# A variable with such a name may also hold a column name, a number or a special token such as <|end|>.
_AMBIGUOUS_NAME = re.compile(r"(?i:token|credentials?)$|_KEY$")
_HARMLESS_VALUE = re.compile(r"[\d.]+|[<\[].*[>\]]|[a-z_]+")
_registered_secrets: frozenset[str] = frozenset()


class RedactingStream(io.TextIOWrapper):
    """A replacement for `sys.stdout` or `sys.stderr` that redacts everything written to it."""

    def __init__(self, stream: TextIO) -> None:
        raw = io.FileIO(stream.fileno(), "w", closefd=False)
        super().__init__(raw, stream.encoding, "backslashreplace", write_through=True)

    def write(self, text: str) -> int:
        super().write(redact(text))
        return len(text)


def register_secrets(spec: Json) -> None:
    """Registers the secrets in a spec, or in a part of one, so that this process redacts them from now on.

    The values of the environment variables that the spec refers to are registered too.
    """
    global _registered_secrets
    variable_values = {os.environ.get(name, "").strip() for _, name in variables.find_references(spec, "spec")}
    _registered_secrets |= variable_values | spec_secrets.find_secrets(spec)


def resolve_config(config: Json) -> Json:
    """Returns a `config` with its environment variables substituted, for the user's code. Registers its secrets."""
    register_secrets({"config": config})
    resolved: Json = variables.substitute(config)
    return resolved


def redact(text: str) -> str:
    """Redacts this process's secrets, passwords and signatures in URLs, and tokens in well-known formats."""
    return redact_json(text)


def redact_json(node: T) -> T:
    """Applies `redact` to every string in a JSON value."""
    pattern = _pattern(_secrets(), plain_words=True)

    def redact_text(text: str) -> str:
        text = pattern.sub(HIDDEN, text) if pattern else text
        return secret_patterns.redact_spans(text, secret_patterns.find_in_prose(text))

    redacted: T = _map_strings(node, redact_text)
    return redacted


def redact_known_secrets(node: T) -> T:
    """Redacts only this process's secrets in a JSON value, leaving all other model output and dataset text intact."""
    pattern = _pattern(_secrets(), plain_words=False)
    return _map_strings(node, functools.partial(pattern.sub, HIDDEN)) if pattern else node


def _map_strings(node: Any, change: Callable[[str], str]) -> Any:
    """Returns a copy of a JSON value with `change` applied to every string."""
    if isinstance(node, str):
        return change(node)
    if isinstance(node, dict):
        return {name: _map_strings(value, change) for name, value in node.items()}
    if isinstance(node, list | tuple):
        return [_map_strings(element, change) for element in node]
    return node


@functools.lru_cache(maxsize=4096)
def looks_secret(name: str, value: str) -> bool:
    """Returns whether an environment variable appears to hold a secret."""
    if len(value) > MAX_SECRET_LENGTH or secret_names.is_path(value):
        return False
    has_secret_name = _SECRET_NAME.search(name) or (
        _AMBIGUOUS_NAME.search(name) and not _HARMLESS_VALUE.fullmatch(value)
    )
    return bool(has_secret_name and len(value) >= MIN_SECRET_LENGTH) or secret_names.is_secret(name, value)


def _secrets() -> frozenset[str]:
    """Returns the registered secrets, and the values of the environment variables that look secret."""
    return _registered_secrets | {
        value.strip() for name, value in os.environ.items() if looks_secret(name, value.strip())
    }


@functools.lru_cache(maxsize=4)
def _pattern(secrets: frozenset[str], plain_words: bool) -> re.Pattern[str] | None:
    """Returns a pattern that matches any of the secrets, or None if there is nothing to match.

    Unless `plain_words` is true, it skips short secrets of only letters or only digits, which a model might write by
    chance.
    """
    choices = []
    spellings = {spelling for secret in secrets for spelling in _spellings(secret)}
    for text in sorted(spellings, key=len, reverse=True):  # Longest first, as one secret may contain another.
        if len(text) >= MIN_SECRET_LENGTH:
            choices.append(re.escape(text))
        elif len(text) >= MIN_WORD_LENGTH and (plain_words or not (text.isalpha() or text.isdigit())):
            choices.append(rf"(?<![A-Za-z0-9]){re.escape(text)}(?![A-Za-z0-9])")
    return re.compile("|".join([re.escape(HIDDEN), *choices])) if choices else None


def _spellings(secret: str) -> Iterable[str]:
    """Yields a secret and its secret parts, each also escaped as in JSON, in Python's `repr` and in a URL."""
    parts = {secret, unquote(secret)}
    parts |= {line for line in secret.splitlines() if len(line) >= MIN_SECRET_LENGTH}
    parts |= {secret[start:end] for start, end in secret_patterns.find_in_setting(secret)}
    parts |= set(re.findall(r"^(?:Basic|Bearer|Token) +(\S+)$", secret))
    for part in parts:
        yield from (part, json.dumps(part)[1:-1], repr(part)[1:-1], quote(part, safe="", errors="replace"))
