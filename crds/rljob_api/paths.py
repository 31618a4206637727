"""Which of a spec's values name local files, and how those are laid out when they travel."""

import glob
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from rljob_api import archive, variables
from rljob_api.spec import RLJobSpec


@dataclass(frozen=True)
class Named:
    field: str
    path: str
    """As written: relative to the manifest's folder."""
    files: Sequence[Path]


def is_relative(path: str) -> bool:
    return "://" not in path and not os.path.isabs(path)


def expand(base: Path, path: str) -> list[Path]:
    """The files that a file's name, a folder or a glob stands for."""
    if (base / path).is_dir():
        return list(archive.files_in(base / path))
    if (base / path).exists():
        return [base / path]
    return [base / name for name in sorted(glob.glob(path, root_dir=base, recursive=True)) if (base / name).is_file()]


def task_folders(base: Path, path: str) -> list[Path]:
    """The Harbor tasks that a folder or a glob holds, at any depth."""
    found = []
    for top in [path] if (base / path).exists() else sorted(glob.glob(path, root_dir=base)):
        for parent, folders, names in os.walk(base / top, followlinks=True):
            found += [Path(parent)] * ("task.toml" in names)
            folders[:] = [] if "task.toml" in names else sorted(name for name in folders if not name.startswith("."))
    return found


def assets(spec: RLJobSpec, base: Path) -> Iterator[Named]:
    """What the rollout workers read themselves: wheels, and whatever in a `config` is the path of something."""
    values: list[tuple[str, Any]] = [("spec.code.requirements", spec.code.requirements if spec.code else [])]
    values.append(("spec.network.config", spec.network.config if spec.network else {}))
    for index, each in enumerate(spec.environments):
        if each.text:
            values.append((f"spec.environments[{index}].text.config", each.text.config))
        if each.control:
            values.append((f"spec.environments[{index}]", each.control.config))
        if each.dataset:
            values.append((f"spec.environments[{index}].dataset.rewards", [r.config for r in each.dataset.rewards]))
    for field, value in values:
        for text in _strings(value):
            # A bare word is a setting, even if a folder happens to have that name.
            looks_like_path = text.strip("./") and ("/" in text or "." in text)
            if looks_like_path and is_relative(text) and os.path.exists(base / text):
                yield Named(field, text, expand(base, text))


def pack(named: Sequence[Named], base: Path, into: IO[bytes], only: Collection[Path] | None = None) -> str:
    """Returns the manifest's folder within the archive. With `only` some of the files, the layout is the same."""
    # A path may climb higher than its file lies, as in ../jobs/data.jsonl, and must still lead there.
    highest = [base.joinpath(*(part for part in Path(each.path).parts if part == "..")) for each in named]
    root = os.path.commonpath([os.path.normpath(path) for path in (base, *highest)])
    files = [file for each in named for file in each.files if only is None or file in only]
    archive.pack({os.path.relpath(file, root): file for file in files}, into)
    return os.path.relpath(base, root)


def unpack(source: IO[bytes], folder: str, into: Path) -> Path:
    """`folder` is what `pack` returned. Returns where relative paths now start."""
    archive.unpack(source, into)
    (into / folder).mkdir(parents=True, exist_ok=True)
    return into / folder


def size(named: Sequence[Named]) -> int:
    return sum(file.stat().st_size for file in {file for each in named for file in each.files})


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list) and not variables.named_by(value):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
