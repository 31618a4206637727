"""Where a job's relative paths lead: the manifest's folder, or the copy that `rljob submit` shipped."""

import logging
import os
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from rljob_api.reasons import Reason

from rljob.storage.backend import Hasher
from rljob.storage.folder import RunFolder
from rljob.usercode.base import CodeLocation
from rljob.usercode.bundle import Bundle
from rljob_api import archive, paths, redaction, variables
from rljob_api.errors import Refusal
from rljob_api.launch import (
    CODE_MOUNT,
    CREDENTIALS_ARCHIVE,
    CREDENTIALS_MOUNT,
    FILES_ARCHIVE,
    FILES_MOUNT,
    Launch,
    OriginFolder,
    ShippedFiles,
)
from rljob_api.spec import Code, RLJobSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workspace:
    base: Path
    local: bool
    has_files: bool = True
    source: OriginFolder | None = None
    """Where spec.from leads, if the operator has found that out."""
    for_check: bool = False
    """Whether the job is only checked here, and may be meant for a cluster."""
    in_process: bool = False
    """Whether the whole job runs in this process."""
    tries_sandboxes: bool = True
    """False while an edit is tried, since the job's sandboxes then belong to the running attempt."""

    @classmethod
    def of(cls, launch: Launch, folder: RunFolder, scratch: Path, patience: float) -> Self:
        if launch.base:
            return cls(Path(launch.base), local=True)
        if launch.files is None:
            return cls(Path.cwd(), local=False, has_files=False, source=launch.source)
        files = launch.files
        holder = RunFolder(FILES_MOUNT, FILES_MOUNT) if files.config_map else folder
        name = FILES_ARCHIVE if files.config_map else files.archive
        _await_upload(holder, name, patience)
        base = holder.patiently(_unpack, holder, name, files, scratch)
        if files.secret:
            _await_upload(RunFolder(CREDENTIALS_MOUNT, CREDENTIALS_MOUNT), CREDENTIALS_ARCHIVE, patience)
            with Path(CREDENTIALS_MOUNT, CREDENTIALS_ARCHIVE).open("rb") as credentials:
                archive.unpack(credentials, scratch)
        return cls(base, local=False, source=launch.source)

    def resolve(self, path: str, field: str) -> Path:
        resolved = self.base / os.path.expanduser(path)
        if not self.has_files and not os.path.isabs(path) and not paths.expand(self.base, path):
            inherited = " It ships only the files of environments that the manifest itself has." if self.source else ""
            raise Refusal(
                Reason.FILES_NOT_SHIPPED,
                f"{field}: {path} is not in the cluster. Start the job with `rljob submit`, which ships local files, "
                f"or give an absolute path on a volume.{inherited}",
            )
        return resolved

    def bundle(self, spec: RLJobSpec) -> Bundle:
        """The job's code and files. The variables that its code needs must be set, and are hidden from here on."""
        written = spec.as_written()
        variables.require_set(written)
        redaction.remember(written)
        folder = self.code_folder(spec.code)
        bundle = Bundle.of(spec, folder, self.base, shared_disk=self.local)
        if not self.in_process:
            return bundle
        return replace(bundle, in_place=CodeLocation(folder and folder.resolve(), base=self.base, in_process=True))

    def searched(self, code: Code | None) -> str:
        """Where modules are looked for."""
        if code and code.config_map:
            return f"in the ConfigMap {code.config_map} or among the installed packages"
        if code and code.path:
            return (
                f"in {(self.base / code.path).resolve() if self.local else code.path} or among the installed packages"
            )
        return "among the installed packages. If it is your own, name its folder in spec.code.path"

    def code_folder(self, code: Code | None) -> Path | None:
        if code and code.path:
            return self.resolve(code.path, "spec.code.path")
        if not (code and code.config_map):
            return None
        if self.local:
            raise Refusal(
                Reason.CODE_NOT_FOUND,
                "spec.code.configMap exists only in a cluster. Name a folder: --set 'spec.code={path: FOLDER}'",
            )
        if not any(archive.files_in(Path(CODE_MOUNT))):
            raise Refusal(
                Reason.CODE_NOT_FOUND, f"spec.code.configMap: {code.config_map} is not in this namespace, or is empty."
            )
        return Path(CODE_MOUNT)


def _await_upload(holder: RunFolder, name: str, patience: float) -> None:
    deadline = time.monotonic() + patience
    if name not in holder.names():
        log.info("Waiting for rljob submit to upload the job's files.")
    while name not in holder.names():
        if time.monotonic() > deadline:
            raise Refusal(
                Reason.FILES_NOT_SHIPPED,
                "The job's files never arrived. Run rljob submit again, under a new name if the job has failed.",
            )
        time.sleep(0.5)


def _unpack(holder: RunFolder, name: str, files: ShippedFiles, into: Path) -> Path:
    with tempfile.TemporaryFile() as copy:
        copy.writelines((tally := Hasher()).over(holder.place.read(name)))
        if tally.checksum.sha256 != files.sha256:
            message = f"{holder.uri}/{name} is not the archive that was submitted. Submit the job again."
            raise Refusal(Reason.INPUT_CHANGED, message)
        copy.seek(0)
        return paths.unpack(copy, files.folder, into)
