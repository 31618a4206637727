"""Reads an RLJob or an RLSweep from a file, and applies the changes given with --set."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from rljob_api import API_VERSION, KIND, SWEEP_KIND, field_paths
from rljob_api.errors import Refusal, validate
from rljob_api.manifest import RLJob, RLSweep
from rljob_api.reasons import Reason
from rljob_cli import terminal, yaml_text

KINDS = (KIND, SWEEP_KIND)


def load(file: Path, changes: Sequence[str]) -> RLJob | RLSweep:
    """Returns the one RLJob or RLSweep in a file, validated after applying the `PATH=VALUE` changes."""
    documents = yaml_text.load_documents(_read_text(file))
    jobs = [
        document
        for document in documents
        if isinstance(document, dict) and (document.get("kind") in KINDS or len(documents) == 1)
    ]
    if len(jobs) != 1:
        raise Refusal(Reason.INVALID_SPEC, f"The file must hold one RLJob or RLSweep, and holds {len(jobs) or 'none'}.")
    kind = _kind_of(jobs[0])
    if len(documents) > 1:
        terminal.notice(f"Only the {kind} in {file} is used. Apply its other documents with kubectl.")
    for change in changes:
        _apply_change(jobs[0], change)
    return _validate_manifest(jobs[0])


def from_mapping(manifest: Mapping[str, Any]) -> RLJob | RLSweep:
    """Validates a manifest that was built in Python. Besides JSON values, it may contain paths and tuples."""
    try:
        document = json.loads(json.dumps(dict(manifest), default=_encode_path))
    except (TypeError, ValueError) as error:
        raise Refusal(Reason.INVALID_SPEC, f"The manifest must hold only what YAML can: {error}.") from None
    return _validate_manifest(document)


def _encode_path(value: object) -> str:
    """Encodes a path for `json.dumps`, and rejects every other value that JSON cannot represent."""
    if isinstance(value, PurePath):
        return str(value)
    advice = ". Name a function or class as MODULE:NAME" if callable(value) else ""
    raise TypeError(f"it has {value!r:.80}{advice}")


def _kind_of(document: dict[str, Any]) -> str:
    if (kind := document.get("kind", KIND)) not in KINDS:
        raise Refusal(Reason.INVALID_SPEC, f"kind: should be {KIND} or {SWEEP_KIND}, not {kind!r:.80}")
    return str(kind)


def _validate_manifest(document: dict[str, Any]) -> RLJob | RLSweep:
    if _kind_of(document) == KIND:
        return validate(RLJob, document)
    sweep = validate(RLSweep, document)
    sweep.spec.check()
    return sweep


def as_job(manifest: RLJob | RLSweep) -> RLJob:
    """Returns an RLJob unchanged. For a sweep, returns the trial in which every parameter has its first value."""
    if isinstance(manifest, RLJob):
        return manifest
    spec = manifest.spec.trial({parameter.path: parameter.ends[0] for parameter in manifest.spec.parameters})
    return validate(RLJob, {"apiVersion": API_VERSION, "kind": KIND, "metadata": manifest.metadata, "spec": spec})


def _apply_change(document: Any, change: str) -> None:
    """Applies one `--set PATH=VALUE` to a document, in place."""
    path, equals, text = change.partition("=")
    if not equals or not re.fullmatch(field_paths.PATH_PATTERN, path):
        raise Refusal(
            Reason.INVALID_SPEC, f"--set {change}: write it as spec.steps=10, or spec.environments[0].weight=2"
        )
    try:
        value = next(iter(yaml_text.load_documents(text)), None)
    except Refusal as refusal:
        raise Refusal(Reason.INVALID_SPEC, f"--set {change}: {refusal.message.removeprefix('line 1: ')}") from None

    try:
        field_paths.set_field(document, path, value)
    except LookupError as error:
        raise Refusal(Reason.INVALID_SPEC, f"--set {path}: {error}.") from None


def resolve_namespace(job: RLJob | RLSweep, option: str | None) -> str | None:
    """Returns the namespace from the -n option or from the manifest. Raises `Refusal` if the two disagree."""
    if option and job.metadata.namespace not in (None, option):
        raise Refusal(Reason.INVALID_SPEC, f"metadata.namespace is {job.metadata.namespace}, but -n says {option}.")
    return option or job.metadata.namespace


def _read_text(file: Path) -> str:
    """Reads a file in UTF-8, UTF-16 or UTF-32, or failing that in Windows-1252."""
    try:
        with file.open("rb") as stream:
            # Read just enough to exceed the size limit, even at four bytes per character.
            data = stream.read(4 * yaml_text.MAX_CHARACTERS + 4)
    except OSError as error:
        raise Refusal(Reason.INVALID_SPEC, f"It cannot be read: {error.strerror}.") from None
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        terminal.notice(f"{file} is not UTF-8, and was read as Windows-1252. kubectl needs it saved as UTF-8.")
        return data.decode("cp1252", errors="replace")
