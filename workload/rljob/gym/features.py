"""From a batch of observations, as they are stored, to one vector of features for each."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor, nn

from rljob.gym import spaces
from rljob.usercode import config_check
from rljob.usercode.process import Misuse, find
from rljob_api import redaction
from rljob_api.spec import NetworkSpec

MOST_DEVIATIONS = 10.0
WIDEST_IMAGE, IMAGE_FEATURES = 128, 256


class Moments(nn.Module):
    """A running mean and variance. As buffers they are saved, and sent to the runners, together with the weights."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: Sequence[int] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(tuple(shape), dtype=torch.float64))
        self.register_buffer("variance", torch.ones(tuple(shape), dtype=torch.float64))

    def add(self, batch: Tensor) -> None:
        """Chan, Golub and LeVeque (1979)."""
        batch = batch.double()
        self.count += len(batch)
        share, shift = len(batch) / self.count, batch.mean(0) - self.mean
        self.variance.lerp_(batch.var(0, correction=0), share).add_(shift**2 * share * (1 - share))
        self.mean += shift * share

    def forward(self, batch: Tensor) -> Tensor:
        return (
            ((batch.double() - self.mean) * (self.variance + 1e-8).rsqrt())
            .clamp(-MOST_DEVIATIONS, MOST_DEVIATIONS)
            .float()
        )


class OneHot(nn.Module):
    offsets: Tensor

    def __init__(self, counts: Sequence[int], starts: Sequence[int]) -> None:
        super().__init__()
        self._width = sum(counts)
        self.register_buffer("offsets", torch.tensor(np.cumsum([0, *counts[:-1]]) - starts), persistent=False)

    def forward(self, batch: Tensor) -> Tensor:
        places = batch.reshape(batch.shape[0], -1).long() + self.offsets
        return torch.zeros(batch.shape[0], self._width, device=batch.device).scatter(1, places, 1.0)


class Numbers(nn.Module):
    def forward(self, batch: Tensor) -> Tensor:
        return batch.reshape(batch.shape[0], -1).float()


class Image(nn.Module):
    """A large image is first cut into patches. Then each layer halves it, until it is at most 8 wide."""

    def __init__(self, space: gym.Box) -> None:
        super().__init__()
        # A stack of frames, each with its channels first or last.
        self._shape = shape = (1,) * (4 - len(space.shape)) + space.shape
        self._channels_last = shape[3] <= shape[1]
        channels, *size = (
            (shape[0] * shape[3], *shape[1:3]) if self._channels_last else (shape[0] * shape[1], *shape[2:])
        )
        self._scale = 1 / (spaces.magnitude(space) or 1)
        layers: list[nn.Module] = []
        if max(patch := (math.ceil(size[0] / WIDEST_IMAGE), math.ceil(size[1] / WIDEST_IMAGE))) > 1:
            margin = tuple((-side % each + 1) // 2 for side, each in zip(size, patch, strict=True))
            layers += [nn.Conv2d(channels, channels := 16, patch, patch, (margin[0], margin[1])), nn.ReLU()]
            size = [(side + 2 * extra) // each for side, each, extra in zip(size, patch, margin, strict=True)]
        while len(layers) < 4 or max(size) > 8:
            stride = 2 if max(size) > 8 else 1
            layers += [nn.Conv2d(channels, channels := min(16 << len(layers) // 2, 64), 3, stride, 1), nn.ReLU()]
            size = [math.ceil(side / stride) for side in size]
        self.layers = nn.Sequential(
            *layers, nn.Flatten(), nn.Linear(channels * math.prod(size), IMAGE_FEATURES), nn.ReLU()
        )
        initialise(self.layers)

    def forward(self, batch: Tensor) -> Tensor:
        batch = batch.reshape(batch.shape[0], *self._shape).to(torch.float32, copy=True).mul_(self._scale)
        features: Tensor = self.layers((batch.permute(0, 1, 4, 2, 3) if self._channels_last else batch).flatten(1, 2))
        return features


class Features(nn.Module):
    def __init__(self, space: spaces.Space, network: NetworkSpec) -> None:
        super().__init__()
        self._space, leaves = space, spaces.leaves(space)
        self.moments = nn.ModuleDict(
            {
                str(place): Moments(leaf.shape)
                for place, leaf in enumerate(leaves)
                if network.normalize_observations
                and isinstance(leaf, gym.Box)
                and not (spaces.is_image(leaf) and spaces.magnitude(leaf))
            }
        )
        self.own = _users(network, space) if network.class_ else None
        self.parts = nn.ModuleList([] if network.class_ else map(_encoder, leaves))

    def observe(self, batch: Sequence[Tensor]) -> None:
        for place, moments in self.moments.items():
            assert isinstance(moments, Moments)
            moments.add(batch[int(place)])

    def forward(self, batch: Sequence[Tensor]) -> Tensor:
        batch = list(batch)
        for place, moments in self.moments.items():
            batch[int(place)] = moments(batch[int(place)])
        if self.own is None:
            parts: list[Tensor] = [part(each) for part, each in zip(self.parts, batch, strict=True)]
            return torch.cat(parts, 1) if parts[1:] else parts[0]
        features = self.own(spaces.unflatten(self._space, iter(batch)))
        if not isinstance(features, Tensor) or features.ndim != 2 or features.shape[0] != batch[0].shape[0]:
            raise Misuse("must return a tensor with one row of features for each observation")
        return features.float()


def initialise(layers: nn.Module, gain: float = math.sqrt(2)) -> None:
    for layer in layers.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)


def _encoder(leaf: spaces.Leaf) -> nn.Module:
    if isinstance(leaf, gym.Discrete):
        return OneHot([int(leaf.n)], [int(leaf.start)])
    if isinstance(leaf, gym.MultiDiscrete):
        return OneHot(leaf.nvec.ravel().tolist(), leaf.start.ravel().tolist())
    return Image(leaf) if isinstance(leaf, gym.Box) and spaces.is_image(leaf) else Numbers()


def _users(network: NetworkSpec, space: spaces.Space) -> nn.Module:
    kind = find(network.class_ or "")
    config = redaction.revealed(network.config)
    module = kind(observation_space=space, **config_check.keywords(kind, config, ["observation_space"]))
    if not isinstance(module, nn.Module):
        raise Misuse("is not a torch.nn.Module")
    return module
