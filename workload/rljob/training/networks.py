"""The policy and the critic, as torch modules that map rows to values for each sampled token.

Tensor suffixes: T token of a row or packed sequence, N sampled token, H hidden size, V vocabulary.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rljob.algorithms.distribution import Distribution
from rljob.episodes import Row
from rljob.models import linear_attention, structure
from rljob.training import attention
from rljob.training.chunked_head import ChunkedHead, TokenScorer
from rljob.training.image_inputs import ImageInputs
from rljob.training.kernels import attention as attention_kernels
from rljob.training.kernels import layers
from rljob.training.kernels.base import Kernel
from rljob.training.kernels.head import FusedHead
from rljob.training.prefix_tree import PrefixTree
from rljob.training.routing_replay import OWN_CHOICE, RoutingReplay, pack_experts
from rljob.training.sequence_parallel import SequenceGroup


class Network(nn.Module):
    """Base class of `Policy` and `Critic`. `forward(rows)` returns a matrix indexed by sampled token and column."""

    def __init__(self, model: Any, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self.device = device
        self.unpacked_attention: str = model.config.get_text_config()._attn_implementation
        """transformers' name for the attention code that runs while rows are not packed. `pack` applies a change."""
        self.has_linear_attention = linear_attention.is_used_by(model)
        self.packs_rows = False
        """Whether a pass may hold several rows, packed into one sequence."""
        self.shares_prefixes = False
        """Whether prefixes that packed rows have in common are computed only once."""
        self.sequence_group: SequenceGroup | None = None
        """The ranks that must all be given the same rows. They share the work if rows are packed."""
        self.candidate_kernels: list[Kernel] = [*layers.find(model), *attention_kernels.find(model.config, device)]
        """The fused kernels that this network may be able to use."""
        self.kernels: list[Kernel] = []
        """The fused kernels in use."""
        self.routing_replay: RoutingReplay | None = None
        """If set, tokens go to the experts in `Row.experts_TLK`."""
        self.images: ImageInputs | None = None
        """Set if the model has been loaded with its vision tower, and can take rows with images."""

    @property
    def saved_module(self) -> nn.Module:
        """The module whose parameter names are the keys in a checkpoint."""
        return self

    @property
    def active_sequence_group(self) -> SequenceGroup | None:
        """`sequence_group` while its ranks each compute one slice of a pass, or None if this rank computes it all."""
        return self.sequence_group if self.packs_rows else None

    def pack(self, enabled: bool, share: bool = False) -> None:
        """Turns the packing of rows on or off. `share` also turns on prefix sharing, which requires packing."""
        self.packs_rows = enabled
        self.shares_prefixes = enabled and share
        implementation = attention.IMPLEMENTATION_NAME if enabled else self.unpacked_attention
        self.model.config.get_text_config()._attn_implementation = implementation

    def use_kernels(self, kernels: list[Kernel]) -> None:
        """Turns on those of `candidate_kernels`, and turns off any others."""
        for kernel in self.kernels:
            kernel.enable(False)
        for kernel in kernels:
            kernel.enable(True)
        self.kernels = kernels

    @contextlib.contextmanager
    def unoptimized(self, eager: bool) -> Iterator[None]:
        """Runs the model's plain code on one row at a time. With `eager`, that includes its reference attention."""
        packs_rows, shares_prefixes, unpacked_attention = self.packs_rows, self.shares_prefixes, self.unpacked_attention
        if eager:
            self.unpacked_attention = "eager"
        kernels = self.kernels
        self.pack(enabled=False)
        self.use_kernels([])
        try:
            with linear_attention.without_kernels() if eager else contextlib.nullcontext():
                yield
        finally:
            self.unpacked_attention = unpacked_attention
            self.pack(packs_rows, shares_prefixes)
            self.use_kernels(kernels)

    def recompute_activations(self) -> None:
        """Turns on gradient checkpointing.

        transformers' own switch works only in training mode, which would also turn on dropout.
        """
        for layer in self.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)

    def forward(self, rows: Sequence[Row]) -> Tensor:
        inputs, positions_N, targets_N = self._inputs(rows)

        def evaluate(positions: Tensor, targets: Tensor) -> Tensor:
            return self._evaluate(inputs, positions.to(self.device), targets.to(self.device))

        if self.active_sequence_group:
            return self.active_sequence_group.evaluate(evaluate, inputs["input_ids"].shape[1], positions_N, targets_N)
        return evaluate(positions_N, targets_N)

    def _evaluate(self, inputs: dict[str, Any], positions_N: Tensor, targets_N: Tensor) -> Tensor:
        """Runs the model, and returns the output for those positions of its input."""
        raise NotImplementedError

    def _own_slice(self, values_T: NDArray[Any], fill: int = 0) -> Tensor:
        """Returns the part of the packed sequence's values that this rank computes, on the CPU."""
        whole_T = torch.from_numpy(values_T)
        return self.active_sequence_group.slice(whole_T, fill) if self.active_sequence_group else whole_T

    def _inputs(self, rows: Sequence[Row]) -> tuple[dict[str, Any], Tensor, Tensor]:
        """Returns the model's keyword arguments, the positions that predict a sampled token, and those tokens.

        The latter two are for the whole packed sequence, and on the CPU.
        """
        assert self.packs_rows or len(rows) == 1
        assert self.images or not any(row.images for row in rows)
        tree = PrefixTree.of([row.input_T for row in rows], self.shares_prefixes, [row.prefix_keys_T for row in rows])
        if self.routing_replay:
            experts_TLK = pack_experts(rows, tree)
            self.routing_replay.start_pass(None if experts_TLK is None else self._own_slice(experts_TLK, OWN_CHOICE))
        tokens_T = self._own_slice(tree.tokens_T).to(self.device, torch.long)
        inputs: dict[str, Any] = {"input_ids": tokens_T[None], "use_cache": False}
        if self.active_sequence_group:
            inputs["sequence_group"] = self.active_sequence_group
        if self.packs_rows:
            inputs["position_ids"] = self._own_slice(tree.positions_T).to(self.device)[None]
            may_use_cudnn = any(isinstance(kernel, attention_kernels.LongRowAttention) for kernel in self.kernels)
            inputs["bounds"] = attention.RowBounds.of(tree, self.device, may_use_cudnn)
            if self.has_linear_attention:
                inputs["cu_seq_lens_q"] = inputs["bounds"].query_starts
        if self.images:
            inputs |= self.images.arguments(rows, tree, self.packs_rows, self._own_slice)
        positions_N = _concatenate([path[row.sampled_T[1:]] for row, path in zip(rows, tree.paths, strict=True)])
        targets_N = _concatenate([row.tokens_T[row.sampled_T] for row in rows])
        return inputs, positions_N, targets_N


