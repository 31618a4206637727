"""Finds the local files that a spec refers to, and packs them so that its relative paths still resolve elsewhere."""

import glob
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from rljob_api import archive, variables
from rljob_api.spec import RLJobSpec


@dataclass(frozen=True)
class ReferencedPath:
    """A local path in a spec, and the files that it expands to."""

    field: str
    """The field of the spec that contains the path."""
    path: str
    """The path as the user wrote it, relative to the manifest's folder."""
    files: Sequence[Path]


def is_relative(path: str) -> bool:
    """Returns whether a path is neither absolute nor a URL."""
    return "://" not in path and not os.path.isabs(path)


def expand(base: Path, path: str) -> list[Path]:
    """Returns the files that a file name, a folder or a glob refers to, relative to `base`."""
    if (base / path).is_dir():
        return list(archive.iter_visible_files(base / path))
    if (base / path).exists():
        return [base / path]
    return [base / name for name in sorted(glob.glob(path, root_dir=base, recursive=True)) if (base / name).is_file()]


def task_folders(base: Path, path: str) -> list[Path]:
    """Returns the folders of the Harbor tasks under a folder or a glob, at any depth."""
    tasks = []
    roots = [path] if (base / path).exists() else sorted(glob.glob(path, root_dir=base))
    for root in roots:
        for parent, folders, names in os.walk(base / root, followlinks=True):
            if "task.toml" in names:
                tasks.append(Path(parent))
                folders.clear()
            else:
                folders[:] = sorted(name for name in folders if not name.startswith("."))
    return tasks


def assets(spec: RLJobSpec, base: Path) -> Iterator[ReferencedPath]:
    """Yields the files that the user's code reads at run time: those named in its requirements or its `config`."""
    values = {
        "spec.code.requirements": spec.code.requirements if spec.code else [],
        "spec.network.config": spec.network.config if spec.network else {},
        "spec.algorithm.advantage.config": spec.algorithm.advantage.config,
        "spec.algorithm.loss.config": spec.algorithm.loss.config,
    }
    for index, environment in enumerate(spec.environments):
        values |= {f"spec.environments[{index}]{field}": config for field, config in environment.configs.items()}
    return named_files(values, base)


def named_files(values_by_field: Mapping[str, Any], base: Path) -> Iterator[ReferencedPath]:
    """Yields each string in these JSON values that is the relative path of an existing file or folder."""
    for field, value in values_by_field.items():
        for text in _strings(value):
            # A bare word is a setting, even if a folder happens to have that name.
            looks_like_path = text.strip("./") and ("/" in text or "." in text)
            if looks_like_path and is_relative(text) and os.path.exists(base / text):
                yield ReferencedPath(field, text, expand(base, text))


def pack(
    references: Sequence[ReferencedPath], base: Path, into: IO[bytes], only: Collection[Path] | None = None
) -> str:
    """Packs the referenced files, and returns the path of the manifest's folder within the archive.

    `only` restricts the archive to some of the files, without changing its layout.
    """
    # A path such as ../jobs/data.jsonl can pass through a folder above its file. The archive's root must be at least
    # that high, so that the path still resolves after unpacking.
    ancestors = [
        base.joinpath(*(part for part in Path(reference.path).parts if part == "..")) for reference in references
    ]
    root = os.path.commonpath([os.path.normpath(path) for path in (base, *ancestors)])
    files = [file for reference in references for file in reference.files if only is None or file in only]
    archive.pack({os.path.relpath(file, root): file for file in files}, into)
    return os.path.relpath(base, root)


def unpack(source: IO[bytes], folder: str, into: Path) -> Path:
    """Extracts an archive, and returns the folder from which the spec's relative paths now resolve.

    `folder` is the value that `pack` returned.
    """
    archive.unpack(source, into)
    (into / folder).mkdir(parents=True, exist_ok=True)
    return into / folder


def total_size(references: Sequence[ReferencedPath]) -> int:
    """Returns the total size of the referenced files in bytes, counting each file once."""
    files = {file for reference in references for file in reference.files}
    return sum(file.stat().st_size for file in files)


def _strings(value: Any) -> Iterator[str]:
    """Yields every string in a JSON value, except the names in `{fromEnv: NAME}` references."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list) and not variables.referenced_variable(value):
        children = value.values() if isinstance(value, dict) else value
        for child in children:
            yield from _strings(child)
