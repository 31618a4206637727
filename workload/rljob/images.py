"""Images, and how they stand in chat messages.

A message without images has a string as its `content`. A message with images has a list of parts, as chat templates
expect: `{"type": "text", "text": "..."}` and `{"type": "image", "image": Image}`.

Processes that run users' code import this module, so it imports Pillow only when it reads or writes a picture.
"""

import base64
import binascii
import contextlib
import hashlib
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    import PIL.Image

MAX_BYTES = 20 * 2**20
MAX_PIXELS = 40_000_000
# Qwen's processors refuse a longer strip, and others shrink its short side to nothing.
MAX_ASPECT_RATIO = 200
MAX_IMAGES_PER_PROMPT = 256
# Pillow reads many more formats, some by starting other programs. It is asked for these alone.
MEDIA_TYPES = {
    "PNG": "image/png",
    "JPEG": "image/jpeg",
    "WEBP": "image/webp",
    "GIF": "image/gif",
    "BMP": "image/bmp",
    "TIFF": "image/tiff",
}
# What stands for an image in plain text, as in verl's prompts.
PLACEHOLDER = "<image>"
# Matches the first bytes of a file in each of those formats.
_FILE_START = re.compile(rb"(?s)\x89PNG|\xff\xd8\xff|RIFF....WEBP|GIF8[79]a|BM....\0\0\0\0|II\*\0|MM\0\*")
# Matches the same in base64, for the formats that are sent that way.
_BASE64_START = re.compile(r"(iVBORw0KGgo|/9j/|R0lGOD[dl]h|UklGR.{6}XRUJQ)[A-Za-z0-9+/\s]{32}")

Part = dict[str, Any]
Content = str | list[Part]


class BadImage(ValueError):
    """Raised for an image that cannot be used. The message continues a sentence whose subject is the image."""


