"""Keeps a run's own copy of the conversations that it took from another run's episodes.

The other run may go on, be pruned or be deleted, and in a cluster only the first preflight can read it.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator

from rljob.storage import episode_images
from rljob.storage.backend import split_lines
from rljob.storage.folder import RunFolder
from rljob.storage.layout import IMITATED_FOLDER
from rljob_api.base import Json
from rljob_api.spec import StoredEpisodesSpec


def file_name(settings: StoredEpisodesSpec) -> str:
    """Returns the name of the copy. It differs for other settings, so that a corrected job selects again."""
    digest = hashlib.sha256(json.dumps(settings.to_json(), sort_keys=True).encode()).hexdigest()[:16]
    return f"{digest}.jsonl"


def exists(folder: RunFolder, settings: StoredEpisodesSpec) -> bool:
    return file_name(settings) in folder.names(IMITATED_FOLDER)


def write(folder: RunFolder, settings: StoredEpisodesSpec, conversations: Callable[[], Iterable[Json]]) -> None:
    """Writes records with `messages`, and their images. The file appears only once it is whole."""
    written_images: set[str] = set()

    def lines() -> Iterator[bytes]:
        for conversation in conversations():
            images: dict[str, bytes] = {}
            line = json.dumps(episode_images.to_stored(conversation, images))
            for path in images.keys() - written_images:
                folder.backend.write(f"{IMITATED_FOLDER}/{path}", [images[path]])
                written_images.add(path)
            yield f"{line}\n".encode()

    folder.with_retries(lambda: folder.backend.write(f"{IMITATED_FOLDER}/{file_name(settings)}", lines()))


def read(folder: RunFolder, settings: StoredEpisodesSpec) -> Iterator[Json]:
    """Yields the records that `write` was given. Raises `BadImage`."""

    def read_image(path: str) -> bytes:
        return folder.content(f"{IMITATED_FOLDER}/{path}")

    for line in split_lines(folder.backend.read(f"{IMITATED_FOLDER}/{file_name(settings)}")):
        conversation = json.loads(line)
        yield conversation | {"messages": episode_images.load_messages(read_image, conversation["messages"])}
