"""The policy and the critic, as modules that take rows and give a number or two for each sampled token."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rljob.algorithms.distribution import Distribution, entropy
from rljob.episodes import Row
from rljob.models.head import logits
from rljob.training import attention
from rljob.training.prefix_tree import PrefixTree

# How many logits exist at a time, by the kind of device.
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**27}
Score = Callable[[Tensor, Tensor], Tensor]


class Network(nn.Module):
    """Gives a matrix with a line for each sampled token of the rows, in their order."""

    def __init__(self, model: Any, device: torch.device) -> None:
        super().__init__()
        self.model, self.device = model, device
        self._own_attention = model.config.get_text_config()._attn_implementation
        self.packs = False
        """Whether a pass may hold several rows."""
        self.shares = False
        """Whether those have what they begin with in common computed once."""

    @property
    def saved(self) -> Any:
        """The module whose parameters' names stand in a checkpoint."""
        return self

    def pack(self, on: bool, share: bool = False) -> None:
        self.packs, self.shares = on, on and share
        self.model.config.get_text_config()._attn_implementation = attention.NAME if on else self._own_attention

    def recompute_activations(self) -> None:
        # transformers does this only in training mode, which would turn dropout on.
        for layer in self.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)

    def _inputs(self, rows: Sequence[Row]) -> tuple[dict[str, Any], Tensor, Tensor]:
        """The model's arguments, the positions that a sampled token follows, and those tokens."""
        assert self.packs or len(rows) == 1
        joined = functools.partial(_joined, device=self.device)
        tree = PrefixTree.of([row.read_T for row in rows], self.shares)
        inputs: dict[str, Any] = {"input_ids": joined([tree.tokens_T])[None], "use_cache": False}
        if self.packs:
            inputs["position_ids"] = joined([tree.positions_T])[None]
            inputs["bounds"] = attention.Bounds.of(tree, self.device)
        positions_N = joined([path[row.sampled_T[1:]] for row, path in zip(rows, tree.paths, strict=True)])
        return inputs, positions_N, joined([row.tokens_T[row.sampled_T] for row in rows])


class Policy(Network):
    """Its columns are the token's log-probability, and the entropy of the distribution that it came from."""

    def __init__(self, model: Any, device: torch.device, distribution: Distribution, entropy_gradient: bool) -> None:
        super().__init__(model, device)
        self._distribution, self._entropy_gradient = distribution, entropy_gradient
        self.chunks = type(model.get_output_embeddings()) is nn.Linear
        """Whether logits are made a few at a time. That passes over whatever the model does around its head."""
        if self.chunks:
            model.set_output_embeddings(ChunkedHead(model.get_output_embeddings()))

    @property
    def saved(self) -> Any:
        return self.model

    def forward(self, rows: Sequence[Row]) -> Tensor:
        inputs, positions_N, targets_N = self._inputs(rows)
        head = self.model.get_output_embeddings()
        if self.chunks:
            scores: Tensor = head(self.model.base_model(**inputs)[0][0, positions_N], targets_N, self._score)
            return scores
        with head.register_forward_pre_hook(lambda _, given: given[0][:, positions_N]):
            return self._score(self.model(**inputs).logits[0], targets_N)

    def _score(self, logits_NV: Tensor, targets_N: Tensor) -> Tensor:
        log_p_NV = self._distribution.log_probabilities(logits_NV, targets_N)
        # In this order, as the backward pass computes a chunk again only as far as the last thing with a gradient.
        log_p_N = log_p_NV.gather(-1, targets_N[:, None])[:, 0]
        return torch.stack([log_p_N, entropy(log_p_NV if self._entropy_gradient else log_p_NV.detach())], dim=1)


class ChunkedHead(nn.Module):
    """All chunks lie within one call, so ZeRO-3 gathers the weight once, however many chunks each rank has."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias, self._vocabulary = head.weight, head.bias, head.out_features

    def forward(self, hidden_NH: Tensor, targets_N: Tensor | None = None, score: Score | None = None) -> Tensor:
        if score is None or targets_N is None:
            return logits(hidden_NH, self.weight, self.bias)

        def scored(hidden: Tensor, targets: Tensor) -> Tensor:
            return score(logits(hidden, self.weight, self.bias), targets)

        size = max(1, CHUNK_LOGITS[hidden_NH.device.type] // self._vocabulary)
        *earlier, last = zip(hidden_NH.split(size), targets_N.split(size), strict=True)
        # The last chunk's gradient is taken first, so keeping its logits until then costs nothing.
        return torch.cat([*(checkpoint(scored, *chunk, use_reentrant=False) for chunk in earlier), scored(*last)])


class Critic(Network):
    """A model without its output head. The one column is the value of the state before the token."""

    def __init__(self, backbone: Any, device: torch.device, width: int) -> None:
        super().__init__(backbone, device)
        self.head = nn.Linear(width, 1, dtype=backbone.dtype)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, rows: Sequence[Row]) -> Tensor:
        inputs, positions_N, _ = self._inputs(rows)
        values: Tensor = self.head(self.model(**inputs)[0][0, positions_N])
        return values.float()


def _joined(arrays: Sequence[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays)).to(device, torch.long)
