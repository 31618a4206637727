"""Lists, verifies and prunes checkpoints.

A checkpoint is a folder of safetensors files with a manifest. docs/storage.md describes the format.
"""

import contextlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from rljob.storage import ownership
from rljob.storage.backend import Checksum
from rljob.storage.folder import RunFolder, RunRecord, require_known_format, to_json_bytes
from rljob.storage.full_record import FullRecord
from rljob.storage.layout import CHECKPOINTS_FOLDER, DAMAGED_FOLDER, MANIFEST_FILE
from rljob_api.base import ApiModel, Json
from rljob_api.errors import Failure
from rljob_api.reasons import Reason
from rljob_api.status import CheckpointRef, CheckpointStatus, Progress

log = logging.getLogger(__name__)
# In a bucket a damaged checkpoint's folder cannot be moved, so its manifest gets this name instead.
DAMAGED_MANIFEST_FILE = "manifest.damaged.json"
# In format 2 a file may hold ranges of tensors. A checkpoint that has no `Manifest.crc32` is still written as format 1.
RANGES_FORMAT_VERSION = 2
VERIFIER_THREADS = 4


class Crc32s(ApiModel):
    """The CRC-32s of the two parts of a safetensors file. Unlike a SHA-256, they can be verified range by range."""

    header: int
    values: int


class TensorFileChecksum(Checksum):
    """What is known of a file of the trainer's state once it has been written."""

    crc32: Crc32s


class Manifest(FullRecord):
    """A checkpoint's manifest.json: the run's record, its state at that step, and the checksums of the other files."""

    progress: Progress
    state: Json
    """What the kind of job needs besides its tensors in order to resume, such as its position in the dataset."""
    files: dict[str, Checksum]
    crc32: dict[str, Crc32s] | None = None
    """From format 2 on, for each file of the trainer's state."""

    def crc32_of(self, file: str) -> Crc32s | None:
        """Returns the CRCs of a file that is verified while it is loaded, or None for any other."""
        return (self.crc32 or {}).get(file)

    @property
    def merit(self) -> float | None:
        """The evaluation score that ranks this checkpoint.

        It is None if the step was not evaluated, or if infrastructure failures left some held-out episodes unscored.
        """
        evaluation = self.progress.evaluation
        if evaluation and evaluation.last.step == self.progress.step and not evaluation.last.lost:
            return evaluation.last.merit
        return None


@dataclass(frozen=True)
class Checkpoint:
    """A stored checkpoint whose manifest has been read. Opening it verifies none of its other files."""

    folder: RunFolder
    path: str
    """The checkpoint's folder, relative to the run folder."""
    manifest: Manifest

    @classmethod
    def open(cls, folder: RunFolder, path: str) -> "Checkpoint | None":
        """Returns the checkpoint at `path`, or None if its manifest is missing or invalid. Refuses a newer format."""
        try:
            document = json.loads(folder.content(f"{path}/{MANIFEST_FILE}"))
            require_known_format(f"{folder.uri}/{path}", document, RANGES_FORMAT_VERSION)
            return cls(folder, path, Manifest.model_validate(document))
        except (FileNotFoundError, ValueError, AttributeError, TypeError):
            return None

    @property
    def step(self) -> int:
        return self.manifest.progress.step

    @property
    def is_origin(self) -> bool:
        """Whether this is the other run's checkpoint that spec.from names, or this run's copy of it in `origin/`."""
        return "from" in self.manifest.state

    @property
    def saved(self) -> CheckpointRef:
        """The checkpoint's step and URI, as the status shows them."""
        return CheckpointRef(step=self.step, uri=f"{self.folder.uri}/{self.path}")

    def read(self, name: str) -> Iterator[bytes]:
        return self.folder.backend.read(f"{self.path}/{name}")

    def read_range(self, name: str, start: int, size: int) -> bytearray:
        return self.folder.with_retries(self.folder.backend.read_range, f"{self.path}/{name}", start, size)

    def find_damage(self, on_progress: Callable[[], None] = lambda: None) -> str | None:
        """Verifies each file's checksum. Returns a description of the first problem, or None if there is none."""
        return self._verify(self.manifest.files, on_progress)

    def find_damage_before_load(self, on_progress: Callable[[], None] = lambda: None) -> str | None:
        """Like `find_damage`, but checks only the size of the files that are verified while they are loaded."""
        sizes = self.folder.with_retries(self.folder.backend.sizes, self.path)
        other_names = []
        for name, checksum in self.manifest.files.items():
            if not self.manifest.crc32_of(name):
                other_names.append(name)
            elif "/" in name or sizes.get(name) != checksum.bytes:
                return _describe_damage(name)
        return self._verify(other_names, on_progress)

    def _verify(self, names: Iterable[str], on_progress: Callable[[], None]) -> str | None:
        def checksum(name: str) -> Checksum | None:
            with contextlib.suppress(FileNotFoundError):
                return Checksum.of(self.read(name))
            return None

        def find_damage_in(name: str) -> str | None:
            is_intact = "/" not in name and self.folder.with_retries(checksum, name) == self.manifest.files[name]
            on_progress()
            return None if is_intact else _describe_damage(name)

        with ThreadPoolExecutor(VERIFIER_THREADS) as pool:
            damage = next(filter(None, pool.map(find_damage_in, names)), None)
            pool.shutdown(cancel_futures=True)
        return damage


