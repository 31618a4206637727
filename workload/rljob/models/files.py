"""Finds a model's files in a folder, in a cache or on the Hugging Face hub. A cached model needs no network."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import huggingface_hub as hub
from filelock import FileLock
from huggingface_hub import errors

from rljob.models import hub_cache, hub_errors, model_cache, preparation, quantization, weight_files
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import ModelSpec

WEIGHTS = hub_cache.WEIGHTS
INDEX = hub_cache.INDEX
# Patterns for everything but the weights: the configuration, the tokenizer and the model's own code.
SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
ADAPTER_FIELD = "spec.model.lora.adapter"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
# The shape of each tensor in some files, by name.
Shapes = dict[str, tuple[int, ...]]
# What a job does with a model's vision tower. One that is unused may not be loaded at all.
TowerUse = Literal["unused", "frozen", "trained"]


@dataclass(frozen=True)
class ModelFiles:
    """A reference to a model's files, which any process can resolve to a local folder, downloading if needed."""

    name: str
    """An absolute path, or a hub id if there is a revision."""
    revision: str | None = None
    """The commit on the hub. None for a local folder."""
    trust_remote_code: bool = False
    overrides: tuple[Json, ...] = ()
    """Changes to the model's config, to be applied in order."""
    processor_overrides: Json | None = None
    """Changes to the settings of its image processor."""
    tower: TowerUse = "unused"

    @property
    def reads_images(self) -> bool:
        return self.tower != "unused"

    def without_weights(self) -> Path:
        """Returns a folder that has at least the configuration and the tokenizer, as `preparation` makes it."""
        return self._prepared(self.published())

    def with_weights(self) -> Path:
        """Returns such a folder that also has the weights, dequantised if need be."""
        folder = self._published_with_weights()
        if not preparation.quantization_method(folder):
            return self._prepared(folder)
        if self.revision and (entry := model_cache.find(self.name, self.revision)):
            weights = entry.dequantised
        else:
            weights = quantization.dequantised_weights(folder, self.digest(), self.trust_remote_code)
        return self._prepared(folder, weights)

    def has_published_weights(self) -> bool:
        """Returns whether the weights are on this machine."""
        return _has_weights(self.published())

    def shapes(self) -> Shapes:
        """Returns the shapes of the tensors in `with_weights`, from the files' headers."""
        return {name: tuple(file.get_slice(name).get_shape()) for name, file in self.open_weights().items()}

    def open_weights(self) -> dict[str, Any]:
        """Returns, for each tensor in `with_weights`, the open safetensors file that has it."""
        return weight_files.open_tensors(self.with_weights())

    def adapter_folder(self) -> Path:
        """Returns the folder with the files of an adapter that `locate_adapter` has found."""
        if self.revision is None:
            return Path(self.name)
        if entry := model_cache.find(self.name, self.revision, "adapter"):
            return entry.files
        with hub_errors.translated(self.name, self.revision, ADAPTER_FIELD):
            paths = [hub.hf_hub_download(self.name, name, revision=self.revision) for name in _ADAPTER_FILES]
        return Path(paths[0]).parent

    def published(self) -> Path:
        """Returns the model's own folder, which has at least the configuration and the tokenizer."""
        if self.revision is None:
            return Path(self.name)
        if entry := model_cache.find(self.name, self.revision):
            return entry.files
        # A pod's processes start together, and none may mistake another's partial download for a complete one.
        lock = FileLock(Path(tempfile.gettempdir(), f"rljob-{os.getuid()}-{self.revision}.lock"))
        with lock, hub_errors.translated(self.name, self.revision):
            cached = hub_cache.complete_snapshot(self.name, self.revision, self.trust_remote_code)
            return cached or self._download(SMALL_FILES)

    def _prepared(self, folder: Path, weights: Path | None = None) -> Path:
        return preparation.linked_folder(folder, self.overrides, weights, self.processor_overrides)

    def _published_with_weights(self) -> Path:
        folder = self.published()
        if self.revision is None or _has_weights(folder):
            return folder
        with hub_errors.translated(self.name, self.revision):
            self._download(SMALL_FILES)  # The index of the weights may be among them.
            return self._download(weight_files.names(folder))

    def free_download_bytes(self) -> int | None:
        """Returns the free bytes on the disk that the weights would be downloaded to, or None if they are present."""
        folder = self.published()
        return None if _has_weights(folder) else shutil.disk_usage(folder).free

    def digest(self) -> str:
        """Returns a fingerprint of the model: of its commit, or of a local folder's configuration and weights."""
        folder = Path(self.name)
        local = [] if self.revision else [folder / name for name in ("config.json", *weight_files.names(folder))]
        return fingerprint(local, self.revision or "")

    def _download(self, patterns: list[str]) -> Path:
        folder = hub.snapshot_download(
            self.name, revision=self.revision, allow_patterns=patterns, ignore_patterns="*/*"
        )
        # If the hub did not list the files, its client has returned whatever is cached. This call raises in that case.
        hub.get_cached_repo_tree(self.name, revision=self.revision)
        return Path(folder)


