"""Loads the images of a data file's rows, and puts them in their places in each row's messages.

Messages are first built as text, in which an image is written as its `repr`, or as a placeholder for the next image of
the row's column. Templates and the checks of columns so need to know nothing of images.
"""

import copy
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from rljob import images
from rljob.envs.dataset import image_cells, image_files, tables
from rljob.envs.dataset.columns import names_in_template
from rljob.envs.dataset.read_options import MAX_ROW_SIZE
from rljob.envs.dataset.row_values import BadRow, find_column
from rljob.envs.dataset.sources import DataFile
from rljob.images import PLACEHOLDER, BadImage, Image
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import DatasetSpec

# The number of rows whose images are loaded at the same time, which hides a bucket's latency.
CONCURRENT_ROWS = 16
ROLES_WITH_IMAGES = ("user", "tool")


@dataclass
class ImageRow:
    """A row together with its images."""

    row: Json
    """The row, with an `Image` in the place of each embedded one."""
    columns: dict[str, list[Image]] = field(default_factory=dict)
    """The images of each column that the model is to see."""
    loaded: list[Image] = field(default_factory=list)
    """All images for the model: those of `columns`, and those inside the row's messages."""
    counts_placeholders: bool = False
    """Whether the row could have images. Otherwise `PLACEHOLDER` is ordinary text."""

    @property
    def for_template(self) -> Json:
        """The row with the images of `columns` in the place of their paths too, so that a template can place them."""
        if not self.columns:
            return self.row
        return self.row | {
            name: found[0] if len(found) == 1 and not isinstance(self.row[name], list) else found
            for name, found in self.columns.items()
        }

    def to_text(self) -> str:
        """Returns a text that changes with any cell, and with the content of any image, for fingerprints."""
        return json.dumps([self.row, *self.loaded] if self.loaded else self.row, sort_keys=True, default=repr)

    def place(self, messages: Sequence[Json], examples: int = 0) -> list[Json]:
        """Returns messages of text with the images put in. Raises `BadRow` if they do not match the placeholders.

        Without any placeholder, the column's images go before the first user's message that follows the few-shot
        `examples`, as in TRL.
        """
        if not self.counts_placeholders:
            return list(messages)
        texts = [message["content"] for message in messages]
        own = [index for index, message in enumerate(messages) if message["role"] in ROLES_WITH_IMAGES][examples:]
        for name, found in self.columns.items():
            if (number := image_cells.column_number(name)) is not None:  # MMMU writes <image 1> for image_1.
                texts = [text.replace(f"<image {number}>", "".join(map(repr, found))) for text in texts]
        column_images = (image for found in self.columns.values() for image in found)
        unplaced = [repr(image) for image in column_images if not any(repr(image) in text for text in texts)]
        placeholders = sum(texts[index].count(PLACEHOLDER) for index in own)
        if placeholders and placeholders != len(unplaced):
            raise BadRow(
                f"has {_count(placeholders, 'placeholder')} such as {PLACEHOLDER} in its user's and tools' messages, "
                f"and {_count(len(unplaced), 'image')} for them. Give it one for each"
            )
        if placeholders:
            remaining = iter(unplaced)
            for index in own:
                texts[index] = re.sub(PLACEHOLDER, lambda _: next(remaining), texts[index])
        elif unplaced:
            first = next(index for index in own if messages[index]["role"] == "user")
            texts[first] = "".join(unplaced) + texts[first]
        placed = [
            message | {"content": images.insert_images(text, self.loaded)}
            for message, text in zip(messages, texts, strict=True)
        ]
        for message in placed:
            if message["role"] not in ROLES_WITH_IMAGES and images.images_of([message]):
                raise BadRow(f"has an image in a message of the role {message['role']}. Move it to a user's message")
        return placed


