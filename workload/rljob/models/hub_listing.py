"""Lists the files of a hub repository that a job needs, with their sizes and hashes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch

import huggingface_hub as hub

from rljob.models import files, hub_errors
from rljob.models.model_cache import CacheEntry
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason


@dataclass(frozen=True)
class HubFile:
    """A file at the top of a repository."""

    name: str
    size: int
    sha256: str | None
    """The hub publishes this hash only for large files."""


class HubListing:
    """The files of the commit that a cache entry is for. The constructor asks the hub."""

    def __init__(self, entry: CacheEntry) -> None:
        self._entry = entry
        self.field = "spec.model.name" if entry.kind == "model" else files.ADAPTER_FIELD
        """The field of the spec that names the repository."""
        with hub_errors.translated(entry.name, entry.revision, self.field):
            items = list(hub.HfApi().list_repo_tree(entry.name, revision=entry.revision))
        self._files = {item.path: _hub_file(item) for item in items if isinstance(item, hub.RepoFile)}

    def small_files(self) -> list[HubFile]:
        """Returns all that a job needs except the weights."""
        patterns = files.SMALL_FILES if self._entry.kind == "model" else [files.ADAPTER_CONFIG]
        return [file for name, file in self._files.items() if any(fnmatch(name, pattern) for pattern in patterns)]

    def named(self, names: Sequence[str]) -> list[HubFile]:
        """Returns the files with these names. Refuses a repository that lacks one."""
        if missing := [name for name in names if name not in self._files]:
            raise Refusal(Reason.MODEL_NOT_FOUND, f"{self.field}: {self._entry.name} has no file {missing[0]}.")
        return [self._files[name] for name in names]


def _hub_file(item: hub.RepoFile) -> HubFile:
    has_hash = item.lfs and re.fullmatch("[0-9a-f]{64}", item.lfs.sha256)  # A gated repository may mask it.
    return HubFile(item.path, item.size, item.lfs.sha256 if item.lfs and has_hash else None)