class Policy(Network):
    """The language model. Column 0 is each token's log-probability, and column 1 the entropy of its distribution.

    The entropy carries a gradient only if `entropy_gradient` is set.
    """

    def __init__(self, model: Any, device: torch.device, distribution: Distribution, entropy_gradient: bool) -> None:
        super().__init__(model, device)
        self._scorer = TokenScorer(distribution, entropy_gradient)
        self.chunks_logits = type(model.get_output_embeddings()) is nn.Linear and structure.has_separate_backbone(model)
        """Whether logits are computed in chunks. That bypasses anything that the model does around its output head."""
        if self.chunks_logits:
            head = ChunkedHead(model.get_output_embeddings())
            model.set_output_embeddings(head)
            self.candidate_kernels.append(FusedHead(head, self._scorer))

    @property
    def saved_module(self) -> nn.Module:
        model: nn.Module = self.model
        return model

    @contextlib.contextmanager
    def scoring_with(self, distribution: Distribution) -> Iterator[None]:
        """Scores tokens under another distribution than the job's, within the context."""
        original = self._scorer
        self._scorer = dataclasses.replace(original, distribution=distribution)
        try:
            yield
        finally:
            self._scorer = original

    def _evaluate(self, inputs: dict[str, Any], positions_N: Tensor, targets_N: Tensor) -> Tensor:
        head = self.model.get_output_embeddings()
        if self.chunks_logits:
            scores: Tensor = head(structure.backbone(self.model)(**inputs)[0][0, positions_N], targets_N, self._scorer)
            return scores
        # The hook limits the head's input to the positions whose logits are needed.
        with head.register_forward_pre_hook(lambda _, head_inputs: head_inputs[0][:, positions_N]):
            return self._scorer(self.model(**inputs).logits[0], targets_N)


class Critic(Network):
    """A language model's backbone with a value head. Its one column is the value of the state before each token."""

    def __init__(self, backbone: Any, device: torch.device, hidden_size: int) -> None:
        super().__init__(backbone, device)
        self.head = nn.Linear(hidden_size, 1, dtype=backbone.dtype)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def _evaluate(self, inputs: dict[str, Any], positions_N: Tensor, targets_N: Tensor) -> Tensor:
        values: Tensor = self.head(self.model(**inputs)[0][0, positions_N])
        return values.float()


def _concatenate(arrays: Sequence[Any]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays)).long()
