"""Keeps the images of tasks out of memory until a task is drawn."""

import functools
import hashlib
import json
import os
import tempfile
from typing import IO, Any

from rljob.images import MAX_BYTES, Image
from rljob_api.base import Json
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

# The key of the object that stands for an image. No data file can forge it, as it is drawn anew in each process.
_IMAGE_KEY = f"image-{os.urandom(8).hex()}"
# The number of latest images that are recognised when they come again, as for several questions about one picture.
REMEMBERED_IMAGES = 4096


class ImageSpool:
    """Serialises JSON values that hold images. An image stays in its own local file, or goes to a temporary one."""

    def __init__(self) -> None:
        self._offsets: dict[str, int] = {}
        """The position of each of the latest images in the temporary file, by digest."""

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def dumps(self, value: Any) -> bytes:
        return json.dumps(value, default=self._set_aside).encode()

    def loads(self, data: bytes) -> Any:
        """Reverses `dumps`. Raises a `Failure` if an image's file is no longer what it was."""
        if _IMAGE_KEY.encode() not in data:
            return json.loads(data)
        read = functools.cache(self._read)
        return json.loads(data, object_hook=lambda node: read(*node[_IMAGE_KEY]) if _IMAGE_KEY in node else node)

    def _set_aside(self, image: Image) -> Json:
        location = image.path or self._store(image)
        return {_IMAGE_KEY: [location, len(image.data), image.digest, image.media_type, *image.size]}

    def _store(self, image: Image) -> int:
        if image.digest not in self._offsets:
            if len(self._offsets) == REMEMBERED_IMAGES:
                del self._offsets[next(iter(self._offsets))]
            self._offsets[image.digest] = self._file.tell()
            self._file.write(image.data)
            self._file.flush()
        return self._offsets[image.digest]

    def _read(self, location: str | int, size: int, digest: str, media_type: str, width: int, height: int) -> Image:
        if isinstance(location, int):
            return Image(digest, os.pread(self._file.fileno(), size, location), media_type, width, height)
        try:
            with open(location, "rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            message = f"The image {location} can no longer be read: {error.strerror}."
            raise Failure(Reason.DATA_UNREACHABLE, message, final=False) from None
        if hashlib.sha256(data).hexdigest() != digest:
            raise Failure(Reason.INPUT_CHANGED, f"The image {location} has changed since the run read its data.")
        return Image(digest, data, media_type, width, height, location)
