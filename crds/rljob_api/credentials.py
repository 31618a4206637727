"""Recognises credential files among code and data, by their names and contents."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from rljob_api import secret_names, secret_patterns, spec_secrets

# A larger file is assumed to be data.
MAX_BYTES = 128 * 2**10
_CREDENTIAL_FILE_NAME = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519)(_\w+)?|[._]?(netrc|pgpass|htpasswd|pypirc|git-credentials)|\.env(\..*)?"
    r"|(.*[._-])?kubeconfig(\.ya?ml)?|.*\.(env|p12|pfx|jks|keystore|ppk|keytab|token|secrets?)"
)
_STRUCTURED_SUFFIXES = (".json", ".yaml", ".yml", ".toml")
_CONFIG_SUFFIXES = ("", ".ini", ".cfg", ".conf", ".properties", ".sh", ".tfvars", ".local", ".prod", ".production")
_DATA_SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".whl")
_SCALAR = r"""["']?([^\s"',{}\[\]]+)["']?(?=[ \t]*(?:$|[,}\]#]))"""
_ASSIGNMENTS = [
    re.compile(rf"""(?m)(?<![\w-])([\w-]{{1,80}})["']?[ \t]*[=:][ \t]*(?:\[ *|\n *- +)?(?:Basic |Bearer )?{_SCALAR}"""),
    re.compile(rf"""(?m)\bname: *["']?([\w-]+)["']?,?\s+value: *{_SCALAR}"""),
]
_SECRET_OR_KUBECONFIG = re.compile(r"(?m)^kind: *(Secret|Config)\s*$")
_PYTHON_STRING_ASSIGNMENT = re.compile(r"""(?m)^(\w+)(?:: *\w+)? *= *["']([^"'\n]+)["']""")


def is_credential(path: Path) -> bool:
    """Returns whether a file holds a key, a token or a password, and so must not be stored with a run."""
    try:
        if not path.is_file() or not 0 < path.stat().st_size <= MAX_BYTES:
            return False
        text = path.read_bytes().decode(errors="replace")
    except OSError:  # The code that needs the file will report the error.
        return False
    suffix = path.suffix.lower()
    if suffix == ".py":  # Only a module whose purpose is to hold keys counts, because a fork needs all other code.
        return _has_credential_name(path) and any(
            secret_names.is_secret(*pair) for pair in _PYTHON_STRING_ASSIGNMENT.findall(text)
        )
    if suffix in _DATA_SUFFIXES:
        return suffix == ".csv" and "secret access key" in text.partition("\n")[0].lower()
    if _CREDENTIAL_FILE_NAME.fullmatch(path.name.lower()) or any(secret_patterns.find_tokens(text)):
        return True
    if suffix in (*_STRUCTURED_SUFFIXES, *_CONFIG_SUFFIXES, ".txt", ".pickle") and _has_credential_name(path):
        return True
    if suffix == ".key" or (suffix in ("", ".txt") and re.search(r"\bkey$", secret_names.split_words(path.stem))):
        return "\ufffd" in text or secret_names.looks_generated(text.strip())
    document = _parse(text, suffix) if suffix in _STRUCTURED_SUFFIXES else None
    if document is not None:
        return _holds_secret(document)
    if suffix in (*_STRUCTURED_SUFFIXES, *_CONFIG_SUFFIXES):
        return _assigns_secret(text)
    return False


def _has_credential_name(path: Path) -> bool:
    """Returns whether the part of a file's name before its extensions says that it holds a secret."""
    stem = path.name.lstrip(".").partition(".")[0]
    return secret_names.is_secret_name(stem) or secret_names.split_words(stem) in ("token", "secret")


def _parse(text: str, suffix: str) -> Any:
    """Parses the text as TOML or JSON, depending on the suffix. Returns None if that fails."""
    try:
        return tomllib.loads(text) if suffix == ".toml" else json.loads(text)
    except (ValueError, RecursionError):
        return None


def _holds_secret(document: Any) -> bool:
    """Returns whether a parsed document is a Kubernetes Secret or a kubeconfig, or contains a secret."""
    if not isinstance(document, dict):  # A list is assumed to be a dataset.
        return False
    if document.get("kind") in ("Secret", "Config"):
        return True
    return bool(spec_secrets.find_secrets({"config": document}))


def _assigns_secret(text: str) -> bool:
    """Returns whether unparsed text, such as YAML, an INI file or a shell script, sets a secret on any line."""
    if _SECRET_OR_KUBECONFIG.search(text) or secret_patterns.find_in_setting(text):
        return True
    return any(secret_names.is_secret(*pair) for pattern in _ASSIGNMENTS for pair in pattern.findall(text))
