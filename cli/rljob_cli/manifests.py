"""Reads an RLJob from a file, with the changes that --set asks for."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rljob_api import KIND
from rljob_api.errors import Refusal, validate
from rljob_api.manifest import RLJob
from rljob_cli import terminal, yaml_text

_PATH = re.compile(r"[^.\[\]=\s]+(\.[^.\[\]=\s]+|\[\d+\])*")


def load(file: Path, changes: Sequence[str]) -> RLJob:
    documents = yaml_text.documents(_text(file))
    jobs = [each for each in documents if isinstance(each, dict) and (each.get("kind") == KIND or len(documents) == 1)]
    if len(jobs) != 1:
        raise Refusal("InvalidSpec", f"The file must hold one RLJob, and holds {len(jobs) or 'none'}.")
    if jobs[0].get("kind", KIND) != KIND:
        raise Refusal("InvalidSpec", f"kind: should be {KIND}, not {jobs[0]['kind']!r:.80}")
    if len(documents) > 1:
        terminal.notice(f"Only the RLJob in {file} is used. Apply its other documents with kubectl.")
    for change in changes:
        apply(jobs[0], change)
    return validate(RLJob, jobs[0])


def apply(document: Any, change: str) -> None:
    path, equals, text = change.partition("=")
    if not equals or not _PATH.fullmatch(path):
        raise Refusal("InvalidSpec", f"--set {change}: write it as spec.steps=10, or spec.environments[0].weight=2")
    try:
        value = next(iter(yaml_text.documents(text)), None)
    except Refusal as refusal:
        raise Refusal("InvalidSpec", f"--set {change}: {refusal.message.removeprefix('line 1: ')}") from None

    keys = [int(index) if index else name for name, index in re.findall(r"([^.\[\]]+)|\[(\d+)\]", path)]
    for depth, key in enumerate(keys):
        if not isinstance(document, list if isinstance(key, int) else dict):
            raise Refusal(
                "InvalidSpec",
                f"--set {path}: {keys[depth - 1]} has no {'item' if isinstance(key, int) else 'field'} {key}.",
            )
        if isinstance(key, int) and key > len(document):
            raise Refusal(
                "InvalidSpec", f"--set {path}: {keys[depth - 1]} has only {len(document)} items, counted from 0."
            )
        absent = key == len(document) if isinstance(key, int) else document.get(key) is None
        if absent and value is None:
            return
        if absent and isinstance(key, int):
            document.append(None)
        if depth == len(keys) - 1:
            document[key] = value
            if value is None:
                del document[key]
            return
        if absent:
            document[key] = [] if isinstance(keys[depth + 1], int) else {}
        document = document[key]


def _text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(4 * yaml_text.MAX_CHARACTERS + 4)
    except OSError as error:
        raise Refusal("InvalidSpec", f"It cannot be read: {error.strerror}.") from None
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        terminal.notice(f"{file} is not UTF-8, and was read as Windows-1252. kubectl needs it saved as UTF-8.")
        return data.decode("cp1252", errors="replace")