class ImageRowReader:
    """Adds their images to the rows of one data file.

    Args:
        field: The dataset's path in the spec, for messages.
        sees_images: Whether the model can be shown images. Otherwise a row that has any for it is refused.
    """

    def __init__(
        self, dataset: DatasetSpec, field: str, file: DataFile, sees_images: bool, notice: Callable[[str], None]
    ) -> None:
        self._dataset = dataset
        self._field = field
        self._file = file
        self._sees_images = sees_images
        self._notice = notice
        self._ignored = set(dataset.ignore_columns or ())

    def read(self, rows: Iterable[Json]) -> Iterator[ImageRow]:
        """Yields the rows in order. Raises a `Refusal` that names the first row with an image that cannot be used."""
        pending: deque[tuple[int, Future[ImageRow]]] = deque()
        pool = ThreadPoolExecutor(CONCURRENT_ROWS, "images")
        try:
            for number, row in enumerate(rows, 1):
                if number == 1:
                    self._check_first_row(row)
                if pending or self._may_have_images(row):
                    pending.append((number, pool.submit(self._load, row)))
                else:
                    yield ImageRow(row)
                if len(pending) > CONCURRENT_ROWS:
                    yield self._result(*pending.popleft())
            while pending:
                yield self._result(*pending.popleft())
        finally:
            pool.shutdown(cancel_futures=True)

    def _result(self, number: int, future: Future[ImageRow]) -> ImageRow:
        try:
            return future.result()
        except BadRow as error:
            raise Refusal(Reason.INVALID_DATA, f"{self._file.name}, row {number} {error}.") from None

    def _check_first_row(self, row: Json) -> None:
        configured = self._dataset.image_column
        if configured and not any(image_cells.is_configured(name, configured) for name in row):
            raise Refusal(
                Reason.INVALID_DATA,
                f"{self._file.name}, row 1 has no column {configured!r}, which {self._field}.imageColumn names. "
                f"Its columns are: {', '.join(row)}.",
            )
        named = [name for name, cell in row.items() if name not in self._ignored and image_cells.names_image(cell)]
        if named and self._sees_images and not self._may_have_images(row):
            self._notice(
                f"{self._file.name}: the column {named[0]!r} names an image, which the model does not see. "
                f"To show it, set {self._field}.imageColumn."
            )

    def _may_have_images(self, row: Json) -> bool:
        if isinstance(row, tables.BinaryRow) or self._dataset.image_column:
            return True
        return any(
            image_cells.may_be_image_column(name, cell) or image_cells.messages_with_media(cell)
            for name, cell in row.items()
        )

    def _load(self, row: Json) -> ImageRow:
        result = ImageRow(copy.copy(row))
        columns = self._shown_columns(row)
        has_image_column = any(image_cells.has_image_name(name) and name not in self._ignored for name in row)
        result.counts_placeholders = self._sees_images and bool(
            has_image_column or columns or self._dataset.image_column
        )
        for name, cell in row.items():
            if name in columns:
                continue
            if name not in self._ignored and (messages := image_cells.messages_with_media(cell)):
                result.row[name] = [self._as_text_message(message, name, result) for message in messages]
            elif image_cells.holds_image(cell):
                result.row[name] = self._withheld_cell(name, cell)
        for name in columns:
            entries = image_cells.entries(row[name])
            result.columns[name] = [self._load_image(entry, name, result) for entry in entries]
            if entries and all(map(image_cells.is_embedded, entries)):
                result.row[name] = result.for_template[name]
        if isinstance(row, tables.BinaryRow):
            result.row = tables.bytes_as_text(result.row)
        return result

    def _shown_columns(self, row: Json) -> list[str]:
        dataset = self._dataset
        excluded = self._ignored | {
            find_column(row, name) or "" for name in (dataset.prompt_column, dataset.answer_column) if name
        }
        # A template may show an image's name, or a column that only happens to be called so, as text.
        for name in row.keys() & names_in_template(dataset.prompt_template or ""):
            if not (image_cells.holds_image(row[name]) or (self._sees_images and image_cells.names_image(row[name]))):
                excluded.add(name)
        columns = image_cells.image_columns(row, dataset.image_column, excluded, self._field)
        # A column of file names is no reason to refuse data for a model that reads only text.
        is_certain = dataset.image_column or any(map(image_cells.has_image_name, columns))
        return columns if is_certain or self._sees_images else []

    def _as_text_message(self, message: Json, column: str, result: ImageRow) -> Json:
        """Returns a message in which each image part has become a text part."""
        if not isinstance(message.get("content"), list):
            return message
        parts = []
        for part in message["content"]:
            if image_cells.is_image_part(part):
                self._require_sight(column)
                result.counts_placeholders = True
                has_image = image_cells.reference_in(part) is not None
                part = images.text_part(repr(self._load_image(part, column, result)) if has_image else PLACEHOLDER)
            elif isinstance(part, dict) and (medium := re.search("video|audio", str(part.get("type")))):
                raise BadRow(f"has {medium[0]} in the column {column!r}. Only text and images are supported")
            parts.append(part)
        return message | {"content": parts}

    def _withheld_cell(self, column: str, cell: Any) -> Any:
        """Returns a cell of embedded images that only reward functions get. Raises `BadRow` if that may be unmeant."""
        dataset = self._dataset
        if not (column in self._ignored or dataset.image_column or column == dataset.answer_column):
            raise BadRow(
                f"has an image in the column {column!r}, which the model would not see. Name the column in "
                f"{self._field}.imageColumn, or list it in ignoreColumns"
            )
        if not any(reward.function for reward in dataset.rewards):
            return None
        withheld = ImageRow({})
        try:
            loaded = [self._read_entry(entry, column, withheld) for entry in image_cells.entries(cell)]
        except BadRow:
            if column not in self._ignored:
                raise
            return None
        return loaded if isinstance(cell, list) else loaded[0]

    def _require_sight(self, column: str) -> None:
        if not self._sees_images:
            raise BadRow(
                f"has an image in the column {column!r}, which the model would not see, because it reads only text. "
                f"Choose a model that reads images. To train without a column, list it in {self._field}.ignoreColumns"
            )

    def _load_image(self, entry: Any, column: str, result: ImageRow) -> Image:
        self._require_sight(column)
        return self._read_entry(entry, column, result)

    def _read_entry(self, entry: Any, column: str, result: ImageRow) -> Image:
        """Loads one image, and adds it to `result.loaded`."""
        reference = image_cells.reference_in(entry)
        if reference is None:
            raise BadRow(
                f"has {entry!r:.80} in the column {column!r}, which is neither an image nor the path of one. "
                f"If the column has no images, list it in {self._field}.ignoreColumns"
            )
        try:
            result.loaded.append(image_files.load(reference, self._file))
        except BadImage as error:
            raise BadRow(f"has an image in the column {column!r} that {error}") from None
        if len(result.loaded) > images.MAX_IMAGES_PER_PROMPT:
            raise BadRow(f"has more images than the limit of {images.MAX_IMAGES_PER_PROMPT}")
        if sum(len(image.data) for image in result.loaded) > MAX_ROW_SIZE:
            raise BadRow(f"has more than {MAX_ROW_SIZE // 2**20} MiB of images. Scale them down")
        return result.loaded[-1]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
