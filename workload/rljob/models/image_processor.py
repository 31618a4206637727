"""A model's own processor, which turns an image into pixel tensors and into the tokens that stand for it."""

import functools
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import transformers
from torch import Tensor
from transformers import AutoConfig

from rljob.images import Image
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

Size = tuple[int, int]
# The width and height of the picture that start-up checks use. They differ, so that swapped axes would show.
SAMPLE_SIZE = (96, 64)
# Processors give their token types one of these names.
TOKEN_TYPE_NAMES = ("mm_token_type_ids", "token_type_ids")
_TEXT_OUTPUTS = ("input_ids", "attention_mask", *TOKEN_TYPE_NAMES)
_CACHED_LAYOUTS = 4096


@dataclass(frozen=True)
class ImageLayout:
    """How an image of some size stands in a prompt."""

    text: str
    """What replaces the chat template's placeholder: the image tokens, and any markup around and between them."""
    ids: tuple[int, ...]
    """The tokens of `text`."""
    image_tokens: int
    """How many of those are the image token, whose embedding the tower replaces."""
    grids: dict[str, Tensor]
    """The processor's outputs from which a model computes the positions of those tokens, if it does."""


class ImageProcessor:
    """Wraps transformers' processor of one model. The constructor refuses a model whose processor does not load."""

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        try:
            # Only this attribute imports the processors, which would slow every job on text.
            self.processor: Any = transformers.AutoProcessor.from_pretrained(
                folder, trust_remote_code=trust_remote_code
            )
            self.token_id: int = config.image_token_id
            """The id of the image token."""
            self.placeholder = str(self.processor.image_token)
            """What the chat template writes for an image."""
            self._layouts: dict[Size, ImageLayout] = {}
            sample = self.process([PIL.Image.new("RGB", SAMPLE_SIZE)])
        except Exception as error:  # Processors raise errors of many types for missing files, packages and settings.
            cause = textwrap.shorten(str(error), 300)
            raise Refusal(
                Reason.INVALID_MODEL, f"spec.model: its processor for images does not work. {cause}"
            ) from None
        self.token_type_name = next((name for name in TOKEN_TYPE_NAMES if name in sample), None)
        """The model's argument that marks the image tokens, if it has one."""

    def process(self, pictures: Sequence[PIL.Image.Image]) -> dict[str, Tensor]:
        """Returns the processor's output for a prompt that consists of the pictures."""
        text = self.placeholder * len(pictures)
        options = {"add_special_tokens": False, "padding": False, "return_tensors": "pt"}
        return dict(self.processor(text=[text], images=[list(pictures)], **options))

    def pixels(self, images: Sequence[Image]) -> dict[str, Tensor]:
        """Returns the model's arguments that describe the images, such as `pixel_values`."""
        outputs = self.process([image.to_pil() for image in images])
        if len(images) == 1 and images[0].size not in self._layouts:
            self._keep_layout(images[0].size, outputs)
        return {name: value for name, value in outputs.items() if name not in _TEXT_OUTPUTS}

    def layout(self, size: Size) -> ImageLayout:
        """Returns the layout of any image of that width and height."""
        return self._layouts.get(size) or self._keep_layout(size, self.process([PIL.Image.new("RGB", size)]))

    def count_tokens(self, size: Size) -> int:
        """Returns the length of `layout(size)`, from the processor's own formula if that is right, as it is quick."""
        if size in self._layouts or self._markup_tokens is None:
            return len(self.layout(size).ids)
        return self._count_by_formula(size) + self._markup_tokens

    def largest_size(self, max_tokens: int) -> Size | None:
        """Returns about the smallest square that takes as many tokens as any within `max_tokens`, or None."""
        sizes = [(side, side) for side in (round(32 * 2 ** (step / 2)) for step in range(15))]
        fitting = [size for size in sizes if self.count_tokens(size) <= max_tokens]
        return max(fitting, key=self.count_tokens, default=None)

    @functools.cached_property
    def _markup_tokens(self) -> int | None:
        """The number of tokens that the processor's formula leaves out, or None if that is not constant."""
        sizes = (SAMPLE_SIZE, (300, 700), (1100, 800))
        try:
            differences = {len(self.layout(size).ids) - self._count_by_formula(size) for size in sizes}
        except Exception:  # The formula is not a public method, and a processor may lack it or fail in it.
            return None
        return differences.pop() if len(differences) == 1 else None

    def _count_by_formula(self, size: Size) -> int:
        width, height = size
        return int(self.processor._get_num_multimodal_tokens(image_sizes=[(height, width)])["num_image_tokens"][0])

    def _keep_layout(self, size: Size, outputs: dict[str, Tensor]) -> ImageLayout:
        ids = outputs["input_ids"][0].tolist()
        text = self.processor.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        grids = {name: value for name, value in outputs.items() if "grid" in name}
        if len(self._layouts) >= _CACHED_LAYOUTS:
            self._layouts.clear()
        layout = self._layouts[size] = ImageLayout(text, tuple(ids), ids.count(self.token_id), grids)
        return layout


def has_vision(config: Any) -> bool:
    """Returns whether transformers has a decoder for this config that reads images in the place of some tokens."""
    is_listed = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return is_listed and not config.is_encoder_decoder and getattr(config, "image_token_id", None) is not None


def sample_image(seed: int, size: Size = SAMPLE_SIZE) -> Image:
    """Returns a picture of six blocks of random colours, for checks at start-up."""
    colours = np.random.RandomState(seed).randint(256, size=(2, 3, 3), dtype=np.uint8)
    return Image.from_pil(PIL.Image.fromarray(colours).resize(size, PIL.Image.Resampling.NEAREST))
