"""A user's code, and the files that it reads, as the run found them. Each worker gets a copy."""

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
_LITERAL = re.compile(rb"""(?m)^((\w+)(?:: *\w+)? *= *["'])([^"'\n]+)""")


def is_same_code(before: str | None, now: str | None) -> bool:
    """Compares two values of `Bundle.digest`. Either of their parts may match."""
    return not set((before or "").split("+")).isdisjoint((now or "").split("+"))


def _digest(files: dict[str, Path]) -> str:
    """With a module that holds keys, a digest without those, then the one with them that earlier releases stored."""
    sources = [(name, path.read_bytes()) for name, path in sorted(files.items()) if name.endswith((".py", ".whl"))]
    keyless = [
        (name, _LITERAL.sub(_without_key, source) if is_credential(files[name]) else source) for name, source in sources
    ]
    versions = [sources] if keyless == sources else [keyless, sources]
    return "+".join(hashlib.sha256(repr(version).encode()).hexdigest()[:16] for version in versions)


def _without_key(assignment: re.Match[bytes]) -> bytes:
    is_key = secret_names.is_secret(assignment[2].decode(), assignment[3].decode(errors="replace"))
    return assignment[1] if is_key else assignment[0]


@dataclass(frozen=True)
class Bundle:
    base: str
    """Where relative paths start: on this machine, or within `assets` if there are any."""
    code: bytes | None = None
    digest: str | None = None
    """Of the Python files and wheels alone: a folder of code often holds the manifest, notes and logs as well."""
    assets: bytes | None = None
    wanted: tuple[str, ...] = ()
    pins: tuple[str, ...] = ()
    in_place: CodeLocation | None = None
    """In a job in one process, the code is imported from the user's own folder, where a debugger finds it."""
    credentials: tuple[str, ...] = ()
    """The credential files in `code`, which only the workers get."""
    code_without_credentials: bytes | None = None

    @property
    def stored_code(self) -> bytes | None:
        """The code as checkpoints keep it."""
        return self.code_without_credentials if self.credentials else self.code

    @classmethod
    def of(cls, spec: RLJobSpec, folder: Path | None, base: Path, shared_disk: bool) -> Self:
        bundle = cls(str(base), wanted=tuple(spec.code.requirements if spec.code else ()))
        if folder:
            files = {str(path.relative_to(folder)): path for path in archive.code_files(folder)}
            archive.pack(files, data := io.BytesIO())
            bundle = replace(bundle, code=data.getvalue(), digest=_digest(files))
            bundle = bundle._with_credentials_apart(files)
        if not shared_disk:
            named = list(paths.assets(spec, base))
            if paths.size(named) > MAX_ASSET_BYTES:
                raise Refusal(
                    Reason.FILES_TOO_LARGE,
                    f"{named[0].field} names over {MAX_ASSET_BYTES // 2**20} MiB of files. "
                    "Put them on a volume in spec.pod.volumes, and give their absolute paths.",
                )
            bundle = replace(bundle, base=paths.pack(named, base, data := io.BytesIO()), assets=data.getvalue())
        return bundle

    def _with_credentials_apart(self, files: dict[str, Path]) -> Self:
        credentials = tuple(name for name, path in files.items() if is_credential(path))
        if not credentials:
            return self
        rest = io.BytesIO()
        archive.pack({name: path for name, path in files.items() if name not in credentials}, rest)
        return replace(self, credentials=credentials, code_without_credentials=rest.getvalue())

    def resolve(self, scratch: Path) -> Self:
        """Decides, once, which version of each package the requirements come to."""
        if not self.wanted:
            return self
        return replace(self, pins=tuple(requirements.resolve(self.wanted, self._unpack(scratch))))

    def install(self, scratch: Path) -> CodeLocation:
        home = self._unpack(scratch)
        if home.in_process and home.folder:
            imports.hide_namesakes(home.folder)
        if not self.pins:
            return home
        if home.in_process:
            return replace(home, packages=requirements.install_in_this_process(self.pins, self.wanted, home))
        requirements.install(self.pins, self.wanted, home, scratch / "packages")
        return replace(home, packages=scratch / "packages")

    def _unpack(self, scratch: Path) -> CodeLocation:
        if self.in_place:
            return self.in_place
        base = Path(self.base)
        if self.assets is not None:
            base = paths.unpack(io.BytesIO(self.assets), self.base, scratch / "files")
        if self.code is not None:
            archive.unpack(io.BytesIO(self.code), scratch / "code")
        return CodeLocation(scratch / "code" if self.code else None, None, base)