def fingerprint(paths: Sequence[Path], salt: str = "") -> str:
    """Returns a hash that detects changed files. It reads only the first and last MiB of each."""
    digest = hashlib.sha256(salt.encode())
    for path in paths:
        with path.open("rb") as file:
            digest.update(file.read(2**20))
            file.seek(max(0, file.seek(0, os.SEEK_END) - 2**20))
            digest.update(file.read())
    return digest.hexdigest()[:16]


def locate(model: ModelSpec, base: Path, revision: str | None = None) -> ModelFiles:
    """Resolves spec.model to a folder or a hub commit. Refuses unreadable weights, but does not download any.

    A relative path is resolved against `base`. `revision` overrides the spec's, to keep a resumed run on its commit.
    """
    overrides = (model.config_overrides,) if model.config_overrides else ()
    published = _locate_published(model, base, revision)
    return replace(published, overrides=overrides, processor_overrides=model.processor_overrides)


def locate_adapter(name: str, base: Path, revision: str | None = None) -> ModelFiles:
    """Resolves spec.model.lora.adapter to a folder or a hub commit. `revision` is that commit, if it is known."""
    if revision:
        return ModelFiles(name, revision)
    folder = base / os.path.expanduser(name)
    if folder.is_dir():
        if missing := [file for file in _ADAPTER_FILES if not os.access(folder / file, os.R_OK)]:
            raise Refusal(Reason.MODEL_NOT_FOUND, f"{ADAPTER_FIELD}: {folder} has no readable {missing[0]}.")
        return ModelFiles(str(folder.resolve()))
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise Refusal(Reason.MODEL_NOT_FOUND, f"{ADAPTER_FIELD}: there is no folder {os.path.normpath(folder)}.")
    with hub_errors.translated(name, "main", ADAPTER_FIELD):
        paths = [hub.hf_hub_download(name, file) for file in _ADAPTER_FILES]
    return ModelFiles(name, Path(paths[0]).parent.name)


def _locate_published(model: ModelSpec, base: Path, revision: str | None) -> ModelFiles:
    folder = base / os.path.expanduser(model.name)
    if folder.is_dir():
        if model.revision:
            raise Refusal(
                Reason.INVALID_SPEC, f"spec.model.revision applies only to a hub model, and {folder} is a folder."
            )
        _check_folder(folder)
        return ModelFiles(str(folder.resolve()), None, model.trust_remote_code)
    if model.name.startswith(("/", ".", "~")) or model.name.count("/") > 1:
        raise Refusal(Reason.MODEL_NOT_FOUND, f"spec.model.name: there is no folder {os.path.normpath(folder)}.")
    requested = revision or model.revision or "main"
    if model_cache.find(model.name, requested):
        return ModelFiles(model.name, requested, model.trust_remote_code)
    with hub_errors.translated(model.name, requested):
        cached = hub_cache.complete_snapshot(model.name, requested, model.trust_remote_code)
        if cached and _has_weights(cached):
            return ModelFiles(model.name, cached.name, model.trust_remote_code)
        return _locate_on_hub(model, requested)


def _locate_on_hub(model: ModelSpec, requested: str) -> ModelFiles:
    try:
        commit = hub_cache.commit_of(model.name, "config.json", requested)
    except errors.RemoteEntryNotFoundError:
        hub_cache.commit_of(model.name, ADAPTER_CONFIG, requested)  # Raises too, unless the repository is an adapter.
        raise _only_an_adapter(model.name) from None
    files = ModelFiles(model.name, commit, model.trust_remote_code)
    # Downloading by branch name makes the hub's client cache the branch's commit, so the next run needs no network.
    hub.hf_hub_download(model.name, "config.json", revision=requested)
    folder = files._download(SMALL_FILES)
    # This raises if the weights are inaccessible.
    hub_cache.commit_of(model.name, weight_files.names(folder)[0], files.revision)
    return files


def _only_an_adapter(name: str) -> Refusal:
    return Refusal(
        Reason.INVALID_MODEL,
        f"spec.model.name: {name} is a LoRA adapter. Name its base model there, and it in spec.model.lora.adapter.",
    )


def _has_weights(folder: Path) -> bool:
    return all((folder / name).exists() for name in weight_files.names(folder))


def _check_folder(folder: Path) -> None:
    from safetensors import SafetensorError, safe_open

    if (folder / ADAPTER_CONFIG).exists() and not _has_weights(folder):
        raise _only_an_adapter(str(folder))
    for name in ("config.json", *weight_files.names(folder)):
        path = folder / name
        if not os.access(path, os.R_OK):
            raise Refusal(
                Reason.MODEL_NOT_FOUND, f"spec.model.name: {path} is missing, or user {os.getuid()} may not read it."
            )
        try:
            if path.suffix == ".safetensors":
                safe_open(path, "numpy")
        except SafetensorError as error:
            raise Refusal(
                Reason.INVALID_MODEL,
                f"spec.model.name: {path} is cut short, or is a Git LFS pointer ({error}). Download it again.",
            ) from None
