"""Where a job's relative paths lead: the manifest's folder, or the copy that `rljob submit` shipped."""

import logging
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rljob.storage.files import checksum
from rljob_api import archive, paths
from rljob_api.errors import Refusal
from rljob_api.launch import CODE_MOUNT, FILES_ARCHIVE, FILES_MOUNT, Files, Launch
from rljob_api.spec import Code

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workspace:
    base: Path
    local: bool
    has_files: bool = True

    @classmethod
    def of(cls, launch: Launch, scratch: Path, patience: float) -> Self:
        if launch.base:
            return cls(Path(launch.base), local=True)
        if launch.files is None:
            return cls(Path.cwd(), local=False, has_files=False)
        path = Path(FILES_MOUNT if launch.files.config_map else launch.folder) / FILES_ARCHIVE
        _await_upload(path, launch.files, patience)
        with path.open("rb") as file:
            return cls(paths.unpack(file, launch.files.folder, scratch), local=False)

    def resolve(self, path: str, field: str) -> Path:
        resolved = self.base / os.path.expanduser(path)
        if not self.has_files and not os.path.isabs(path) and not paths.expand(self.base, path):
            raise Refusal(
                "FilesNotShipped",
                f"{field}: {path} is not in the cluster. Start the job with `rljob submit`, which ships local files, "
                "or give an absolute path on a volume.",
            )
        return resolved

    def code_folder(self, code: Code | None) -> Path | None:
        if code and code.path:
            return self.resolve(code.path, "spec.code.path")
        if not (code and code.config_map):
            return None
        if self.local:
            raise Refusal(
                "CodeNotFound",
                "spec.code.configMap exists only in a cluster. Name a folder: --set 'spec.code={path: FOLDER}'",
            )
        if not any(archive.files_in(Path(CODE_MOUNT))):
            raise Refusal(
                "CodeNotFound", f"spec.code.configMap: {code.config_map} is not in this namespace, or is empty."
            )
        return Path(CODE_MOUNT)


def _await_upload(path: Path, files: Files, patience: float) -> None:
    deadline = time.monotonic() + patience
    if not path.exists():
        log.info("Waiting for rljob submit to upload the job's files.")
    while not path.exists():
        if time.monotonic() > deadline:
            raise Refusal(
                "FilesNotShipped", "The job's files never arrived. Delete the job, and run rljob submit again."
            )
        time.sleep(0.2)
    if checksum(path).sha256 != files.sha256:
        raise Refusal("InputChanged", f"{path} is not the archive that was submitted. Submit the job again.")
