"""Packs a user's code, and the files that it reads, for the workers: here, all processes that run that code."""

import hashlib
import io
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from rljob.usercode import imports, requirements
from rljob.usercode.base import CodeLocation
from rljob_api import archive, paths, secret_names
from rljob_api.credentials import is_credential
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec

MAX_ASSET_BYTES = 512 * 2**20
# Matches a top-level `NAME = "value`. The groups are everything up to the opening quote, the name and the value.
_STRING_ASSIGNMENT = re.compile(rb"""(?m)^((\w+)(?:: *\w+)? *= *["'])([^"'\n]+)""")


def is_same_code(before: str | None, now: str | None) -> bool:
    """Returns whether two values of `CodeBundle.digest` describe the same code: whether they have a hash in common."""
    return not set((before or "").split("+")).isdisjoint((now or "").split("+"))


def _digest(files: dict[str, Path]) -> str:
    """Returns a hash of the Python files and wheels among `files`.

    If a module contains secrets, returns two hashes joined by "+". The first leaves the secrets out, so that changing a
    key does not count as changing the code. The second includes them, and matches what earlier releases stored.
    """
    sources = [(name, path.read_bytes()) for name, path in sorted(files.items()) if name.endswith((".py", ".whl"))]
    without_secrets = [
        (name, _STRING_ASSIGNMENT.sub(_drop_secret_value, source) if is_credential(files[name]) else source)
        for name, source in sources
    ]
    versions = [sources] if without_secrets == sources else [without_secrets, sources]
    return "+".join(hashlib.sha256(repr(version).encode()).hexdigest()[:16] for version in versions)


def _drop_secret_value(assignment: re.Match[bytes]) -> bytes:
    is_secret = secret_names.is_secret(assignment[2].decode(), assignment[3].decode(errors="replace"))
    return assignment[1] if is_secret else assignment[0]


@dataclass(frozen=True)
class CodeBundle:
    """A snapshot of a user's code, its requirements and the files that it reads. Each worker installs its own copy."""

    base: str
    """The directory against which relative paths are resolved. It is a path within the archive `assets` if that is
    set, and otherwise a path on the disk that the workers share."""
    code: bytes | None = None
    """An archive of the code folder."""
    digest: str | None = None
    """A hash of only the Python files and wheels, since a code folder often also holds the manifest, notes and logs."""
    assets: bytes | None = None
    """An archive of the other files that the spec names, if the workers do not share this machine's disk."""
    requested: tuple[str, ...] = ()
    """The entries of `code.requirements`."""
    pins: tuple[str, ...] = ()
    """The exact package versions that `resolve` chose for `requested`."""
    in_place: CodeLocation | None = None
    """The user's own folder, for an in-process job. The code is imported from there, where a debugger can find it."""
    credentials: tuple[str, ...] = ()
    """The names of the credential files in `code`. They are sent to the workers, but never stored."""
    code_without_credentials: bytes | None = None

    @property
    def stored_code(self) -> bytes | None:
        """The code archive to store in checkpoints, which excludes credential files."""
        return self.code_without_credentials if self.credentials else self.code

    @classmethod
    def from_spec(cls, spec: RLJobSpec, folder: Path | None, base: Path, shared_disk: bool) -> Self:
        """Packs the code in `folder` and, unless the workers have a `shared_disk`, the files that the spec names."""
        bundle = cls(str(base), requested=tuple(spec.code.requirements if spec.code else ()))
        if folder:
            files = {str(path.relative_to(folder)): path for path in archive.code_files(folder)}
            code_archive = io.BytesIO()
            archive.pack(files, code_archive)
            bundle = replace(bundle, code=code_archive.getvalue(), digest=_digest(files))
            bundle = bundle._separate_credentials(files)
        if not shared_disk:
            assets = list(paths.assets(spec, base))
            if paths.total_size(assets) > MAX_ASSET_BYTES:
                raise Refusal(
                    Reason.FILES_TOO_LARGE,
                    f"{assets[0].field} names over {MAX_ASSET_BYTES // 2**20} MiB of files. "
                    "Put them on a volume in spec.pod.volumes, and give their absolute paths.",
                )
            asset_archive = io.BytesIO()
            base_in_archive = paths.pack(assets, base, asset_archive)
            bundle = replace(bundle, base=base_in_archive, assets=asset_archive.getvalue())
        return bundle

    def _separate_credentials(self, files: dict[str, Path]) -> Self:
        """Returns the bundle with a second code archive that omits the credential files, if there are any."""
        credentials = tuple(name for name, path in files.items() if is_credential(path))
        if not credentials:
            return self
        safe_archive = io.BytesIO()
        archive.pack({name: path for name, path in files.items() if name not in credentials}, safe_archive)
        return replace(self, credentials=credentials, code_without_credentials=safe_archive.getvalue())

    def resolve(self, scratch: Path) -> Self:
        """Returns the bundle with its requirements pinned. This is done once, so all workers get the same versions."""
        if not self.requested:
            return self
        return replace(self, pins=tuple(requirements.resolve(self.requested, self._unpack(scratch))))

    def install(self, scratch: Path) -> CodeLocation:
        """Unpacks the bundle into the folder `scratch`, installs the pinned packages, and returns their location."""
        location = self._unpack(scratch)
        if location.in_process and location.folder:
            imports.displace_stale_modules(location.folder)
        if not self.pins:
            return location
        if location.in_process:
            return replace(location, packages=requirements.install_in_this_process(self.pins, self.requested, location))
        requirements.install(self.pins, self.requested, location, scratch / "packages")
        return replace(location, packages=scratch / "packages")

    def _unpack(self, scratch: Path) -> CodeLocation:
        if self.in_place:
            return self.in_place
        base = Path(self.base)
        if self.assets is not None:
            base = paths.unpack(io.BytesIO(self.assets), self.base, scratch / "files")
        if self.code is not None:
            archive.unpack(io.BytesIO(self.code), scratch / "code")
        return CodeLocation(folder=scratch / "code" if self.code else None, base=base)
