"""The transformers engine's arguments for a batch of left-padded prompts with images.

Tensor suffixes: B sequence in the batch, T token, A axis of a position, S the two numbers of `ImageReader.locate`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rljob.episodes import ModelInput
from rljob.images import Image
from rljob.models.image_reader import NO_IMAGE, ImageReader


def prompt_arguments(reader: ImageReader, prompts: Sequence[ModelInput], input_BT: Tensor) -> dict[str, Any]:
    """Returns the arguments that images add to the pass that reads the prompts, or change in it."""
    images: list[Image] = []
    sources_BTS = np.full((*input_BT.shape, 2), NO_IMAGE)
    positions_by_prompt = []
    for sources_TS, prompt in zip(sources_BTS, prompts, strict=True):
        tokens_T = np.array(prompt.tokens)
        sources_TS[-len(prompt) :] = reader.locate(tokens_T, prompt.images, images)
        if reader.has_position_axes:
            positions_TA = reader.positions(tokens_T, sources_TS[-len(prompt) :], prompt.images)
            positions_by_prompt.append(np.pad(positions_TA, ((len(sources_TS) - len(prompt), 0), (0, 0))))
    arguments = reader.arguments(input_BT, sources_BTS, images) | reader.token_types(sources_BTS, input_BT.device)
    if positions_by_prompt:
        positions_BTA = torch.from_numpy(np.stack(positions_by_prompt))
        arguments["position_ids"] = positions_BTA.permute(2, 0, 1).to(input_BT.device)
    return arguments


def next_positions(position_ids: Tensor) -> Tensor:
    """Returns the position of each sequence's next token, with the axes B and T. An image may have taken up fewer."""
    positions_BT = position_ids.amax(0) if position_ids.dim() == 3 else position_ids
    return positions_BT.amax(-1, keepdim=True) + 1
