"""Feature extractors, which turn a batch of raw observations into one feature vector for each."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor, nn

from rljob.gym import spaces
from rljob.usercode import config_check
from rljob.usercode.user_object import Misuse, import_object
from rljob_api import redaction
from rljob_api.spec import NetworkSpec

# Normalized observations are clipped to this many standard deviations.
MAX_DEVIATIONS = 10.0
# An image that is taller or wider than this is first reduced by a patch embedding.
MAX_IMAGE_SIZE = 128
IMAGE_FEATURES = 256


class RunningMeanStd(nn.Module):
    """Normalizes its input by a running mean and variance.

    The statistics are buffers, so they are saved and sent to the runners together with the weights.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: Sequence[int] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(tuple(shape), dtype=torch.float64))
        self.register_buffer("variance", torch.ones(tuple(shape), dtype=torch.float64))

    def add(self, batch: Tensor) -> None:
        """Merges a batch into the statistics, by the method of Chan, Golub and LeVeque (1979)."""
        batch = batch.double()
        self.count += len(batch)
        weight = len(batch) / self.count
        shift = batch.mean(0) - self.mean
        self.variance.lerp_(batch.var(0, correction=0), weight).add_(shift**2 * weight * (1 - weight))
        self.mean += shift * weight

    def forward(self, batch: Tensor) -> Tensor:
        normalized = (batch.double() - self.mean) * (self.variance + 1e-8).rsqrt()
        return normalized.clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS).float()


class OneHotEncoder(nn.Module):
    """Concatenates a one-hot vector for each discrete value. Value i has `counts[i]` options, from `starts[i]` up."""

    offsets: Tensor

    def __init__(self, counts: Sequence[int], starts: Sequence[int]) -> None:
        super().__init__()
        self._width = sum(counts)
        self.register_buffer("offsets", torch.tensor(np.cumsum([0, *counts[:-1]]) - starts), persistent=False)

    def forward(self, batch: Tensor) -> Tensor:
        indices = batch.reshape(batch.shape[0], -1).long() + self.offsets
        return torch.zeros(batch.shape[0], self._width, device=batch.device).scatter(1, indices, 1.0)


class FlattenEncoder(nn.Module):
    """Uses an observation's own numbers as its features."""

    def forward(self, batch: Tensor) -> Tensor:
        return batch.reshape(batch.shape[0], -1).float()


