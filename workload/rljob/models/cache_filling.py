"""Downloads a model or an adapter into the shared cache, whose layout `model_cache` describes.

A file enters `files/` only once it is whole and checked, so a download that is killed goes on from the next file.
"""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import huggingface_hub as hub
from filelock import SoftFileLease

from rljob.models import files, hub_errors, preparation, quantization, weight_files
from rljob.models.hub_listing import HubFile, HubListing
from rljob.models.model_cache import CacheEntry, size_of
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

# Many shared file systems honour flock only within a node, so writers take turns by a lease that they keep renewing.
# All releases that share a cache must agree on its duration. It exceeds the time for which NFS caches a new file's age.
LEASE_SECONDS = 60
PARALLEL_FILES = 4
DRAFT_PREFIX = "draft-"


class CacheFiller:
    """Fills one entry of the cache. Another thread may call `describe` and `written_bytes` meanwhile."""

    def __init__(self, entry: CacheEntry, trust_remote_code: bool = False) -> None:
        self._entry = entry
        self._trust_remote_code = trust_remote_code
        self._activity = "Downloading"

    def fill(self) -> None:
        """Returns once the entry is complete, whether this process or another has downloaded it.

        Raises an OSError if the volume is full or not writable.
        """
        entry = self._entry
        if entry.is_complete():
            return
        entry.files.mkdir(parents=True, exist_ok=True)
        self._activity = "Waiting for another pod's download of"
        with SoftFileLease(entry.folder / "lease", lease_duration=LEASE_SECONDS):
            if entry.is_complete():
                return
            self._activity = "Downloading"
            self._remove_drafts()
            try:
                self._write(Path(tempfile.mkdtemp(prefix=DRAFT_PREFIX, dir=entry.folder)))
            finally:
                self._remove_drafts()

    def describe(self) -> str:
        """Returns what is being done, as the start of a sentence."""
        return f"{self._activity} {self._entry.name}"

    def written_bytes(self) -> int:
        """Returns how much of the entry has been written so far, by any process."""
        return size_of(self._entry.folder)

    def _remove_drafts(self) -> None:
        for draft in self._entry.folder.glob(f"{DRAFT_PREFIX}*"):
            shutil.rmtree(draft, ignore_errors=True)

    def _write(self, draft: Path) -> None:
        entry = self._entry
        _set_mode(draft, 0o775)  # A job that runs as another user may have to remove it.
        listing = HubListing(entry)
        self._download_all(listing.small_files(), draft, listing.field)
        weights = weight_files.names(entry.files) if entry.kind == "model" else [files.ADAPTER_WEIGHTS]
        self._download_all(listing.named(weights), draft, listing.field)
        if entry.kind == "model" and preparation.quantization_method(entry.files):
            self._activity = "Dequantising"
            shutil.rmtree(entry.dequantised, ignore_errors=True)
            quantization.save_dequantised(entry.files, draft / "dequantised", self._trust_remote_code)
            for path in (draft / "dequantised").iterdir():
                _make_durable(path)
            (draft / "dequantised").rename(entry.dequantised)
        paths = [*entry.files.iterdir(), *entry.dequantised.glob("*")]
        sizes = {str(path.relative_to(entry.folder)): path.stat().st_size for path in paths}
        manifest = draft / entry.manifest.name
        manifest.write_text(json.dumps({"sizes": sizes}))
        _make_durable(manifest)
        manifest.replace(entry.manifest)

    def _download_all(self, wanted: Sequence[HubFile], draft: Path, field: str) -> None:
        """Downloads those of the files that are missing, several at a time, and raises as soon as one fails."""
        threads = ThreadPoolExecutor(PARALLEL_FILES)
        try:
            downloads = [threads.submit(self._download, file, draft, field) for file in wanted]
            for download in as_completed(downloads):
                download.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _download(self, file: HubFile, draft: Path, field: str) -> None:
        entry = self._entry
        target = entry.files / file.name
        if target.exists() and target.stat().st_size == file.size:
            return
        with hub_errors.translated(entry.name, entry.revision, field):
            hub.hf_hub_download(entry.name, file.name, revision=entry.revision, local_dir=draft)
        path = draft / file.name
        if path.stat().st_size != file.size or (file.sha256 and _sha256(path) != file.sha256):
            message = (
                f"{file.name} of {entry.name} arrived damaged: it differs from the size or hash that the hub lists."
            )
            raise Failure(Reason.HUB_UNREACHABLE, message, final=False)
        _make_durable(path)
        path.replace(target)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _set_mode(path: Path, mode: int) -> None:
    with contextlib.suppress(OSError):  # Some file systems, such as SMB, take all modes from their mount options.
        path.chmod(mode)


def _make_durable(path: Path) -> None:
    """Flushes a file to the volume, and lets every user read it."""
    _set_mode(path, 0o664)
    with path.open("rb") as file:
        os.fsync(file.fileno())
