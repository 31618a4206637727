"""Turns what a user's environment or tool returns into a message's content, and sends images between processes.

An image is taken only from the value itself. A path or a URL is never opened, because the policy may have chosen it.
"""

import base64
import functools
import sys
from collections.abc import Mapping
from typing import Any

from rljob import images
from rljob.images import BadImage, Content, Image
from rljob.usercode.wire import sanitize_text

# The key of the object that stands for an image in the JSON from `pack`.
_IMAGE_KEY = "rljob.image"


class NotContent(Exception):
    """Raised for a value that is neither text, an image, nor a list of those."""


def to_content(value: Any) -> Content:
    """Converts text, a picture, a content part, or a list of those. Raises `NotContent` or `BadImage`.

    A picture is a PIL image, an array of uint8 with the axes height, width and channel, or an image file's bytes.
    """
    items = value if isinstance(value, list | tuple) else [value]
    if sum(map(has_picture, items)) > images.MAX_IMAGES_PER_PROMPT:
        raise BadImage(f"is one of more than {images.MAX_IMAGES_PER_PROMPT}, which is the limit")
    return images.join_content(map(_to_piece, items))


def has_picture(value: Any) -> bool:
    """Whether `to_content` would find an image in a value."""
    return any(_is_picture(_picture_in(item)) for item in (value if isinstance(value, list | tuple) else [value]))


def is_piece(item: Any) -> bool:
    """Whether a value is text, a picture, or a content part with either."""
    return isinstance(_text_in(item), str) or _is_picture(_picture_in(item))


def _text_in(item: Any) -> Any:
    return item.get("text") if isinstance(item, Mapping) and item.get("type") == "text" else item


def _to_piece(item: Any) -> str | Image:
    if isinstance(text := _text_in(item), str):
        return sanitize_text(text)
    picture = _picture_in(item)
    if not _is_picture(picture):
        raise NotContent
    if isinstance(picture, str):
        return Image.from_bytes(images.decode_text(picture))
    if isinstance(picture, bytes):
        return Image.from_bytes(picture)
    return Image.from_pil(_array_to_pil(picture) if _is_pixel_array(picture) else picture)


def _picture_in(item: Any) -> Any:
    """Returns the picture of an image part in the form of transformers, OpenAI or MCP, or else the item itself."""
    if isinstance(item, str):
        return None  # Text stays text, even if it spells a data URL.
    if not isinstance(item, Mapping) or item.get("type") not in ("image", "image_url"):
        return item
    picture = next((item[key] for key in ("image", "image_url", "url", "data") if item.get(key) is not None), None)
    return picture.get("url") if isinstance(picture, Mapping) else picture


def _is_picture(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    is_pil = pillow is not None and isinstance(value, pillow.Image)
    return is_pil or _is_pixel_array(value) or images.looks_like_image(value)


def _is_pixel_array(value: Any) -> bool:
    shape: Any = getattr(value, "shape", ())
    return str(getattr(value, "dtype", "")) == "uint8" and len(shape) == 3 and shape[2] in (1, 3, 4)


def _array_to_pil(array: Any) -> Any:
    import PIL.Image

    height, width, channels = array.shape
    return PIL.Image.frombytes({1: "L", 3: "RGB", 4: "RGBA"}[channels], (width, height), array.tobytes())


def pack(value: Any) -> dict[str, Any]:
    """Returns JSON for a value that may hold images. Each image is sent once, however often it occurs."""
    files: dict[str, list[Any]] = {}

    def set_aside(image: Image) -> dict[str, str]:
        if image.digest not in files:
            files[image.digest] = [base64.b64encode(image.data).decode(), image.media_type, *image.size]
        return {_IMAGE_KEY: image.digest}

    return {"value": images.map_images(value, set_aside), "images": files}


def unpack(packed: Mapping[str, Any], as_pil: bool = False) -> Any:
    """Reverses `pack`. With `as_pil`, each image becomes the PIL picture that the model sees."""

    @functools.cache
    def load(digest: str) -> Any:
        encoded, *details = packed["images"][digest]
        image = Image(digest, base64.b64decode(encoded), *details)
        return image.to_pil() if as_pil else image

    def restore(value: Any) -> Any:
        if isinstance(value, dict):
            digest = value.get(_IMAGE_KEY)
            if isinstance(digest, str) and digest in packed["images"]:
                return load(digest)
            return {key: restore(child) for key, child in value.items()}
        return [restore(child) for child in value] if isinstance(value, list) else value

    return restore(packed["value"]) if packed["images"] else packed["value"]
