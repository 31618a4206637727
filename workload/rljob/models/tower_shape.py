"""Reads the dimensions of a model's vision tower, for estimating its memory."""

from dataclasses import dataclass
from typing import Any

import PIL.Image

from rljob.models import structure
from rljob.models.image_processor import SAMPLE_SIZE, ImageProcessor

COLOUR_CHANNELS = 3


@dataclass(frozen=True)
class TowerShape:
    """A vision tower's dimensions. A width counts the elements for one patch in one layer."""

    parameters: int
    is_trained: bool
    layers: int
    width: int
    inner_width: int
    patches_per_token: float
    """The number of the tower's patches that become one image token."""
    largest_image_tokens: int
    """The number of tokens of the largest image that the processor makes, and that fits in the context."""
    is_bidirectional: bool
    """Whether an image's tokens also attend to its later ones in the language model, as far as the config shows."""
    allows_critic: bool
    """Whether the model's class for images has a backbone, on which a critic can be built."""

    @property
    def encoding_elements(self) -> float:
        """The size of one layer's activations for the largest image. Images are encoded one at a time."""
        return self._layer_width * self.patches_per_token * self.largest_image_tokens

    def kept_elements(self, tokens: float, recomputes: bool) -> float:
        """Returns the size of what a trained tower keeps for the backward pass, if that many tokens are images."""
        return self.layers * (self.width if recomputes else self._layer_width) * self.patches_per_token * tokens

    @property
    def _layer_width(self) -> int:
        """The elements that a layer saves for each patch: in its norms and attention, and its feed-forward network."""
        return 10 * self.width + 3 * self.inner_width


def tower_shape_of(model: Any, processor: ImageProcessor, max_length: int) -> TowerShape:
    """Returns the tower's dimensions, for a model on the meta device."""
    config = getattr(model.config, "vision_config", None)

    def dimension(*names: str, default: int) -> int:
        return next((value for name in names if isinstance(value := getattr(config, name, None), int)), default)

    towers = structure.image_tower_prefixes(model)
    parameters = [parameter for name, parameter in model.named_parameters() if name.startswith(towers)]
    width = dimension("embed_dim", "hidden_size", default=1024)
    patch_values = (
        COLOUR_CHANNELS * dimension("patch_size", default=14) ** 2 * dimension("temporal_patch_size", default=1)
    )
    sample_values = processor.process([PIL.Image.new("RGB", SAMPLE_SIZE)])["pixel_values"].numel()
    largest = processor.largest_size(max_length)
    marks_by_type = processor.token_type_name == "token_type_ids"
    return TowerShape(
        parameters=sum(parameter.numel() for parameter in parameters),
        is_trained=any(parameter.requires_grad for parameter in parameters),
        layers=dimension("depth", "num_hidden_layers", default=1),
        width=width,
        inner_width=dimension("intermediate_size", default=4 * width),
        patches_per_token=sample_values / patch_values / processor.layout(SAMPLE_SIZE).image_tokens,
        largest_image_tokens=processor.count_tokens(largest) if largest else 0,
        is_bidirectional=marks_by_type or structure.setting(model.config, "use_bidirectional_attention") == "vision",
        allows_critic=structure.has_separate_backbone(model),
    )
