"""The distribution that tokens are sampled from. The trainer must use the same one as the engine."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Distribution:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def log_probabilities(self, logits_NV: Tensor, keep_N: Tensor | None = None) -> Tensor:
        """`keep_N` names a token of each row that is never cut: the engine's rounding may have let it in."""
        logits_NV = logits_NV.float()
        if self.temperature == 0:
            return logits_NV.log_softmax(-1)
        if self.temperature != 1:
            logits_NV = logits_NV / self.temperature
        if self.top_k is not None or self.top_p < 1:
            cut_NV = self._cut(logits_NV.detach())
            if keep_N is not None:
                cut_NV.scatter_(-1, keep_N[:, None], False)
            logits_NV = logits_NV.masked_fill(cut_NV, -torch.inf)
        return logits_NV.log_softmax(-1)

    def _cut(self, logits_NV: Tensor) -> Tensor:
        vocabulary = logits_NV.shape[-1]
        top_NK = logits_NV.topk(min(self.top_k or vocabulary, vocabulary)).values
        if self.top_p < 1:
            probabilities_NK = top_NK.softmax(-1)
            likelier_NK = probabilities_NK.cumsum(-1) - probabilities_NK
            top_NK = top_NK.masked_fill(likelier_NK >= self.top_p, torch.inf)
        return logits_NV < top_NK.amin(-1, keepdim=True)


def entropy(log_p_NV: Tensor) -> Tensor:
    # A token that was cut has a log of -inf, and 0 times that is not a number.
    return -(log_p_NV.exp() * log_p_NV.clamp(min=-1e4)).sum(-1)
