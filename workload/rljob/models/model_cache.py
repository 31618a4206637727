"""Finds a model in the cache that a cluster's pods share. `cache_filling` puts it there.

    rljob-models/ORG--NAME/COMMIT/model/    or adapter/
        files/          the repository's files
        dequantised/    bf16 weights, if the model is quantised
        manifest.json   the size of each of those files, written last

The cache is apart from the Hugging Face cache, so that it can be read-only while users' code still downloads to that.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rljob_api.errors import Failure
from rljob_api.launch import MODEL_CACHE, MODEL_CACHE_OFFER
from rljob_api.reasons import Reason

RepositoryKind = Literal["model", "adapter"]


@dataclass(frozen=True)
class CacheEntry:
    """The place in the cache of one commit of a model or an adapter, whether or not it is there."""

    name: str
    revision: str
    kind: RepositoryKind = "model"

    @property
    def folder(self) -> Path:
        return Path(os.environ[MODEL_CACHE], self.name.replace("/", "--"), self.revision, self.kind)

    @property
    def files(self) -> Path:
        return self.folder / "files"

    @property
    def dequantised(self) -> Path:
        return self.folder / "dequantised"

    @property
    def manifest(self) -> Path:
        return self.folder / "manifest.json"

    def is_complete(self) -> bool:
        """Returns whether the download has finished, and no file has been removed or cut short since."""
        try:
            sizes = json.loads(self.manifest.read_bytes())["sizes"]
            return all((self.folder / path).stat().st_size == size for path, size in sizes.items())
        except (OSError, ValueError):
            return False


def is_in_use() -> bool:
    """Returns whether this pod must read the model from the cache. A preflight, which is only offered it, need not."""
    return MODEL_CACHE in os.environ and MODEL_CACHE_OFFER not in os.environ


def find(name: str, revision: str, kind: RepositoryKind = "model") -> CacheEntry | None:
    """Returns the entry of that commit if this pod has a cache, and the entry is complete.

    Raises a `Failure` if the entry should be there. The operator then has it downloaded again, without GPUs.
    """
    if MODEL_CACHE not in os.environ:
        return None
    entry = CacheEntry(name, revision, kind)
    if entry.is_complete():
        return entry
    if is_in_use():
        message = f"{name} is no longer whole in the model cache, at {entry.folder}."
        raise Failure(Reason.MODEL_CACHE_LOST, message, final=False)
    return None


def size_of(folder: Path) -> int:
    """Returns the size of the files under a folder, which may be missing or may be changing."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                total += Path(parent, name).stat().st_size
            except FileNotFoundError:
                continue
    return total
