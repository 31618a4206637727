"""`rljob init`: small jobs to start from. Each folder here is one."""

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
    files = dict(_files(resources.files(__package__) / kind, folder))
    if taken := [path for path in files if path.exists()]:
        raise Refusal(Reason.FOLDER_IN_USE, f"{taken[0]} exists. Name a new folder: rljob init DIR")
    name = re.sub("[^a-z0-9]+", "-", folder.resolve().name.lower())[:63].strip("-") or "job"
    files[folder / MANIFEST] = files[folder / MANIFEST].replace("name: NAME", f'name: "{name}"')
    try:
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise Refusal(Reason.STORAGE_NOT_WRITABLE, f"{error.filename} cannot be written: {error.strerror}.") from None
    manifest = shlex.quote(str(folder / MANIFEST))
    terminal.say(f"Wrote {', '.join(map(str, files))}\nNext: rljob check {manifest}, and then run or submit it.")


def _files(source: Traversable, folder: Path) -> Iterator[tuple[Path, str]]:
    for each in sorted(source.iterdir(), key=lambda each: each.name):
        if each.is_file():
            yield folder / each.name, each.read_text(encoding="utf-8")
        elif each.name != "__pycache__":
            yield from _files(each, folder / each.name)
