"""A user's code as it was when the run started. Workers get it through Ray, since pods share no disk."""

import hashlib
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rljob_api import archive


@dataclass(frozen=True)
class Snapshot:
    data: bytes
    digest: str
    """Of the Python files alone: a folder of code often holds the manifest, notes and logs as well."""

    @classmethod
    def of(cls, folder: Path) -> Self:
        files = {str(path.relative_to(folder)): path for path in archive.code_files(folder)}
        archive.pack(files, data := io.BytesIO())
        sources = [(name, path.read_bytes()) for name, path in sorted(files.items()) if name.endswith(".py")]
        return cls(data.getvalue(), hashlib.sha256(repr(sources).encode()).hexdigest()[:16])

    def unpack(self, folder: Path) -> Path:
        archive.unpack(io.BytesIO(self.data), folder)
        return folder
