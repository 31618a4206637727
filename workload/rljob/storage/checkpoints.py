"""Checkpoints: safetensors files and a manifest. docs/storage.md has the format."""

import contextlib
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from rljob.storage import ownership
from rljob.storage.backend import Checksum
from rljob.storage.folder import RunFolder, RunRecord, as_text, require_known_format
from rljob.storage.full_record import FullRecord
from rljob_api.base import Json
from rljob_api.errors import Failure
from rljob_api.reasons import Reason
from rljob_api.status import Checkpoints, Progress, Saved

log = logging.getLogger(__name__)
ROOT, MANIFEST, CODE = "checkpoints", "manifest.json", "code.tar.gz"
# What a damaged checkpoint's manifest is called, where its folder cannot be moved.
SET_ASIDE = "manifest.damaged.json"


class Manifest(FullRecord):
    progress: Progress
    state: Json
    """What the kind of job needs beside its tensors, such as the place in the data."""
    files: dict[str, Checksum]

    @property
    def merit(self) -> float | None:
        evaluation = self.progress.evaluation
        if evaluation and evaluation.last.step == self.progress.step and not evaluation.last.lost:
            return evaluation.last.merit
        return None


@dataclass(frozen=True)
class Checkpoint:
    folder: RunFolder
    path: str
    """Within that folder."""
    manifest: Manifest

    @classmethod
    def open(cls, folder: RunFolder, path: str) -> "Checkpoint | None":
        try:
            document = json.loads(folder.content(f"{path}/{MANIFEST}"))
            require_known_format(f"{folder.uri}/{path}", document)
            return cls(folder, path, Manifest.model_validate(document))
        except (FileNotFoundError, ValueError, AttributeError, TypeError):
            return None

    @property
    def step(self) -> int:
        return self.manifest.progress.step

    @property
    def is_origin(self) -> bool:
        """Whether it is another run's checkpoint, which spec.from names."""
        return "from" in self.manifest.state

    @property
    def saved(self) -> Saved:
        return Saved(step=self.step, uri=f"{self.folder.uri}/{self.path}")

    def read(self, name: str) -> Iterator[bytes]:
        return self.folder.place.read(f"{self.path}/{name}")

    def damage(self, progressed: Callable[[], None] = lambda: None) -> str | None:
        def checksum(name: str) -> Checksum | None:
            with contextlib.suppress(FileNotFoundError):
                return Checksum.of(self.read(name))
            return None

        for name, expected in self.manifest.files.items():
            if "/" in name or self.folder.patiently(checksum, name) != expected:
                return f"{name} is missing or does not match its checksum"
            progressed()
        return None


class CheckpointStore:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._place = folder, folder.place
        self._known: dict[str, Checkpoint] = {}

    def all(self) -> list[Checkpoint]:
        """Those whose manifest can be read, oldest first."""
        opened = (self._known.get(path) or Checkpoint.open(self._folder, path) for path in self._paths())
        self._known = {checkpoint.path: checkpoint for checkpoint in opened if checkpoint}
        return list(self._known.values())

    def exist(self) -> bool:
        return bool(self._paths())

    def newest_whole(self, progressed: Callable[[], None] = lambda: None) -> tuple[Checkpoint | None, str | None]:
        """With what was wrong with a newer one. Damaged ones are set aside, but only if there is a whole one."""
        self._remove(self._unfinished())  # An old attempt's manifest may yet be on its way.
        damaged: dict[str, str] = {}
        for path in reversed(self._paths()):
            checkpoint = Checkpoint.open(self._folder, path)
            if damage := checkpoint.damage(progressed) if checkpoint else f"{MANIFEST} cannot be read":
                damaged[path] = f"in {path}, {damage}"
                continue
            for each, damage in damaged.items():
                log.warning("A checkpoint is damaged: %s. Going on from %s.", damage, path)
                self._folder.patiently(self._set_aside, each)
            return checkpoint, next(iter(damaged.values()), None)
        if damaged:
            raise Failure(
                Reason.CHECKPOINT_DAMAGED,
                f"No checkpoint in {self._folder.uri} is whole: {next(iter(damaged.values()))}. "
                "Restore one, or remove them to start again.",
            )
        return None, None

    def path_for(self, step: int) -> str:
        return f"{ROOT}/step-{step:08d}-attempt-{self._folder.attempt}"

    @staticmethod
    def manifest(record: RunRecord, progress: Progress, state: Json, files: Mapping[str, Checksum]) -> bytes:
        progress = progress.but(checkpoint=None, export=None)
        return as_text(Manifest(**dict(record), progress=progress, state=state, files=dict(files)))

    def best(self) -> Checkpoint | None:
        return _best_of(self.all())

    def prune(self, keep: int) -> None:
        """Keeps the newest, and the best under each way of scoring that the run has had. No save may be under way."""
        found = self.all()
        best = _best_by_scoring(found)
        old = [each.path for each in found[:-keep] if each not in best and not self._has_foreign_files(each)]
        self._remove(old + self._unfinished())

    def summary(self) -> Checkpoints | None:
        best = _best_of(found := self.all())
        return Checkpoints(latest=found[-1].saved, best=best.saved if best else None) if found else None

    def _has_foreign_files(self, checkpoint: Checkpoint) -> bool:
        present = self._folder.patiently(self._place.sizes, checkpoint.path)
        return bool(present.keys() - {*checkpoint.manifest.files, MANIFEST, ".DS_Store"})

    def _remove(self, paths: list[str]) -> None:
        for path in paths:
            self._folder.patiently(self._folder.require_current)
            if not self._place.renames:
                self._folder.patiently(self._place.remove, f"{path}/{MANIFEST}")
            self._folder.patiently(self._place.remove, path)

    def _paths(self) -> list[str]:
        if self._place.renames:
            return [
                f"{ROOT}/{name}" for name in self._folder.names(ROOT) if ownership.checkpoint_step(name) is not None
            ]
        return [path for path, files in self._listing().items() if files > {MANIFEST}]

    def _unfinished(self) -> list[str]:
        listing = {} if self._place.renames else self._listing()
        return [path for path, files in listing.items() if not (files > {MANIFEST} or SET_ASIDE in files)]

    def _listing(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for name in sorted(self._folder.patiently(self._place.sizes, ROOT)):
            if "/" in name and ownership.checkpoint_step(name.partition("/")[0]) is not None:
                folder, _, file = name.partition("/")
                found.setdefault(f"{ROOT}/{folder}", set()).add(file)
        return found

    def _set_aside(self, path: str) -> None:
        if self._place.renames:
            self._place.finish(path, path.replace(ROOT, "damaged", 1))
        else:
            with contextlib.suppress(FileNotFoundError):
                self._place.write(f"{path}/{SET_ASIDE}", self._place.read(f"{path}/{MANIFEST}"))
            self._place.remove(f"{path}/{MANIFEST}")


def _best_of(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    """The best under the newest way of scoring that has been used."""
    return next(reversed(_best_by_scoring(checkpoints)), None)


def _best_by_scoring(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """The best among the checkpoints whose scores compare with each other, oldest first."""
    comparable: dict[int, list[Checkpoint]] = {}
    for checkpoint in checkpoints:
        if checkpoint.manifest.merit is not None:
            comparable.setdefault(checkpoint.manifest.scores_since, []).append(checkpoint)
    return [max(scored, key=lambda checkpoint: checkpoint.manifest.merit or 0.0) for scored in comparable.values()]
