"""`rljob init`: writes a starter job. Each folder in this package holds the files of one starter."""

import re
import shlex
from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_cli import terminal

MANIFEST = "rljob.yaml"


def write(kind: str, folder: Path) -> None:
    """Copies the starter `kind` into `folder`, and names the job after the folder. Never overwrites a file."""
    files = dict(_read_starter(resources.files(__package__) / kind, folder))
    if existing := [path for path in files if path.exists()]:
        raise Refusal(Reason.FOLDER_IN_USE, f"{existing[0]} exists. Name a new folder: rljob init DIR")
    name = re.sub("[^a-z0-9]+", "-", folder.resolve().name.lower())[:63].strip("-") or "job"
    files[folder / MANIFEST] = files[folder / MANIFEST].replace("name: NAME", f'name: "{name}"')
    try:
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise Refusal(Reason.STORAGE_NOT_WRITABLE, f"{error.filename} cannot be written: {error.strerror}.") from None
    manifest = shlex.quote(str(folder / MANIFEST))
    terminal.echo(f"Wrote {', '.join(map(str, files))}\nNext: rljob check {manifest}, and then run or submit it.")


def _read_starter(source: Traversable, folder: Path) -> Iterator[tuple[Path, str]]:
    """Yields the destination under `folder` and the text of every file under `source`."""
    for entry in sorted(source.iterdir(), key=lambda entry: entry.name):
        if entry.is_file():
            yield folder / entry.name, entry.read_text(encoding="utf-8")
        elif entry.name != "__pycache__":
            yield from _read_starter(entry, folder / entry.name)
