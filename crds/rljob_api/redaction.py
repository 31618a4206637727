"""Keeps credentials out of what people and other programs get to read."""

import functools
import io
import json
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, TextIO, TypeVar
from urllib.parse import quote, unquote

from rljob_api import secret_forms, secret_names, spec_secrets, variables
from rljob_api.base import Json
from rljob_api.secret_names import HIDDEN

T = TypeVar("T")
SHORTEST, LONGEST = 8, 8192
# A secret shorter than SHORTEST is hidden only as a whole word, and one shorter than this would garble any text.
SHORTEST_WORD = 4
_SURELY = re.compile(r"(secret|password|passwd|(api|access|secret|private)_?key)$", re.IGNORECASE)
# Such a name may also stand for a column, a number or a tokenizer's <|end|>.
_PERHAPS = re.compile(r"(?i:token|credentials?)$|_KEY$")
_HARMLESS = re.compile(r"[\d.]+|[<\[].*[>\]]|[a-z_]+")
_remembered: frozenset[str] = frozenset()


class Hiding(io.TextIOWrapper):
    """Takes the place of standard output or error."""

    def __init__(self, stream: TextIO) -> None:
        own = io.FileIO(stream.fileno(), "w", closefd=False)
        super().__init__(own, stream.encoding, "backslashreplace", write_through=True)

    def write(self, text: str) -> int:
        super().write(hide(text))
        return len(text)


def remember(spec: Json) -> None:
    """From now on this process hides the secrets in a spec or a part of one, and the variables that it names."""
    global _remembered
    named = {os.environ.get(name, "").strip() for _, name in variables.named_in(spec, "spec")}
    _remembered |= named | spec_secrets.secrets_of(spec)


def revealed(config: Json) -> Json:
    """A `config` as the user's code gets it, with its variables filled in. This process then hides its secrets."""
    remember({"config": config})
    filled: Json = variables.filled(config)
    return filled


def hide(text: str) -> str:
    """The text without this process's secrets, any address's password or signature, and well-known tokens."""
    return hide_in_json(text)


def hide_in_json(node: T) -> T:
    """`hide`, for every text in any JSON."""
    pattern = _pattern(_secrets(), plain_words=True)

    def without(text: str) -> str:
        text = pattern.sub(HIDDEN, text) if pattern else text
        return secret_forms.hidden(text, secret_forms.in_prose(text))

    hidden: T = _with_texts_changed(node, without)
    return hidden


def hide_values(node: T) -> T:
    """Only this process's own secrets, in any JSON, so that all else that a model or a data set wrote stays."""
    pattern = _pattern(_secrets(), plain_words=False)
    return _with_texts_changed(node, functools.partial(pattern.sub, HIDDEN)) if pattern else node


def _with_texts_changed(node: Any, change: Callable[[str], str]) -> Any:
    if isinstance(node, str):
        return change(node)
    if isinstance(node, dict):
        return {name: _with_texts_changed(value, change) for name, value in node.items()}
    return [_with_texts_changed(item, change) for item in node] if isinstance(node, list | tuple) else node


@functools.lru_cache(maxsize=4096)
def looks_secret(name: str, value: str) -> bool:
    """Whether a variable holds a secret."""
    if len(value) > LONGEST or secret_names.is_path(value):
        return False
    is_named = _SURELY.search(name) or (_PERHAPS.search(name) and not _HARMLESS.fullmatch(value))
    return bool(is_named and len(value) >= SHORTEST) or secret_names.is_secret(name, value)


def _secrets() -> frozenset[str]:
    return _remembered | {value.strip() for name, value in os.environ.items() if looks_secret(name, value.strip())}


@functools.lru_cache(maxsize=4)
def _pattern(secrets: frozenset[str], plain_words: bool) -> re.Pattern[str] | None:
    """Matches any of the secrets. Without `plain_words`, not a short one that a model might write by chance."""
    choices = []
    spellings = {spelling for secret in secrets for spelling in _spellings(secret)}
    for text in sorted(spellings, key=len, reverse=True):  # One may hold another.
        if len(text) >= SHORTEST:
            choices.append(re.escape(text))
        elif len(text) >= SHORTEST_WORD and (plain_words or not (text.isalpha() or text.isdigit())):
            choices.append(rf"(?<![A-Za-z0-9]){re.escape(text)}(?![A-Za-z0-9])")
    return re.compile("|".join([re.escape(HIDDEN), *choices])) if choices else None


def _spellings(secret: str) -> Iterable[str]:
    """The secret and its secret parts, each also as JSON, Python and an address spell it."""
    parts = {secret, unquote(secret)}
    parts |= {line for line in secret.splitlines() if len(line) >= SHORTEST}
    parts |= {secret[start:end] for start, end in secret_forms.in_setting(secret)}
    parts |= set(re.findall(r"^(?:Basic|Bearer|Token) +(\S+)$", secret))
    for part in parts:
        yield from (part, json.dumps(part)[1:-1], repr(part)[1:-1], quote(part, safe="", errors="replace"))
