"""The images of tasks that have only a Dockerfile. `rljob tasks build` notes their names in each task's folder."""

import hashlib
from pathlib import Path
from typing import Literal

from rljob.envs.agent.task import BadTask, files_under
from rljob_api.base import Record
from rljob_api.spec.agents import Image

NOTE = "rljob-images.json"


class Built(Record):
    image: Image
    digest: str
    """Of the folder that it was built from."""


class Note(Record):
    version: Literal[1] = 1
    images: dict[str, Built]
    """By that folder's name."""


def digest_of(context: Path) -> str:
    digest = hashlib.sha256()
    for name, path in sorted(files_under(context).items()):
        with path.open("rb") as file:
            digest.update(name.encode(errors="replace") + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def noted(task: Path) -> dict[str, Built]:
    try:
        return Note.model_validate_json((task / NOTE).read_bytes()).images if (task / NOTE).exists() else {}
    except ValueError:
        raise BadTask(f"has a file {NOTE} that is damaged, or of a later release. Remove it, and build again") from None


def built_from(task: Path, context: str) -> str | None:
    """None if there is no Dockerfile."""
    if not (task / context / "Dockerfile").exists():
        return None
    if (built := noted(task).get(context)) and built.digest == digest_of(task / context):
        return built.image
    problem = f"has changed in {context}/ since its image was built" if built else f"has only {context}/Dockerfile"
    raise BadTask(f"{problem}. Build and name its image with: rljob tasks build")
