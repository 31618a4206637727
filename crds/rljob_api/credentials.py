"""Tells credential files from code and data, by their names and their content."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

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
_SCALAR = r"""["']?([^\s"',{}\[\]]+)["']?(?=[ \t]*(?:$|[,}\]#]))"""
_ASSIGNMENTS = [
    re.compile(rf"""(?m)(?<![\w-])([\w-]{{1,80}})["']?[ \t]*[=:][ \t]*(?:\[ *|\n *- +)?(?:Basic |Bearer )?{_SCALAR}"""),
    re.compile(rf"""(?m)\bname: *["']?([\w-]+)["']?,?\s+value: *{_SCALAR}"""),
]
_KUBERNETES = re.compile(r"(?m)^kind: *(Secret|Config)\s*$")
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
    if suffix in _STRUCTURED and (document := _parsed(text, suffix)) is not None:
        return _holds_secret(document)
    if suffix in (*_STRUCTURED, *_SETTINGS):
        return _assigns_secret(text)
    return False


def _is_named_as_one(path: Path) -> bool:
    first = path.name.lstrip(".").partition(".")[0]
    is_plain = secret_names.words(first) in ("token", "secret")
    return secret_names.names_secrets(first) or is_plain


def _parsed(text: str, suffix: str) -> Any:
    """The file as TOML or JSON, or None if it is neither."""
    try:
        return tomllib.loads(text) if suffix == ".toml" else json.loads(text)
    except (ValueError, RecursionError):
        return None


def _holds_secret(document: Any) -> bool:
    if not isinstance(document, dict):  # A list is rows of data.
        return False
    if document.get("kind") in ("Secret", "Config"):
        return True
    return bool(spec_secrets.secrets_of({"config": document}))


def _assigns_secret(text: str) -> bool:
    """For YAML, INI files and shell scripts, line by line."""
    if _KUBERNETES.search(text) or secret_forms.in_setting(text):
        return True
    return any(secret_names.is_secret(*pair) for pattern in _ASSIGNMENTS for pair in pattern.findall(text))
