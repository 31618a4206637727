"""Finds the images that a dataset's row holds or names, without reading any of them."""

import functools
import re
from collections.abc import Collection, Iterator
from typing import Any

from rljob import images
from rljob.envs.dataset.row_values import BadRow, normalise_name, parse_embedded_objects
from rljob.rewards import cells
from rljob_api.base import Json

# An image file's bytes, or text: the same as a data URL or in base64, a path, or a URL.
Reference = bytes | str
# Matches the normalised name of a column of images, such as images, image1, decodedimage or imageurl.
_IMAGE_COLUMN = re.compile(
    r"(?:decoded)?(?:image|img|picture)s?(?:(?P<number>\d+)|(?:url|path|file|name|byte|data)s?|base64)?"
)
# The columns in which `datasets` lists the files of an image folder. Other data has such columns too.
_IMAGE_FOLDER_COLUMNS = ("filename", "filenames")
_IMAGE_SUFFIX = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?)\Z", re.IGNORECASE)
# The keys under which `datasets`, verl, transformers and OpenAI put an image, with its content before its name.
_REFERENCE_KEYS = ("bytes", "base64", "image", "image_url", "url", "path")
_IMAGE_PART_TYPES = ("image", "image_url", "input_image")


def reference_in(value: Any) -> Reference | None:
    """Returns the image that a value or a content part holds or names, or None if it has none."""
    if isinstance(value, dict):
        return next((found for key in _REFERENCE_KEYS if (found := reference_in(value.get(key)))), None)
    return value if isinstance(value, bytes | str) and value.strip() else None


def entries(cell: Any) -> list[Any]:
    """Returns the entries of a cell that has one image or a list of them, leaving out those that are empty."""
    parsed = cells.parse_structured(cell)
    return [entry for entry in (parsed if isinstance(parsed, list) else [parsed]) if not _is_blank(entry)]


def is_embedded(entry: Any) -> bool:
    """Whether an entry is an image itself, and not the name of one."""
    return images.looks_like_image(reference_in(entry))


def holds_image(cell: Any) -> bool:
    """Whether a cell's first entry is an embedded image."""
    return is_embedded(_first_entry(cell))


def names_image(cell: Any) -> bool:
    """Whether a cell's first entry is the path or the URL of an image file."""
    reference = reference_in(_first_entry(cell))
    return isinstance(reference, str) and len(reference) < 4096 and _IMAGE_SUFFIX.search(reference) is not None


def column_number(column: str) -> int | None:
    """Returns the number in a name such as image_2."""
    match = _IMAGE_COLUMN.fullmatch(normalise_name(column))
    return int(match["number"]) if match and match["number"] else None


@functools.lru_cache(maxsize=2**16)
def has_image_name(column: str) -> bool:
    return _IMAGE_COLUMN.fullmatch(normalise_name(column)) is not None


def is_configured(column: str, configured: str | None) -> bool:
    """Whether a column is the one that the dataset's `imageColumn` names."""
    return configured is not None and normalise_name(column) == normalise_name(configured)


def may_be_image_column(column: str, cell: Any) -> bool:
    """Whether a column could be among a row's `image_columns`, or has an image that it would be wrong to overlook."""
    is_listed = normalise_name(column) in _IMAGE_FOLDER_COLUMNS and names_image(cell)
    return is_listed or has_image_name(column) or holds_image(cell)


def image_columns(row: Json, configured: str | None, excluded: Collection[str], field: str) -> list[str]:
    """Returns the columns whose images the model is to see, in order. Raises `BadRow` if that is unclear.

    `configured` is the dataset's `imageColumn`, and `field` the dataset's path in the spec.
    """
    if configured:
        return [name for name in row if is_configured(name, configured)]
    columns = [name for name in row if has_image_name(name) and name not in excluded and entries(row[name])]
    # Beside an embedded image, as in MathVista, another column only says where it came from.
    columns = [name for name in columns if holds_image(row[name])] or columns
    if not columns:
        listed = (name for name in row if normalise_name(name) in _IMAGE_FOLDER_COLUMNS and name not in excluded)
        return [name for name in listed if names_image(row[name])]
    if len(columns) > 1 and any(column_number(name) is None for name in columns):
        raise BadRow(
            f"has images in the columns {' and '.join(map(repr, columns))}. "
            f"Name the one that the model is to see in {field}.imageColumn"
        )
    return sorted(columns, key=lambda name: column_number(name) or 0)


def messages_with_media(cell: Any) -> list[Json] | None:
    """Returns a cell's chat messages if any of them has a part that is not text, and otherwise None."""
    if isinstance(cell, str):
        may_have_media = re.match(r"\s*\[", cell) and re.search("image|video|audio", cell)
        cell = parse_embedded_objects(cell) if may_have_media else None
    if not isinstance(cell, list) or not all(isinstance(message, dict) and "role" in message for message in cell):
        return None
    return cell if any(part.get("type") != "text" for part in parts_in(cell)) else None


def parts_in(messages: list[Json]) -> Iterator[Json]:
    contents = (message.get("content") for message in messages)
    return (part for content in contents if isinstance(content, list) for part in content if isinstance(part, dict))


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _IMAGE_PART_TYPES


def _first_entry(cell: Any) -> Any:
    return cell[0] if isinstance(cell, list) and cell else cell


def _is_blank(entry: Any) -> bool:
    if isinstance(entry, dict):
        return all(map(_is_blank, entry.values()))
    is_nan = entry != entry
    return entry is None or is_nan or (isinstance(entry, str | bytes) and not entry.strip())
