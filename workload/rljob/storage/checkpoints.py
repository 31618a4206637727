"""Checkpoints: safetensors files and a manifest. docs/storage.md has the format."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rljob.storage import files
from rljob.storage.folder import RunFolder, RunRecord, require_known_format
from rljob_api.base import Json
from rljob_api.errors import Failure
from rljob_api.status import Checkpoints, Progress, Saved

log = logging.getLogger(__name__)
MANIFEST = "manifest.json"

# A file's name, and its content in pieces.
Stream = Iterable[tuple[str, Iterable[bytes]]]


class Manifest(RunRecord):
    progress: Progress
    state: Json
    """What the kind of job needs beside its tensors, such as the place in the data."""
    files: dict[str, files.Checksum]

    @property
    def merit(self) -> float | None:
        evaluation = self.progress.evaluation
        return evaluation.last.merit if evaluation and evaluation.last.step == self.progress.step else None


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    @property
    def step(self) -> int:
        return self.manifest.progress.step

    def damage(self) -> str | None:
        for name, expected in self.manifest.files.items():
            if not (self.path / name).is_file() or files.checksum(self.path / name) != expected:
                return f"{name} is missing or does not match its checksum"
        return None


class CheckpointStore:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._root = folder.path / "checkpoints"

    def all(self) -> list[Checkpoint]:
        """Those whose manifest can be read, oldest first."""
        return [checkpoint for path in self._paths() if (checkpoint := _open(path))]

    def exist(self) -> bool:
        return bool(self._paths())

    def newest_whole(self) -> Checkpoint | None:
        """Moves damaged ones aside, but only if there is a whole one to go on from."""
        damaged: list[tuple[Path, str]] = []
        for path in reversed(self._paths()):
            checkpoint = _open(path)
            if damage := checkpoint.damage() if checkpoint else f"{MANIFEST} cannot be read":
                damaged.append((path, damage))
                continue
            for each, damage in damaged:
                log.warning("Checkpoint %s is damaged: %s. Going on from %s.", each.name, damage, path.name)
                (self._folder.path / "damaged").mkdir(exist_ok=True)
                each.rename(self._folder.path / "damaged" / each.name)
            return checkpoint
        if damaged:
            raise Failure(
                "CheckpointDamaged",
                f"No checkpoint in {self._folder.uri} is whole: in {damaged[0][0].name}, {damaged[0][1]}. "
                "Restore one, or remove them to start again.",
            )
        return None

    def save(self, record: RunRecord, progress: Progress, state: Json, content: Stream) -> None:
        name = f"step-{progress.step:08d}-attempt-{self._folder.attempt}"
        with files.whole_folder(self._root / name, self._folder.path) as folder:
            checksums = {file: files.write(folder / file, pieces) for file, pieces in content}
            progress = progress.but(checkpoint=None, export=None)
            manifest = Manifest(**dict(record), progress=progress, state=state, files=checksums)
            files.write(folder / MANIFEST, [json.dumps(manifest.to_json(), indent=2).encode()])
            self._folder.require_current()

    def best(self) -> Checkpoint | None:
        scored = [checkpoint for checkpoint in self.all() if checkpoint.manifest.merit is not None]
        return max(scored, key=lambda checkpoint: checkpoint.manifest.merit or 0.0, default=None)

    def prune(self, keep: int) -> None:
        best = self.best()
        for checkpoint in self.all()[:-keep]:
            if checkpoint != best:
                self._folder.require_current()
                files.remove_folder(checkpoint.path, self._folder.path)

    def summary(self) -> Checkpoints | None:
        def saved(checkpoint: Checkpoint) -> Saved:
            return Saved(step=checkpoint.step, uri=f"{self._folder.uri}/checkpoints/{checkpoint.path.name}")

        found, best = self.all(), self.best()
        return Checkpoints(latest=saved(found[-1]), best=saved(best) if best else None) if found else None

    def _paths(self) -> list[Path]:
        return sorted(self._root.glob("step-*")) if os.path.isdir(self._root) else []


def _open(path: Path) -> Checkpoint | None:
    try:
        require_known_format(path, document := json.loads((path / MANIFEST).read_bytes()))
        return Checkpoint(path, Manifest.model_validate(document))
    except (FileNotFoundError, ValueError, AttributeError):
        return None


def pieces_of(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        while piece := file.read(size):
            yield piece
