"""Puts images into a prompt's text and tokens.

A chat template writes the same placeholder for every image. A rendered prompt has a *mark* there instead, with the
image's size and digest, so that equal texts mean equal prompts. Tokenising expands each mark as the processor would.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rljob.episodes import PlacedImage
from rljob.images import Image, images_of, join_content, parts_of, text_of, text_part
from rljob.models.escaping import TokenEscaper
from rljob.models.image_processor import ImageProcessor, Size
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

# A Unicode noncharacter, like `escaping.BREAK`, and a word before which a message's own copy can be broken up.
MARK_START = "\ufdd1image"
_MARK = re.compile(rf"{MARK_START} (\d{{1,5}})x(\d{{1,5}}) ([0-9a-f]{{64}})")


class ImagePrompts:
    """Renders and expands the images in one model's prompts."""

    def __init__(self, processor: ImageProcessor) -> None:
        self.processor = processor
        image_token = processor.processor.tokenizer.convert_ids_to_tokens(processor.token_id)
        self.escape = TokenEscaper({processor.placeholder, image_token}).escape
        """Breaks up the tokens that would be taken for an image."""

    def render(self, messages: Sequence[Json], apply_template: Callable[[Sequence[Json]], str]) -> str:
        """Applies a chat template, and replaces its placeholders with marks. Refuses one that drops an image."""
        messages = self.escape(messages)
        try:
            return self._render_as_given(messages, apply_template)
        except Refusal:
            if not images_of(message for message in messages if message["role"] == "tool"):
                raise
        return self._render_as_given(list(_with_tool_images_from_user(messages)), apply_template)

    def expand(self, text: str) -> str:
        """Replaces each mark with the image's tokens, as text."""
        return _MARK.sub(lambda mark: self.processor.layout(_size(mark)).text, text)

    def place(self, text: str, ids: Sequence[int], images: Sequence[Image], offset: int) -> tuple[PlacedImage, ...]:
        """Finds the images that `text` has marks for among its `ids`, which start at position `offset`."""
        by_digest = {image.digest: image for image in images}
        positions = offset + np.flatnonzero(np.equal(ids, self.processor.token_id))
        placed = []
        for mark in _MARK.finditer(text):
            count = self.processor.layout(_size(mark)).image_tokens
            own, positions = np.split(positions, [count])
            placed.append(PlacedImage(by_digest[mark[3]], int(own[0]), int(own[-1]) + 1))
        return tuple(placed)

    def _render_as_given(self, messages: Sequence[Json], apply_template: Callable[[Sequence[Json]], str]) -> str:
        marks = [f"{MARK_START} {image.width}x{image.height} {image.digest}" for image in images_of(messages)]
        first, *others = apply_template(messages).split(self.processor.placeholder)
        if len(others) != len(marks):
            raise Refusal(
                Reason.INVALID_PROMPT,
                f"The chat template writes {self.processor.placeholder} {len(others)} times for {len(marks)} images. "
                "Set spec.model.chatTemplate to one that writes it for each part of the type image.",
            )
        return first + "".join(mark + text for mark, text in zip(marks, others, strict=True))


def split_marks(text: str) -> tuple[str, list[Size]]:
    """Returns a rendered prompt without its marks, and the size of each image."""
    return _MARK.sub("", text), [_size(mark) for mark in _MARK.finditer(text)]


def describe_marks(text: str, count_tokens: Callable[[Size], int]) -> str:
    """Replaces each mark with a few words for a person to read."""
    return _MARK.sub(lambda mark: f"[image of {mark[1]}x{mark[2]} pixels, {count_tokens(_size(mark))} tokens]", text)


def with_parts(message: Json) -> Json:
    """Returns the message with a list of parts as its content, for a template that shows nothing of a string."""
    content = message.get("content")
    return message | {"content": [text_part(content)]} if isinstance(content, str) else message


def _size(mark: re.Match[str]) -> Size:
    return int(mark[1]), int(mark[2])


def _with_tool_images_from_user(messages: Sequence[Json]) -> Iterator[Json]:
    """Moves the images of consecutive tool results into a user message after them. Most templates need that."""
    for role, same_role in itertools.groupby(messages, lambda message: message["role"]):
        run = list(same_role)
        if role != "tool" or not (images := images_of(run)):
            yield from run
            continue
        yield from (message | {"content": text_of(parts_of(message["content"]))} for message in run)
        yield {"role": "user", "content": join_content(images)}
