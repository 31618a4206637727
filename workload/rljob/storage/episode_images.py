"""Stores the images of a run's episodes, each once, and reads them back.

An image is the file episodes/images/DIGEST.EXT, which a stored message names in a part of the type `image`. Beside the
images, a list such as train-00000012.txt has those of one episode file, so that pruning need not read episodes.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rljob import images
from rljob.images import BadImage, Image
from rljob_api.base import Json

FOLDER = "episodes/images"
# A smaller image counts as this large towards the limit on episode files, which so bounds the number of files too.
MIN_COUNTED_BYTES = 32 * 2**10
_IMAGE_PATH = re.compile(rf"{FOLDER}/(?P<digest>[0-9a-f]{{64}})\.(png|jpeg|webp|gif|bmp|tiff)")


def path_of(image: Image) -> str:
    """Returns the path of an image's file in the run folder."""
    return f"{FOLDER}/{image.digest}.{image.media_type.removeprefix('image/')}"


def list_path(episode_file: str) -> str:
    """Returns the path of the list of an episode file's images."""
    return f"{FOLDER}/{episode_file.removesuffix('.jsonl')}.txt"


def is_list_path(path: str) -> bool:
    return re.fullmatch(rf"{FOLDER}/(train|eval)-\d+\.txt", path) is not None


def is_image_path(path: object) -> bool:
    return isinstance(path, str) and _IMAGE_PATH.fullmatch(path) is not None


def to_stored(record: Json, files: dict[str, bytes]) -> Json:
    """Returns an episode's record with each image replaced by its path, and adds the images to `files` by path."""

    def stored_part(part: Json) -> Json:
        if part["type"] != "image":
            return part
        image = part["image"]
        files[path_of(image)] = image.data
        return {"type": "image", "file": path_of(image), "width": image.width, "height": image.height}

    return record | {"messages": _map_parts(record["messages"], stored_part)} if "messages" in record else record


def paths_in(messages: Iterable[Json]) -> list[str]:
    """Returns the paths of the images in stored messages, in order."""
    parts = (part for message in messages for part in images.parts_of(message.get("content")))
    return [part["file"] for part in parts if is_image_path(part.get("file"))]


def read_image(read_file: Callable[[str], bytes], path: Any) -> Image:
    """Returns a stored image, given `RunFolder.content`. Raises `BadImage` if it is missing or damaged."""
    match = _IMAGE_PATH.fullmatch(str(path))
    if not match:
        raise BadImage(f"is not in {FOLDER}")
    try:
        data = read_file(path)
    except FileNotFoundError:
        raise BadImage(f"is missing from the run's folder, as {path}") from None
    if hashlib.sha256(data).hexdigest() != match["digest"]:
        raise BadImage(f"is damaged, as {path}")
    return Image.from_bytes(data)


def load_messages(read_file: Callable[[str], bytes], messages: Sequence[Json]) -> list[Json]:
    """Returns stored messages with their images, as the model read them. Raises `BadImage`."""

    def loaded_part(part: Json) -> Json:
        return images.image_part(read_image(read_file, part.get("file"))) if part["type"] == "image" else part

    return _map_parts(messages, loaded_part)


def _map_parts(messages: Sequence[Json], convert: Callable[[Json], Json]) -> list[Json]:
    return [
        message | {"content": [convert(part) for part in message["content"]]}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]


class ImageLedger:
    """Knows which images a run folder has, and which episode files show each.

    Args:
        sizes: The size of each stored image, by its path.
        listed: The names of the episode files that have a list of images.
        read_lists: Returns the content of files in the run folder. It is called only once something is to be pruned,
            because a long run has thousands of lists.
    """

    def __init__(
        self, sizes: Mapping[str, int], listed: Iterable[str], read_lists: Callable[[list[str]], Iterable[bytes]]
    ) -> None:
        self._sizes = {path: max(size, MIN_COUNTED_BYTES) for path, size in sizes.items()}
        self.total_bytes = sum(self._sizes.values())
        self._unread = set(listed)
        self._read_lists = read_lists
        self._paths_by_file: dict[str, list[str]] = {}
        self._uses: Counter[str] = Counter()

    def add(self, episode_file: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
        """Records the images of an episode file. Returns what is to be written: the new ones, and their list."""
        self._unread.discard(episode_file)
        self._uses.subtract(self._paths_by_file.pop(episode_file, ()))
        if not files:
            return {}
        self._record(episode_file, list(files))
        new_files = {path: data for path, data in files.items() if path not in self._sizes}
        for path, data in new_files.items():
            self._sizes[path] = max(len(data), MIN_COUNTED_BYTES)
            self.total_bytes += self._sizes[path]
        return new_files | {list_path(episode_file): "".join(f"{path}\n" for path in files).encode()}

    def drop_unused(self) -> list[str]:
        """Forgets the images that no episode file shows, such as those of repeated steps, and returns their paths."""
        names = sorted(self._unread)
        for name, content in zip(names, self._read_lists([list_path(name) for name in names]), strict=True):
            self._record(name, content.decode(errors="replace").split())
        self._unread.clear()
        return self._drop(list(self._sizes))

    def release(self, episode_file: str) -> list[str]:
        """Forgets an episode file, after `drop_unused`. Returns the paths of its list and of the images only it had."""
        paths = self._paths_by_file.pop(episode_file, [])
        self._uses.subtract(paths)
        return [list_path(episode_file), *self._drop(paths)] if paths else []

    def _record(self, episode_file: str, paths: list[str]) -> None:
        self._paths_by_file[episode_file] = paths
        self._uses.update(paths)

    def _drop(self, paths: Iterable[str]) -> list[str]:
        unused = [path for path in paths if self._uses[path] <= 0 and path in self._sizes]
        for path in unused:
            self.total_bytes -= self._sizes.pop(path)
            del self._uses[path]
        return unused
