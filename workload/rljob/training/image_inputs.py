"""The image arguments of a trainer's pass, for rows that may be packed, share prefixes, and be split between ranks.

Tensor suffixes: T token of the packed sequence, A axis of a position, S the two numbers of `ImageReader.locate`.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from rljob.episodes import Row
from rljob.images import Image
from rljob.models.files import ModelFiles
from rljob.models.image_processor import ImageProcessor
from rljob.models.image_reader import NO_IMAGE, ImageReader
from rljob.training.image_attention import ImageBlocks
from rljob.training.prefix_tree import PrefixTree

# Returns this rank's part of the packed sequence's values, given those and the value to pad them with.
OwnSlice = Callable[[NDArray[Any], int], Tensor]


class ImageInputs:
    """Gives one network the images of its rows."""

    def __init__(self, model: Any, files: ModelFiles, device: torch.device, is_sharded: bool) -> None:
        """`is_sharded` means that the ranks gather each weight together, as under ZeRO-3."""
        self.reader = ImageReader(model, ImageProcessor(files.without_weights(), files.trust_remote_code))
        self.bidirectional_layers: frozenset[int] = frozenset()
        """The layers in which an image's tokens also attend to its later ones. The rehearsal finds them."""
        self._device = device
        self._passes_pixels = False
        if is_sharded or self.reader.trains_tower:
            self.reader.agree_on_calls = self._largest_on_any_rank

    @contextlib.contextmanager
    def as_pixels(self) -> Iterator[None]:
        """Leaves everything to the model's own code within the context. All ranks must get the same single row."""
        self._passes_pixels = True
        try:
            yield
        finally:
            self._passes_pixels = False

    def arguments(self, rows: Sequence[Row], tree: PrefixTree, is_packed: bool, own_slice: OwnSlice) -> dict[str, Any]:
        """Returns the arguments that the images add to a pass over the tree, or change in it. Collective."""
        reader = self.reader
        images: list[Image] = []
        row_sources = [reader.locate(row.input_T, row.images, images) for row in rows]
        sources_TS = _packed(row_sources, tree)
        arguments: dict[str, Any] = {} if is_packed else reader.token_types(sources_TS[None], self._device)
        if self._passes_pixels:
            return arguments | reader.pixels([placed.image for placed in rows[0].images], self._device)

        input_T = own_slice(tree.tokens_T, 0).to(self._device, torch.long)
        arguments |= reader.arguments(input_T[None], own_slice(sources_TS, NO_IMAGE).numpy()[None], images)
        if images and reader.has_position_axes:
            positions = [
                reader.positions(row.input_T, sources, row.images)
                for row, sources in zip(rows, row_sources, strict=True)
            ]
            arguments["position_ids"] = own_slice(_packed(positions, tree), 0).T[:, None].to(self._device)
        if images and self.bidirectional_layers:
            is_image = [sources[:, 0] != NO_IMAGE for sources in row_sources]
            arguments["image_blocks"] = ImageBlocks.of(tree, is_image, self.bidirectional_layers)
        return arguments

    def _largest_on_any_rank(self, count: int) -> int:
        largest = torch.tensor(count, device=self._device)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return int(largest)


def _packed(values_by_row: Sequence[NDArray[Any]], tree: PrefixTree) -> NDArray[Any]:
    """Returns the values of the tokens that each row adds to the tree."""
    return np.concatenate([values[-added:] for values, added in zip(values_by_row, tree.added, strict=True)])
