"""Routing replay: the policy's routers send each token to the experts that the engine sent it to.

Array suffixes: T token of a row or packed sequence, L layer, K chosen expert.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from rljob.episodes import Row
from rljob.models.routers import Routers
from rljob.training.prefix_tree import PrefixTree

# In place of a token's experts, this leaves the choice to the trainer's router.
OWN_CHOICE = -1


def pack_experts(rows: Sequence[Row], tree: PrefixTree) -> NDArray[np.int16] | None:
    """Returns the experts of each token of the packed sequence, with the axes T, L, K. None if no row has any."""
    known = next((row.experts[0] for row in rows if row.experts), None)
    if known is None:
        return None
    experts_TLK = np.full((len(tree.tokens_T), *known.shape[1:]), OWN_CHOICE, np.int16)
    for row, path, added in zip(rows, tree.paths, tree.added, strict=True):
        if row.experts:
            experts_TLK[path[-added:]] = np.concatenate(row.experts)[-added:]
    return experts_TLK


class RoutingReplay:
    """Overrides a network's routers, and counts how often they would have chosen other experts."""

    def __init__(self, routers: Routers, device: torch.device) -> None:
        self._routers = routers
        self._device = device
        self._counted_layers: set[int] = set()
        self._choices = torch.zeros((), dtype=torch.long, device=device)
        self._differing_choices = torch.zeros_like(self._choices)

    def start_pass(self, experts_TLK: Tensor | None) -> None:
        """Sets the experts for the next forward pass. They stay set for its backward pass, which may recompute it."""
        self._routers.override = None
        self._counted_layers.clear()
        if experts_TLK is not None:
            self._experts_TLK = experts_TLK.to(self._device)
            self._routers.override = self._replay

    def reset_mismatch(self) -> None:
        self._differing_choices.zero_()
        self._choices.zero_()

    def mismatch(self) -> float | None:
        """Returns the share of the replayed choices since the last reset that the routers would not have made.

        Returns None if none was replayed. This is collective.
        """
        counts = torch.stack([self._differing_choices, self._choices])
        dist.all_reduce(counts)
        differing, total = counts.tolist()
        return differing / total if total else None

    def _replay(self, layer: int, own_TK: Tensor) -> Tensor:
        engine_TK = self._experts_TLK[:, layer].long()
        is_known_TK = engine_TK != OWN_CHOICE
        if layer not in self._counted_layers:
            self._counted_layers.add(layer)
            is_own_TK = (engine_TK[:, :, None] == own_TK[:, None, :]).any(-1)
            self._differing_choices += (is_known_TK & ~is_own_TK).sum()
            self._choices += is_known_TK.sum()
        return torch.where(is_known_TK, engine_TK, own_TK)