@dataclass(frozen=True, repr=False)
class Image:
    """An encoded picture that is known to decode, and to be within the limits. Equality is by digest."""

    digest: str
    """The SHA-256 of `data`, in hexadecimal."""
    data: bytes = field(compare=False)
    media_type: str = field(compare=False)
    width: int = field(compare=False)
    """The width in pixels of what `to_pil` returns, and so after any rotation that the file asks for."""
    height: int = field(compare=False)
    path: str | None = field(default=None, compare=False)
    """The local file that `data` was read from, if any."""

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Reads the bytes of an image file. Raises `BadImage`."""
        check_byte_count(len(data))
        with _opened(data) as picture:
            # Pillow calls a JPEG with several frames, as cameras write them, an MPO.
            media_type = MEDIA_TYPES.get(picture.format or "", "image/jpeg")
            width, height = _checked_jpeg_size(picture) if media_type == "image/jpeg" else _upright(picture).size
        return cls(hashlib.sha256(data).hexdigest(), data, media_type, width, height)

    @classmethod
    def from_pil(cls, picture: "PIL.Image.Image") -> Self:
        """Encodes a picture without loss. Raises `BadImage`."""
        _check_size(*picture.size)
        file = io.BytesIO()
        _to_rgb(_upright(picture)).save(file, "PNG", compress_level=3, exif=b"", icc_profile=None)
        return cls.from_bytes(file.getvalue())

    @classmethod
    def from_data_url(cls, url: str) -> Self:
        """Reads a `data:image/png;base64,...` URL. Raises `BadImage`."""
        return cls.from_bytes(decode_data_url(url))

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    def to_pil(self) -> "PIL.Image.Image":
        """Returns the picture that the model sees: upright, in 8-bit RGB, and on white where it is transparent."""
        with _opened(self.data) as picture:
            return _to_rgb(_upright(picture))

    def to_data_url(self) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(self.data).decode()}"

    def __repr__(self) -> str:
        """Returns a short text that differs between images, so that messages can be hashed or logged as text."""
        return f"<image {self.width}x{self.height} {self.digest}>"


def decode_data_url(url: str) -> bytes:
    """Returns the bytes in a data URL. Raises `BadImage`."""
    header, comma, encoded = url.partition(",")
    if not comma or not header.lower().startswith("data:") or not header.lower().endswith(";base64"):
        raise BadImage("is not a URL of the form data:image/png;base64,...")
    return decode_base64(encoded)


def decode_base64(encoded: str) -> bytes:
    """Returns the bytes of an image file that is written in base64. Raises `BadImage`."""
    encoded = "".join(encoded.split()).rstrip("=")
    check_byte_count(len(encoded) * 3 // 4)
    try:
        return base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except (binascii.Error, ValueError):
        raise BadImage("is not valid base64") from None


def check_byte_count(count: int) -> None:
    """Raises `BadImage` if an image file of that size is too large."""
    if count > MAX_BYTES:
        raise BadImage(f"has {count / 2**20:,.1f} MiB, and the limit is {MAX_BYTES // 2**20} MiB. Scale it down")


def looks_like_image(value: object) -> bool:
    """Whether a value starts as an image file does: as bytes, in base64, or as a data URL."""
    if isinstance(value, bytes):
        return _FILE_START.match(value) is not None
    return isinstance(value, str) and (value.startswith("data:image/") or _BASE64_START.match(value) is not None)


def decode_text(text: str) -> bytes:
    """Returns the bytes of an image file that is written as a data URL, or in plain base64. Raises `BadImage`."""
    return decode_data_url(text) if text[:5].lower() == "data:" else decode_base64(text)


def _check_size(width: int, height: int) -> None:
    if not width or not height:
        raise BadImage("has no pixels")
    if width * height > MAX_PIXELS:
        raise BadImage(f"has {width:,} x {height:,} pixels, and the limit is {MAX_PIXELS:,} in all. Scale it down")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise BadImage(
            f"has {width:,} x {height:,} pixels, and one side may be at most {MAX_ASPECT_RATIO} times the other"
        )


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator["PIL.Image.Image"]:
    """Opens an image file and checks its size. Any failure to decode it, in the caller too, becomes `BadImage`."""
    import PIL.Image

    try:
        with PIL.Image.open(io.BytesIO(data), formats=list(MEDIA_TYPES)) as picture:
            _check_size(*picture.size)
            yield picture
    except BadImage:
        raise
    except PIL.UnidentifiedImageError:
        raise BadImage("is not a PNG, JPEG, WebP, GIF, BMP or TIFF file") from None
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise BadImage(f"has more pixels than the limit of {MAX_PIXELS:,}. Scale it down") from None
    except Exception as error:  # Pillow's decoders raise errors of many types for a damaged file.
        raise BadImage(f"is damaged: {error}") from None


def _upright(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    """Returns a decoded copy of a picture, turned as its EXIF orientation asks."""
    import PIL.ImageOps

    return PIL.ImageOps.exif_transpose(picture)


def _checked_jpeg_size(picture: "PIL.Image.Image") -> tuple[int, int]:
    """Returns a JPEG's upright size. It is decoded at an eighth of that, which is faster and finds the same damage."""
    import PIL.ExifTags

    width, height = picture.size
    picture.draft(None, (1, 1))
    _upright(picture)
    is_sideways = picture.getexif().get(PIL.ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (height, width) if is_sideways else (width, height)


def _to_rgb(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    """Converts a picture to RGB. Pillow alone would drop transparency, and clip 16-bit values to white."""
    import PIL.Image

    if picture.mode.startswith(("I", "F")):
        picture = _to_eight_bits(picture)
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    background = PIL.Image.new("RGBA", picture.size, "white")
    return PIL.Image.alpha_composite(background, picture.convert("RGBA")).convert("RGB")


def _to_eight_bits(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    """Scales a grey picture of wider values. If its mode implies no range, the first usual one that fits is taken."""
    values = picture.convert("F")
    brightest: Any = values.getextrema()[1]
    ranges = {"F": [1, 255, 65535], "I": [255, 65535]}.get(picture.mode, [65535])
    white = next((limit for limit in ranges if brightest <= limit), brightest)
    return values.point(lambda value: value * (255 / white) + 0.5).convert("L")


# Images in messages


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def image_part(image: Image) -> Part:
    return {"type": "image", "image": image}


def join_content(pieces: Iterable[str | Image | Content]) -> Content:
    """Returns the content that has these pieces in order. It is a string unless there is an image among them."""
    parts: list[Part] = []
    for piece in pieces:
        for part in [image_part(piece)] if isinstance(piece, Image) else parts_of(piece):
            if part["type"] == "text" and parts and parts[-1]["type"] == "text":
                parts[-1] = text_part(parts[-1]["text"] + part["text"])
            else:
                parts.append(part)
    return parts if any(part["type"] == "image" for part in parts) else text_of(parts)


def parts_of(content: Content | None) -> list[Part]:
    """Returns a message's content as a list of parts, even if it is a string."""
    if isinstance(content, list):
        return content
    return [text_part(content)] if content else []


def text_of(content: Content | None, placeholder: str = "") -> str:
    """Returns the text of a message's content, with `placeholder` in the place of each image."""
    return "".join(part["text"] if part["type"] == "text" else placeholder for part in parts_of(content))


def images_of(messages: Iterable[Mapping[str, Any]]) -> list[Image]:
    """Returns the images in messages, in order. An image that is shown twice is listed twice."""
    parts = (part for message in messages for part in parts_of(message.get("content")))
    return [part["image"] for part in parts if part["type"] == "image"]


def insert_images(text: str, images: Iterable[Image]) -> Content:
    """Returns the content for a text in which each of `images` may be written as its `repr`.

    Code that builds prompts from templates can so work on text alone.
    """
    by_repr = {repr(image): image for image in images}
    if not by_repr:
        return text
    pieces = re.split(f"({'|'.join(by_repr)})", text)
    return join_content(by_repr.get(piece, piece) for piece in pieces)


def without_images(messages: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Returns the messages with `PLACEHOLDER` in the place of each image, so that every content is a string."""
    return [{**message, "content": text_of(message.get("content"), PLACEHOLDER)} for message in messages]


def map_images(value: Any, convert: Callable[[Image], Any]) -> Any:
    """Returns a copy of nested dicts and lists in which each `Image` is converted."""
    if isinstance(value, Image):
        return convert(value)
    if isinstance(value, dict):
        return {key: map_images(child, convert) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [map_images(child, convert) for child in value]
    return value
