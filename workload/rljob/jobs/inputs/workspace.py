"""Locates a job's own files: in the manifest's folder, or in the copy that `rljob submit` shipped to the cluster."""

import logging
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from rljob.storage.backend import Hasher
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.folder import RunFolder
from rljob.usercode.base import CodeLocation
from rljob.usercode.bundle import CodeBundle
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
from rljob_api.reasons import Reason
from rljob_api.spec import CodeSpec, EnvironmentSpec, RLJobSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workspace:
    """Where a job's files are, and the circumstances in which the job is checked or run."""

    base: Path
    """The folder that the spec's relative paths start from."""
    local: bool
    """Whether this is the user's machine, rather than a pod."""
    has_files: bool = True
    """False for a job that was created in a cluster without `rljob submit`, so that no files were shipped."""
    origin_folder: OriginFolder | None = None
    """The folder that spec.from refers to, if the operator has resolved it."""
    episode_folders: Mapping[str, OriginFolder] = field(default_factory=dict)
    """The folder that each environment's `episodes` refers to, if the operator has resolved it."""
    run_folders: Sequence[RunFolder] = ()
    """The folders that may hold a copy of the episodes that the job trains on: its own, and its origin's."""
    check_only: bool = False
    """Whether this is `rljob check` without --solutions. The job may then be meant for a cluster, not this machine."""
    in_process: bool = False
    """Whether the whole job runs in this process."""
    may_start_sandboxes: bool = True
    """Whether the preflight may start sandboxes. False for an edit of a running job, whose attempt is using them."""

    @classmethod
    def from_launch(cls, launch: Launch, folder: RunFolder, scratch: Path, upload_timeout: float) -> Self:
        """Returns the workspace of a launched job. In a pod, it waits for the shipped files and unpacks them."""
        if launch.base:
            return cls(Path(launch.base), local=True)
        in_pod = cls(Path.cwd(), local=False, origin_folder=launch.source, episode_folders=launch.episode_sources)
        if launch.files is None:
            return replace(in_pod, has_files=False)
        files = launch.files
        archive_folder = RunFolder(FILES_MOUNT, FILES_MOUNT) if files.config_map else folder
        archive_name = FILES_ARCHIVE if files.config_map else files.archive
        _wait_for_upload(archive_folder, archive_name, upload_timeout)
        base = archive_folder.with_retries(_unpack, archive_folder, archive_name, files, scratch)
        if files.secret:
            _wait_for_upload(RunFolder(CREDENTIALS_MOUNT, CREDENTIALS_MOUNT), CREDENTIALS_ARCHIVE, upload_timeout)
            with Path(CREDENTIALS_MOUNT, CREDENTIALS_ARCHIVE).open("rb") as credentials:
                archive.unpack(credentials, scratch)
        return replace(in_pod, base=base)

    def with_run_folders(self, own: RunFolder | None, origin: Checkpoint | None) -> Self:
        """Returns a copy that looks for copied episodes in the run's own folder, and then in that of its origin."""
        return replace(self, run_folders=[folder for folder in (own, origin.folder if origin else None) if folder])

    def locate_episodes(self, environment: EnvironmentSpec, field: str) -> RunFolder:
        """Returns the folder of the run that an environment's `episodes` names. Refuses one that is out of reach."""
        if source := self.episode_folders.get(environment.name):
            return RunFolder(source.folder, source.uri)
        if not self.local:
            raise Refusal(
                Reason.DATA_NOT_FOUND, f"{field}: another run's episodes can be named only when a job is created."
            )
        path = environment.episodes.path if environment.episodes else None
        if path is None or path.startswith("pvc://"):
            raise Refusal(
                Reason.DATA_NOT_FOUND,
                f"{field} exists only in a cluster. Name a folder: --set '{field}={{path: FOLDER}}'",
            )
        folder = path if path.startswith("s3://") else os.path.normpath(self.base / os.path.expanduser(path))
        return RunFolder(folder, folder)

    def resolve(self, path: str, field: str) -> Path:
        """Returns the local path for the `path` in a spec's `field`. Refuses a relative one that was not shipped."""
        resolved = self.base / os.path.expanduser(path)
        if not self.has_files and not os.path.isabs(path) and not paths.expand(self.base, path):
            fork_hint = ""
            if self.origin_folder:
                fork_hint = " It ships only the files of environments that the manifest itself has."
            raise Refusal(
                Reason.FILES_NOT_SHIPPED,
                f"{field}: {path} is not in the cluster. Start the job with `rljob submit`, which ships local files, "
                f"or give an absolute path on a volume.{fork_hint}",
            )
        return resolved

    def bundle(self, spec: RLJobSpec) -> CodeBundle:
        """Returns the job's code and files, packed for its workers.

        It also refuses the job if an environment variable that the spec refers to is not set, and registers the spec's
        secrets for redaction.
        """
        written = spec.as_written()
        variables.require_set(written)
        redaction.register_secrets(written)
        folder = self.code_folder(spec.code)
        bundle = CodeBundle.from_spec(spec, folder, self.base, shared_disk=self.local)
        if not self.in_process:
            return bundle
        location = CodeLocation(folder.resolve() if folder else None, base=self.base, in_process=True)
        return replace(bundle, in_place=location)

    def describe_search_path(self, code: CodeSpec | None) -> str:
        """Describes where modules are looked for, to end a message about one that was not found."""
        if code and code.config_map:
            return f"in the ConfigMap {code.config_map} or among the installed packages"
        if code and code.path:
            folder = (self.base / code.path).resolve() if self.local else code.path
            return f"in {folder} or among the installed packages"
        return "among the installed packages. If it is your own, name its folder in spec.code.path"

    def code_folder(self, code: CodeSpec | None) -> Path | None:
        """Returns the folder that holds spec.code, or None if the job has no code of its own."""
        if code and code.path:
            return self.resolve(code.path, "spec.code.path")
        if not (code and code.config_map):
            return None
        if self.local:
            raise Refusal(
                Reason.CODE_NOT_FOUND,
                "spec.code.configMap exists only in a cluster. Name a folder: --set 'spec.code={path: FOLDER}'",
            )
        if not any(archive.iter_visible_files(Path(CODE_MOUNT))):
            raise Refusal(
                Reason.CODE_NOT_FOUND, f"spec.code.configMap: {code.config_map} is not in this namespace, or is empty."
            )
        return Path(CODE_MOUNT)


def _wait_for_upload(folder: RunFolder, name: str, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    if name not in folder.names():
        log.info("Waiting for rljob submit to upload the job's files.")
    while name not in folder.names():
        if time.monotonic() > deadline:
            raise Refusal(
                Reason.FILES_NOT_SHIPPED,
                "The job's files never arrived. Run rljob submit again, under a new name if the job has failed.",
            )
        time.sleep(0.5)


def _unpack(folder: RunFolder, name: str, files: ShippedFiles, destination: Path) -> Path:
    """Verifies and unpacks the shipped archive. Returns the copy of the manifest's folder."""
    hasher = Hasher()
    with tempfile.TemporaryFile() as copy:
        copy.writelines(hasher.pass_through(folder.backend.read(name)))
        if hasher.checksum.sha256 != files.sha256:
            message = f"{folder.uri}/{name} is not the archive that was submitted. Submit the job again."
            raise Refusal(Reason.INPUT_CHANGED, message)
        copy.seek(0)
        return paths.unpack(copy, files.folder, destination)