class ImageEncoder(nn.Module):
    """A convolutional network for images of any size.

    A large image first goes through a patch embedding. Each further convolution halves the image, until it is at most
    8 pixels on each side. There are always at least two convolutions.
    """

    def __init__(self, space: gym.Box) -> None:
        super().__init__()
        # Every image is viewed as a stack of frames, with the channels either before or after the height and width.
        self._shape = (1,) * (4 - len(space.shape)) + space.shape
        self._channels_last = self._shape[3] <= self._shape[1]
        if self._channels_last:
            frames, height, width, frame_channels = self._shape
        else:
            frames, frame_channels, height, width = self._shape
        channels = frames * frame_channels
        self._scale = 1 / (spaces.max_magnitude(space) or 1)

        layers: list[nn.Module] = []
        convolutions = 0
        patch = (math.ceil(height / MAX_IMAGE_SIZE), math.ceil(width / MAX_IMAGE_SIZE))
        if max(patch) > 1:
            padding = ((-height % patch[0] + 1) // 2, (-width % patch[1] + 1) // 2)
            layers += [nn.Conv2d(channels, 16, kernel_size=patch, stride=patch, padding=padding), nn.ReLU()]
            convolutions += 1
            channels = 16
            height = (height + 2 * padding[0]) // patch[0]
            width = (width + 2 * padding[1]) // patch[1]
        while convolutions < 2 or max(height, width) > 8:
            stride = 2 if max(height, width) > 8 else 1
            out_channels = min(16 * 2**convolutions, 64)
            layers += [nn.Conv2d(channels, out_channels, kernel_size=3, stride=stride, padding=1), nn.ReLU()]
            convolutions += 1
            channels = out_channels
            height = math.ceil(height / stride)
            width = math.ceil(width / stride)
        layers += [nn.Flatten(), nn.Linear(channels * height * width, IMAGE_FEATURES), nn.ReLU()]
        self.layers = nn.Sequential(*layers)
        init_orthogonal(self.layers)

    def forward(self, batch: Tensor) -> Tensor:
        batch = batch.reshape(batch.shape[0], *self._shape).to(torch.float32, copy=True).mul_(self._scale)
        if self._channels_last:
            batch = batch.permute(0, 1, 4, 2, 3)
        features: Tensor = self.layers(batch.flatten(1, 2))
        return features


class FeatureExtractor(nn.Module):
    """Normalizes observations, and encodes them with the user's module or a built-in encoder for each leaf.

    A batch is a list with one tensor for each leaf of the space. The submodules' names are keys in stored weights.
    """

    def __init__(self, space: spaces.Space, network: NetworkSpec) -> None:
        super().__init__()
        self._space = space
        leaves = spaces.leaves(space)
        self.moments = nn.ModuleDict(
            {
                str(index): RunningMeanStd(leaf.shape)
                for index, leaf in enumerate(leaves)
                if network.normalize_observations
                and isinstance(leaf, gym.Box)
                and not (spaces.is_image(leaf) and spaces.max_magnitude(leaf))
            }
        )
        """The normalizer of each Box, by its index among the leaves. A bounded image is scaled instead."""
        self.own = _build_user_module(network, space) if network.class_ else None
        """The user's module from spec.network.class, which replaces `parts`."""
        self.parts = nn.ModuleList([] if network.class_ else map(_default_encoder, leaves))

    def observe(self, batch: Sequence[Tensor]) -> None:
        """Updates the normalizers' running statistics."""
        for index, moments in self.moments.items():
            assert isinstance(moments, RunningMeanStd)
            moments.add(batch[int(index)])

    def forward(self, batch: Sequence[Tensor]) -> Tensor:
        batch = list(batch)
        for index, moments in self.moments.items():
            batch[int(index)] = moments(batch[int(index)])
        if self.own is None:
            encoded: list[Tensor] = [encoder(leaf) for encoder, leaf in zip(self.parts, batch, strict=True)]
            return torch.cat(encoded, 1) if len(encoded) > 1 else encoded[0]
        features = self.own(spaces.unflatten(self._space, iter(batch)))
        if not isinstance(features, Tensor) or features.ndim != 2 or features.shape[0] != batch[0].shape[0]:
            raise Misuse("must return a tensor with one row of features for each observation")
        return features.float()


def init_orthogonal(layers: nn.Module, gain: float = math.sqrt(2)) -> None:
    """Gives each linear or convolutional layer with a bias orthogonal weights and a bias of zero."""
    for layer in layers.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)


def _default_encoder(leaf: spaces.Leaf) -> nn.Module:
    if isinstance(leaf, gym.Discrete):
        return OneHotEncoder([int(leaf.n)], [int(leaf.start)])
    if isinstance(leaf, gym.MultiDiscrete):
        return OneHotEncoder(leaf.nvec.ravel().tolist(), leaf.start.ravel().tolist())
    return ImageEncoder(leaf) if isinstance(leaf, gym.Box) and spaces.is_image(leaf) else FlattenEncoder()


def _build_user_module(network: NetworkSpec, space: spaces.Space) -> nn.Module:
    factory = import_object(network.class_ or "")
    config = redaction.resolve_config(network.config)
    module = factory(
        observation_space=space, **config_check.to_keyword_arguments(factory, config, ["observation_space"])
    )
    if not isinstance(module, nn.Module):
        raise Misuse("is not a torch.nn.Module")
    return module