class DamagedCheckpoint(Failure):
    """A checkpoint has turned out to be damaged while it was loaded."""

    def __init__(self, checkpoint: Checkpoint, file: str) -> None:
        self.damage = _describe_damage(file)
        super().__init__(
            Reason.CHECKPOINT_DAMAGED, f"In {checkpoint.saved.uri}, {self.damage}. Remove it, and start the job again."
        )


class CheckpointStore:
    """The checkpoints of one run folder."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._backend = folder.backend
        self._cache: dict[str, Checkpoint] = {}

    def all(self) -> list[Checkpoint]:
        """Returns the checkpoints whose manifests can be read, oldest first."""
        opened = (self._cache.get(path) or Checkpoint.open(self._folder, path) for path in self._finished_paths())
        self._cache = {checkpoint.path: checkpoint for checkpoint in opened if checkpoint}
        return list(self._cache.values())

    def exist(self) -> bool:
        """Returns whether the run has any checkpoint, including a damaged one."""
        return bool(self._finished_paths())

    def newest_intact(
        self, on_progress: Callable[[], None] = lambda: None, known_damage: Mapping[str, str] | None = None
    ) -> tuple[Checkpoint | None, str | None]:
        """Returns the newest checkpoint that passes verification, and the damage of the newest one that was skipped.

        The newest of all is checked only by `find_damage_before_load`. If loading it then finds damage, call this again
        with that in `known_damage`, by path. An older one is verified whole here, before anything is given up for it.

        Unfinished checkpoints are removed. Newer, damaged ones are set aside, but only if an intact one is found.

        Raises:
            Failure: There are checkpoints, and all of them are damaged.
        """
        # Otherwise a manifest that an old attempt is still uploading could complete one of these later.
        self._remove(self._unfinished_paths())
        damage_by_path: dict[str, str] = {}
        for path in reversed(self._finished_paths()):
            checkpoint = Checkpoint.open(self._folder, path)
            if checkpoint is None:
                damage: str | None = f"{MANIFEST_FILE} cannot be read"
            elif known_damage and path in known_damage:
                damage = known_damage[path]
            elif known_damage or damage_by_path:
                damage = checkpoint.find_damage(on_progress)
            else:
                damage = checkpoint.find_damage_before_load(on_progress)
            if damage:
                damage_by_path[path] = f"in {path}, {damage}"
                continue
            for damaged_path, damage in damage_by_path.items():
                log.warning("A checkpoint is damaged: %s. Resuming from %s.", damage, path)
                self._folder.with_retries(self._set_aside, damaged_path)
            return checkpoint, next(iter(damage_by_path.values()), None)
        if damage_by_path:
            raise Failure(
                Reason.CHECKPOINT_DAMAGED,
                f"No checkpoint in {self._folder.uri} is intact: {next(iter(damage_by_path.values()))}. "
                "Restore one, or remove them to start again.",
            )
        return None, None

    def path_for(self, step: int) -> str:
        """Returns the path at which the current attempt saves the checkpoint of a step."""
        return f"{CHECKPOINTS_FOLDER}/step-{step:08d}-attempt-{self._folder.attempt}"

    @staticmethod
    def manifest(record: RunRecord, progress: Progress, state: Json, files: Mapping[str, Checksum]) -> bytes:
        """Returns the content of a new checkpoint's manifest.json."""
        progress = progress.updated(checkpoint=None, export=None)
        manifest = Manifest(**dict(record), progress=progress, state=state, files=dict(files))
        crcs = {name: checksum.crc32 for name, checksum in files.items() if isinstance(checksum, TensorFileChecksum)}
        if crcs:
            manifest = manifest.updated(format_version=RANGES_FORMAT_VERSION, crc32=crcs)
        return to_json_bytes(manifest)

    def best(self) -> Checkpoint | None:
        """Returns the checkpoint with the best evaluation, or None if none has been evaluated.

        Scores from before and after an edit of how the run is scored are not compared, and the later ones count.
        """
        return _best_of(self.all())

    def prune(self, keep: int) -> None:
        """Removes old and unfinished checkpoints. It must not be called during a save.

        It keeps the newest `keep`, the best one, and any that holds files which rljob did not write. After an edit of
        how the run is scored, the best checkpoint from before the edit is kept too.
        """
        checkpoints = self.all()
        best = _best_by_scoring(checkpoints)
        old_paths = [
            checkpoint.path
            for checkpoint in checkpoints[:-keep]
            if checkpoint not in best and not self._has_foreign_files(checkpoint)
        ]
        self._remove(old_paths + self._unfinished_paths())

    def summary(self) -> CheckpointStatus | None:
        """Returns the latest and the best checkpoint for the status, or None if there is no checkpoint."""
        checkpoints = self.all()
        if not checkpoints:
            return None
        best = _best_of(checkpoints)
        return CheckpointStatus(latest=checkpoints[-1].saved, best=best.saved if best else None)

    def _has_foreign_files(self, checkpoint: Checkpoint) -> bool:
        sizes = self._folder.with_retries(self._backend.sizes, checkpoint.path)
        return bool(sizes.keys() - {*checkpoint.manifest.files, MANIFEST_FILE, ".DS_Store"})

    def _remove(self, paths: list[str]) -> None:
        for path in paths:
            self._folder.with_retries(self._folder.require_current)
            if not self._backend.supports_rename:
                # Without its manifest, a partly removed folder no longer counts as a checkpoint.
                self._folder.with_retries(self._backend.remove, f"{path}/{MANIFEST_FILE}")
            self._folder.with_retries(self._backend.remove, path)

    def _finished_paths(self) -> list[str]:
        """Returns the paths of the checkpoints whose save has finished, oldest first."""
        if self._backend.supports_rename:
            names = self._folder.names(CHECKPOINTS_FOLDER)
            return [f"{CHECKPOINTS_FOLDER}/{name}" for name in names if ownership.checkpoint_step(name) is not None]
        return [path for path, files in self._files_by_path().items() if _is_finished(files)]

    def _unfinished_paths(self) -> list[str]:
        """Returns the folders that interrupted saves have left in a bucket. On a volume they have temporary names."""
        if self._backend.supports_rename:
            return []
        return [
            path
            for path, files in self._files_by_path().items()
            if not _is_finished(files) and DAMAGED_MANIFEST_FILE not in files
        ]

    def _files_by_path(self) -> dict[str, set[str]]:
        """Returns the file names in each checkpoint's folder, oldest folder first."""
        files_by_path: dict[str, set[str]] = {}
        for name in sorted(self._folder.with_retries(self._backend.sizes, CHECKPOINTS_FOLDER)):
            folder, _, file = name.partition("/")
            if "/" in name and ownership.checkpoint_step(folder) is not None:
                files_by_path.setdefault(f"{CHECKPOINTS_FOLDER}/{folder}", set()).add(file)
        return files_by_path

    def _set_aside(self, path: str) -> None:
        """Keeps a damaged checkpoint's files, but makes it no longer count as a checkpoint."""
        if self._backend.supports_rename:
            self._backend.publish_draft(path, path.replace(CHECKPOINTS_FOLDER, DAMAGED_FOLDER, 1))
        else:
            with contextlib.suppress(FileNotFoundError):
                self._backend.write(f"{path}/{DAMAGED_MANIFEST_FILE}", self._backend.read(f"{path}/{MANIFEST_FILE}"))
            self._backend.remove(f"{path}/{MANIFEST_FILE}")


def _describe_damage(file: str) -> str:
    return f"{file} is missing or does not match its checksum"


def _is_finished(files: set[str]) -> bool:
    """Returns whether a checkpoint's folder in a bucket holds a manifest and at least one other file."""
    return MANIFEST_FILE in files and len(files) > 1


def _best_of(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    """Returns the best checkpoint under the latest way of scoring that has an evaluated checkpoint."""
    best = _best_by_scoring(checkpoints)
    return best[-1] if best else None


def _best_by_scoring(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Returns the best checkpoint under each way of scoring, oldest first.

    An edit of how the run is scored makes earlier scores incomparable with later ones. See `FullRecord.scores_since`.
    """
    comparable: dict[int, list[Checkpoint]] = {}
    for checkpoint in checkpoints:
        if checkpoint.manifest.merit is not None:
            comparable.setdefault(checkpoint.manifest.scores_since, []).append(checkpoint)
    return [max(scored, key=lambda checkpoint: checkpoint.manifest.merit or 0.0) for scored in comparable.values()]
