"""Gives a model its images: runs the vision tower on each one once, and builds the arguments of a pass from that.

Given pixels, a model encodes an image for every sequence that has it, and needs all of that image's tokens. Here it
gets the tower's output for each image token instead, so a pass may hold any part of an image, any number of times.

Tensor suffixes: B sequence, T token, A axis of a position, S the two numbers of a source (see `locate`).
"""

import copy
import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rljob.episodes import PlacedImage
from rljob.images import Image
from rljob.models import structure
from rljob.models.image_processor import ImageProcessor, sample_image

# transformers' output of `get_image_features`, with only the tensors that have one row for each image token.
Features = Any
Sources = NDArray[np.int64]
NO_IMAGE = -1
# The host memory for the features of recent images.
CACHE_BYTES = 512 * 2**20


class ImageReader:
    """Builds the image arguments of one model, or of one backbone. It keeps features while the tower is frozen."""

    def __init__(self, model: Any, processor: ImageProcessor) -> None:
        self.processor = processor
        self._trunk = structure.backbone(model)
        towers = structure.image_tower_prefixes(model)
        named = model.named_parameters()
        self.trains_tower = any(parameter.requires_grad for name, parameter in named if name.startswith(towers))
        self.has_position_axes = hasattr(self._trunk, "get_rope_index")
        """Whether the model numbers an image's tokens by row and column, as Qwen's M-RoPE does."""
        self.agree_on_calls: Callable[[int], int] | None = None
        """If set, takes the number of images that a pass must encode, and returns how often to run the tower.

        Ranks that shard or train the tower must all run it equally often. A small picture fills the spare calls.
        """
        self._cache: OrderedDict[Image, Features] = OrderedDict()
        self._cached_bytes = 0
        self._no_features: Features | None = None
        """Features of no token, for a pass without images that must still take the model's path for images."""
        self._strays: tuple[Tensor, Tensor] | None = None
        """For the coming pass, masks of the image tokens that belong to no image, and of those that do."""
        model.get_input_embeddings().register_forward_pre_hook(self._restore_strays)

    def forget(self) -> None:
        """Drops all features. Call it when the tower's weights have been replaced."""
        self._cache.clear()
        self._cached_bytes = 0

    def locate(self, tokens_T: NDArray[Any], placed_images: Sequence[PlacedImage], images: list[Image]) -> Sources:
        """Returns each token's *source*: its image's index in `images`, and its own among that image's tokens.

        Any other token has `NO_IMAGE` twice. `images` is extended with those that it lacks.
        """
        sources_TS = np.full((len(tokens_T), 2), NO_IMAGE)
        for placed in placed_images:
            if placed.image not in images:
                images.append(placed.image)
            own = placed.start + np.flatnonzero(tokens_T[placed.start : placed.end] == self.processor.token_id)
            sources_TS[own, 0] = images.index(placed.image)
            sources_TS[own, 1] = np.arange(len(own))
        return sources_TS

    def arguments(self, input_BT: Tensor, sources_BTS: Sources, images: Sequence[Image]) -> dict[str, Any]:
        """Returns the model's `input_ids`, and the features of the images in them. Call it just before the pass."""
        is_image_BT = sources_BTS[..., 0] != NO_IMAGE
        image_indices, offsets = sources_BTS[is_image_BT].T
        used, ranks = np.unique(image_indices, return_inverse=True)
        features = self._features_of([images[index] for index in used], input_BT.device)
        self._strays = None
        if not features:
            return {"input_ids": input_BT}
        starts = np.cumsum([0, *map(_token_count, features)])
        rows = torch.from_numpy(starts[ranks] + offsets).to(input_BT.device)
        selected = _map_tensors(lambda *tensors: torch.cat(tensors)[rows], *features)
        # The model would take a sampled image token for part of an image, so only its embedding layer gets to see it.
        in_image_BT = torch.from_numpy(is_image_BT).to(input_BT.device)
        self._strays = ((input_BT == self.processor.token_id) & ~in_image_BT, in_image_BT)
        stand_in = structure.size(self._trunk.config, "pad_token_id") or 0
        return {"input_ids": input_BT.masked_fill(self._strays[0], stand_in), "mm_encoder_outputs": {"image": selected}}

    def token_types(self, sources_BTS: Sources, device: torch.device) -> dict[str, Tensor]:
        """Returns the argument that marks the image tokens, if the model has one. Some build their masks from it."""
        is_image_BT = torch.from_numpy(sources_BTS[..., 0] != NO_IMAGE)
        name = self.processor.token_type_name
        return {name: is_image_BT.to(device, torch.long)} if name and is_image_BT.any() else {}

    def positions(self, tokens_T: NDArray[Any], sources_TS: Sources, placed: Sequence[PlacedImage]) -> NDArray[Any]:
        """Returns a sequence's positions, with the axes T and A. The model must have `has_position_axes`."""
        layouts = [self.processor.layout(one.image.size).grids for one in placed]
        grids = {name: torch.cat([layout[name] for layout in layouts]) for name in (layouts[0] if layouts else ())}
        input_BT = torch.tensor(tokens_T, dtype=torch.long)[None]
        types_BT = torch.from_numpy(sources_TS[:, 0] != NO_IMAGE).long()[None]
        positions_ABT, _ = self._trunk.get_rope_index(input_ids=input_BT, mm_token_type_ids=types_BT, **grids)
        return np.asarray(positions_ABT[:, 0].T)

    def pixels(self, images: Sequence[Image], device: torch.device) -> dict[str, Tensor]:
        """Returns the processor's arguments for the images, on the device and in the model's precision."""
        return {
            name: value.to(device, self._trunk.dtype if value.is_floating_point() else value.dtype)
            for name, value in self.processor.pixels(images).items()
            if isinstance(value, Tensor)
        }

    def _features_of(self, images: Sequence[Image], device: torch.device) -> list[Features]:
        """Returns the images' features, followed by any that must only be part of the pass's graph."""
        known = {image: _moved(self._cache[image], device) for image in images if image in self._cache}
        for image in known:
            self._cache.move_to_end(image)
        missing = [image for image in images if image not in known]
        calls = len(missing)
        if self.agree_on_calls:
            calls = self.agree_on_calls(max(calls, int(self.trains_tower or self._no_features is None)))
        known |= {image: self._encode(image, device) for image in missing}
        spares = [self._encode(sample_image(0), device) for _ in range(calls - len(missing))]
        features = [known[image] for image in images] + spares
        if self.agree_on_calls and not features:
            return [_moved(self._no_features, device)]
        return features

    def _encode(self, image: Image, device: torch.device) -> Features:
        pixels = self.pixels([image], device)
        accepted = inspect.signature(self._trunk.get_image_features).parameters
        with torch.set_grad_enabled(self.trains_tower and torch.is_grad_enabled()):
            output = self._trunk.get_image_features(
                **{name: value for name, value in pixels.items() if name in accepted}, return_dict=True
            )
        count = self.processor.layout(image.size).image_tokens

        def by_token(tensor: Tensor) -> Tensor | None:
            fits = math.prod(tensor.shape[:-1]) == count
            return tensor.reshape(count, *[1] * (tensor.dim() - 2), -1) if fits else None

        features = _map_tensors(by_token, output)
        if not _tensors(features):
            raise ValueError(f"The vision tower's output for {image} does not fit its {count} image tokens.")
        self._no_features = _map_tensors(lambda tensor: tensor.detach()[:0].to("cpu", copy=True), features)
        if not self.trains_tower and image not in self._cache:
            self._keep(image, _moved(features, torch.device("cpu")))
        return features

    def _keep(self, image: Image, features: Features) -> None:
        self._cache[image] = features
        self._cached_bytes += _byte_count(image, features)
        while self._cached_bytes > CACHE_BYTES:
            self._cached_bytes -= _byte_count(*self._cache.popitem(last=False))

    def _restore_strays(self, _embedding: object, inputs: tuple[Tensor]) -> Tensor | None:
        """Undoes the stand-ins of `arguments`, with the id that the model looks up for any other image token."""
        if self._strays is None or inputs[0].shape != self._strays[0].shape:
            return None
        is_stray_BT, in_image_BT = self._strays
        self._strays = None
        looked_up = inputs[0][in_image_BT][:1]
        return torch.where(is_stray_BT, looked_up if len(looked_up) else self._own_image_token(), inputs[0])

    def _own_image_token(self) -> int:
        """Returns the image token's id, or 0 if it has no embedding. The policy then cannot sample it either."""
        has_embedding = self.processor.token_id < structure.setting(self._trunk.config, "vocab_size")
        return self.processor.token_id if has_embedding else 0


def _map_tensors(function: Callable[..., Tensor | None], *values: Features) -> Features:
    """Applies a function to the tensors in the same place of each value. Anything that it maps to None is dropped."""
    first = values[0]
    if isinstance(first, Tensor):
        return function(*values)
    if isinstance(first, list | tuple):
        items = [_map_tensors(function, *items) for items in zip(*values, strict=True)]
        return None if any(item is None for item in items) else items
    if not isinstance(first, dict):
        return None
    result = copy.copy(first)
    for name in first:
        result[name] = _map_tensors(function, *(value[name] for value in values))
    return result


def _tensors(features: Features) -> list[Tensor]:
    found: list[Tensor] = []
    _map_tensors(found.append, features)
    return found


def _moved(features: Features, device: torch.device) -> Features:
    return _map_tensors(lambda tensor: tensor.to(device), features)


def _token_count(features: Features) -> int:
    return len(_tensors(features)[0])


def _byte_count(image: Image, features: Features) -> int:
    return len(image.data) + sum(tensor.nbytes for tensor in _tensors(features))
