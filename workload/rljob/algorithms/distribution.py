"""The distribution that tokens are sampled from. The trainer must use the same one as the engine.

Tensor suffixes: N token position, V vocabulary, K one of the top-k tokens.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Distribution:
    """The sampling settings that turn logits into probabilities. A temperature of 0 means greedy decoding."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def log_probabilities(self, logits_NV: Tensor, keep_N: Tensor | None = None) -> Tensor:
        """Returns fp32 log-probabilities after temperature, top-k and top-p. Greedy decoding applies none of these.

        `keep_N` names a token at each position that is never filtered out. The trainer passes the sampled tokens,
        since the engine rounds differently and may have let one in.
        """
        logits_NV = logits_NV.float()
        if self.temperature == 0:
            return logits_NV.log_softmax(-1)
        if self.temperature != 1:
            logits_NV = logits_NV / self.temperature
        if self.top_k is not None or self.top_p < 1:
            excluded_NV = self._excluded(logits_NV.detach())
            if keep_N is not None:
                excluded_NV.scatter_(-1, keep_N[:, None], False)
            logits_NV = logits_NV.masked_fill(excluded_NV, -torch.inf)
        return logits_NV.log_softmax(-1)

    def _excluded(self, logits_NV: Tensor) -> Tensor:
        """Returns a mask of the tokens that top-k and then top-p filter out."""
        vocabulary_size = logits_NV.shape[-1]
        top_NK = logits_NV.topk(min(self.top_k or vocabulary_size, vocabulary_size)).values
        if self.top_p < 1:
            probabilities_NK = top_NK.softmax(-1)
            mass_above_NK = probabilities_NK.cumsum(-1) - probabilities_NK
            top_NK = top_NK.masked_fill(mass_above_NK >= self.top_p, torch.inf)
        return logits_NV < top_NK.amin(-1, keepdim=True)


def entropy(log_p_NV: Tensor) -> Tensor:
    # A token that was filtered out has a log-probability of -inf, and 0 times that is NaN.
    return -(log_p_NV.exp() * log_p_NV.clamp(min=-1e4)).sum(-1)
