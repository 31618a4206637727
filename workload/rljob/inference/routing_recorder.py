"""Collects the experts that the transformers engine routes each token of a batch to.

Array suffixes: B sequence in the batch, T token, L layer, K chosen expert.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from rljob.episodes import Experts
from rljob.inference.engine import SampleRequest
from rljob.models.routers import Choice


class RoutingRecorder:
    """Holds the routing of a batch's requests, as far as they ask for it."""

    def __init__(self, requests: Sequence[SampleRequest], layers: Sequence[int]) -> None:
        """`layers` are the numbers of the model's layers that have experts."""
        self._requests = requests
        self._layers = layers
        self._pieces: list[list[Experts]] = [[] for _ in requests]

    def add_pass(self, choices: Mapping[int, Choice], shape_BT: torch.Size, rows_by_request: Mapping[int, int]) -> None:
        """Records a pass over left-padded sequences. A request's first pass reads its prompt, and others one token."""
        wanted = [index for index in rows_by_request if self._requests[index].decoding.returns_experts]
        if not wanted or not choices or len(choices) != len(self._layers):
            return
        first = next(iter(choices.values()))
        expected_shape = (shape_BT.numel(), first.experts_TK.shape[1])
        if any(choice.experts_TK.shape != expected_shape for choice in choices.values()):
            return
        dense_TK = torch.zeros_like(first.experts_TK)
        by_layer = [choices[layer].experts_TK if layer in choices else dense_TK for layer in range(max(choices) + 1)]
        dtype = np.min_scalar_type(first.expert_count - 1)
        experts_BTLK = torch.stack(by_layer, 1).sort().values.unflatten(0, shape_BT).short().cpu().numpy()
        for index in wanted:
            request = self._requests[index]
            experts_TLK = experts_BTLK[rows_by_request[index]]
            if not self._pieces[index]:
                experts_TLK = experts_TLK[-len(request.prompt) :][request.known_experts :]
            self._pieces[index].append(experts_TLK.astype(dtype))

    def experts(self, index: int) -> Experts | None:
        """Returns `Reply.experts_TLK` for the request with that index."""
        return np.concatenate(self._pieces[index]) if self._pieces[index] else None
