"""Builds vLLM's input for a prompt with images, from exactly the prompt's token ids.

vLLM would expand each placeholder itself, and so change sampled tokens that look like one, or that merge with it. It
therefore processes only the images, and its result is given the prompt's own tokens and the images' places in them.
"""

import asyncio
import contextlib
from collections.abc import Collection
from typing import Any

import torch

from rljob.episodes import ModelInput
from rljob.images import Image
from rljob.models.files import ModelFiles
from rljob.models.image_processor import ImageProcessor
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

MAX_REMEMBERED_IMAGES = 4096


class VllmImages:
    """Processes images through vLLM's cache, which sends an image's pixels to vLLM's core once for all requests."""

    def __init__(self, renderer: Any, files: ModelFiles) -> None:
        self._renderer = renderer
        self._processor = ImageProcessor(files.without_weights(), files.trust_remote_code)
        self._cached: set[str] = set()
        """The digests of the images that are probably in that cache, and so need not be decoded."""

    def forget(self) -> None:
        """Records that vLLM has cleared its cache."""
        self._cached.clear()

    async def engine_input(self, prompt: ModelInput) -> Any:
        """Returns what `AsyncLLM.generate` takes. Each result must be given to it, since the core mirrors the cache."""
        from vllm.multimodal.inputs import PlaceholderRange

        images = [placed.image for placed in prompt.images]
        processed = None
        if self._cached:
            with contextlib.suppress(ValueError):  # The cache has dropped one of the images.
                processed = await self._process(images, self._cached)
        processed = processed or await self._process(images, ())
        if len(self._cached) > MAX_REMEMBERED_IMAGES:
            self.forget()
        self._cached.update(image.digest for image in images)

        ranges = []
        for placed, own_range in zip(prompt.images, processed["mm_placeholders"]["image"], strict=True):
            is_image = torch.tensor(prompt.tokens[placed.start : placed.end]) == self._processor.token_id
            ranges.append(PlaceholderRange(placed.start, len(is_image), None if is_image.all() else is_image))
            if own_range.get_num_embeds() != is_image.sum():
                raise Failure(
                    Reason.MODEL_MISMATCH,
                    f"vLLM gives an image of {placed.image.width}x{placed.image.height} pixels "
                    f"{own_range.get_num_embeds()} tokens, and the model's processor {int(is_image.sum())}. "
                    "Set spec.inference.engine to transformers.",
                )
        return processed | {"prompt_token_ids": list(prompt.tokens), "mm_placeholders": {"image": ranges}}

    async def _process(self, images: list[Image], cached: Collection[str]) -> Any:
        from vllm.renderers.params import TokenizeParams

        pictures = [None if image.digest in cached else await asyncio.to_thread(image.to_pil) for image in images]
        builder = self._renderer.get_mm_processor().dummy_inputs
        placeholders = builder.get_dummy_text({"image": len(images)})
        prompt = {
            "prompt_token_ids": self._processor.processor.tokenizer.encode(placeholders, add_special_tokens=False),
            "multi_modal_data": {"image": pictures},
            "multi_modal_uuids": {"image": [image.digest for image in images]},
        }
        [processed] = await self._renderer.render_cmpl_async([prompt], TokenizeParams(max_total_tokens=None))
        return processed
