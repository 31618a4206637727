"""Gathers the local files that a manifest names into one archive, with their layout."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from rljob_api import archive
from rljob_api.errors import Refusal
from rljob_api.spec import RLJobSpec

MAX_BYTES = 4 * 2**30


def pack(spec: RLJobSpec, base: Path, into: IO[bytes]) -> str | None:
    """Returns the manifest's folder within the archive, or None if there is nothing to ship."""
    if _is_local(spec.model.name) and ((base / spec.model.name).is_dir() or spec.model.name.startswith(".")):
        raise Refusal(
            "InvalidSpec",
            f"spec.model.name: {spec.model.name} is a folder on this machine, and models are not shipped. "
            "Use a hub id, or an absolute path on a volume in spec.pod.volumes.",
        )
    files = {os.path.normpath(file): file for file in _named_files(spec, base)}
    if not files:
        return None
    if (size := sum(file.stat().st_size for file in files.values())) > MAX_BYTES:
        raise Refusal(
            "FilesTooLarge",
            f"The files come to {size / 2**30:.1f} GiB, and at most {MAX_BYTES // 2**30} GiB are shipped. "
            "Put the data on a volume, and give its absolute path.",
        )
    # A path may climb higher than its file lies, as in ../jobs/data.jsonl, and must still lead there.
    paths = [path for _, path in _relative_paths(spec)]
    highest = [os.path.normpath(base / "/".join(part for part in Path(path).parts if part == "..")) for path in paths]
    root = os.path.commonpath([os.path.normpath(base), *highest])
    archive.pack({os.path.relpath(name, root): file for name, file in files.items()}, into)
    return os.path.relpath(base, root)


def _relative_paths(spec: RLJobSpec) -> Iterator[tuple[str, str]]:
    named = [("spec.code.path", spec.code.path if spec.code else None)]
    for index, environment in enumerate(spec.environments):
        field = f"spec.environments[{index}].dataset"
        named += [(f"{field}.path", environment.dataset.path), (f"{field}.evalPath", environment.dataset.eval_path)]
    return ((field, path) for field, path in named if path and _is_local(path))


def _named_files(spec: RLJobSpec, base: Path) -> Iterator[Path]:
    for field, path in _relative_paths(spec):
        if path.startswith("~"):
            raise Refusal("InvalidSpec", f"{field}: to have {path} shipped, give it relative to the manifest's folder.")
        if field == "spec.code.path":
            yield from archive.code_files(base / path)
        elif os.access(base / path, os.R_OK) and (base / path).is_file():
            yield base / path
        else:
            raise Refusal("DataNotFound", f"{field}: there is no readable file {os.path.normpath(base / path)}.")


def _is_local(path: str) -> bool:
    return "://" not in path and not os.path.isabs(path)
