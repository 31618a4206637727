"""Tells credential files from code and data, by their names and their content."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

import yaml

from rljob_api import secret_forms, secret_names, spec_secrets

# Anything larger is data.
MAX_BYTES = 128 * 2**10
_BY_NAME = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519)(_\w+)?|[._]?(netrc|pgpass|htpasswd|pypirc|git-credentials)|\.env(\..*)?"
    r"|(.*[._-])?kubeconfig(\.ya?ml)?|.*\.(env|p12|pfx|jks|keystore|ppk|keytab|token|secrets?)"
)
_STRUCTURED = (".json", ".yaml", ".yml", ".toml")
_SETTINGS = ("", ".ini", ".cfg", ".conf", ".properties", ".sh", ".tfvars", ".local", ".prod", ".production")
_TABLES = (".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".whl")
_ASSIGNMENT = re.compile(r"""(?m)^[ \t]*(?:export +)?([\w./:-]{1,200}?)[ \t]*[=:][ \t]*["']?([^\s"']+)["']?[ \t]*$""")
_LITERAL = re.compile(r"""(?m)^(\w+)(?:: *\w+)? *= *["']([^"'\n]+)["']""")


def is_credential(path: Path) -> bool:
    """Whether the file holds a key, a token or a password, and so must not be stored with a run."""
    try:
        if not path.is_file() or not 0 < path.stat().st_size <= MAX_BYTES:
            return False
        text = path.read_bytes().decode(errors="replace")
    except OSError:  # Whoever needs the file reports that.
        return False
    suffix = path.suffix.lower()
    if suffix == ".py":  # Only a module that is there to hold keys. A fork needs all other code.
        return _is_named_as_one(path) and any(secret_names.is_secret(*pair) for pair in _LITERAL.findall(text))
    if suffix in _TABLES:
        return suffix == ".csv" and "secret access key" in text.partition("\n")[0].lower()
    if _BY_NAME.fullmatch(path.name.lower()) or any(secret_forms.tokens(text)):
        return True
    if suffix in (*_STRUCTURED, *_SETTINGS, ".txt", ".pickle") and _is_named_as_one(path):
        return True
    if suffix == ".key" or (suffix in ("", ".txt") and re.search(r"\bkey$", secret_names.words(path.stem))):
        return "\ufffd" in text or secret_names.looks_made_up(text.strip())
    if suffix in _STRUCTURED and (documents := _parsed(text, suffix)) is not None:
        return any(map(_holds_secret, documents))
    if suffix in (*_STRUCTURED, *_SETTINGS):
        return any(secret_forms.in_addresses(text)) or any(
            secret_names.is_secret(*pair) for pair in _ASSIGNMENT.findall(text)
        )
    return False


def _is_named_as_one(path: Path) -> bool:
    first = path.name.lstrip(".").partition(".")[0]
    is_plain = secret_names.words(first) in ("token", "secret")
    return secret_names.names_secrets(first) or is_plain


def _parsed(text: str, suffix: str) -> list[Any] | None:
    try:
        if suffix == ".json":
            return [json.loads(text)]
        return [tomllib.loads(text)] if suffix == ".toml" else list(yaml.safe_load_all(text))
    except (ValueError, yaml.YAMLError, RecursionError):
        return None


def _holds_secret(document: Any) -> bool:
    if not isinstance(document, dict):  # A list is rows of data.
        return False
    if document.get("kind") == "Secret" or (document.get("kind") == "Config" and "users" in document):
        return True
    is_manifest = "apiVersion" in document and "kind" in document
    try:
        return bool(spec_secrets.secrets_of(document if is_manifest else {"config": document}))
    except RecursionError:  # YAML's aliases can form a loop.
        return False
