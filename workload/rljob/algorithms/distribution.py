"""The distribution that tokens are sampled from. The trainer must use the same one as the engine.

Tensor suffixes: N token position, V vocabulary, K one of the top-k tokens.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

# Top-p first looks at this many of the likeliest tokens, and then at this many times more each time.
FIRST_CANDIDATES = 128
CANDIDATE_GROWTH = 40


@dataclass(frozen=True)
class Distribution:
    """The sampling settings that turn logits into probabilities. A temperature of 0 means greedy decoding."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def log_probabilities(
        self, logits_NV: Tensor, keep_N: Tensor | None = None, cutoffs_N: Tensor | None = None
    ) -> Tensor:
        """Returns fp32 log-probabilities after temperature, top-k and top-p. Greedy decoding applies none of these.

        `keep_N` names a token at each position that is never filtered out. The trainer passes the sampled tokens,
        since the engine rounds differently and may have let one in. `cutoffs_N` is the result of `cutoffs`, if known.
        """
        logits_NV = logits_NV.float()
        if cutoffs_N is None:
            cutoffs_N = self.cutoffs(logits_NV)
        if cutoffs_N is not None:
            excluded_NV = logits_NV < cutoffs_N[:, None]
            if keep_N is not None:
                excluded_NV.scatter_(-1, keep_N[:, None], False)
            logits_NV = logits_NV.masked_fill(excluded_NV, -torch.inf)
        if self.temperature not in (0, 1):
            logits_NV = logits_NV / self.temperature
        return logits_NV.log_softmax(-1)

    def cutoffs(self, logits_NV: Tensor) -> Tensor | None:
        """Returns the lowest logit at each position that top-k and then top-p keep, or None if they keep all."""
        if self.temperature == 0 or (self.top_k is None and self.top_p == 1):
            return None
        logits_NV = logits_NV.detach().float()
        if self.top_k is None:
            log_totals_N = (logits_NV / self.temperature).logsumexp(-1)
            return self._search_nucleus(logits_NV, log_totals_N, FIRST_CANDIDATES)
        top_NK = logits_NV.topk(min(self.top_k, logits_NV.shape[-1])).values
        if self.top_p == 1:
            return top_NK[:, -1].clone()
        return self._nucleus_cutoffs(top_NK, (top_NK / self.temperature).softmax(-1))

    def _search_nucleus(self, logits_NV: Tensor, log_totals_N: Tensor, candidates: int) -> Tensor:
        """Returns top-p's cutoffs from the likeliest tokens, and looks at more only where those hold too little mass.

        A nucleus mostly has a few tokens, and selecting these costs far less than sorting the vocabulary.
        """
        vocabulary_size = logits_NV.shape[-1]
        top_NK = logits_NV.topk(min(candidates, vocabulary_size)).values
        probabilities_NK = (top_NK / self.temperature - log_totals_N[:, None]).exp()
        cutoffs_N = self._nucleus_cutoffs(top_NK, probabilities_NK)
        unfinished_N = probabilities_NK.sum(-1) < self.top_p
        if candidates < vocabulary_size and unfinished_N.any():
            cutoffs_N[unfinished_N] = self._search_nucleus(
                logits_NV[unfinished_N], log_totals_N[unfinished_N], candidates * CANDIDATE_GROWTH
            )
        return cutoffs_N

    def _nucleus_cutoffs(self, top_NK: Tensor, probabilities_NK: Tensor) -> Tensor:
        """Returns the lowest of the descending logits that is needed to reach top-p's mass."""
        mass_above_NK = probabilities_NK.cumsum(-1) - probabilities_NK
        return top_NK.masked_fill(mass_above_NK >= self.top_p, torch.inf).amin(-1)


def entropy(log_p_NV: Tensor) -> Tensor:
    # A token that was filtered out has a log-probability of -inf, and 0 times that is NaN.
    return -(log_p_NV.exp() * log_p_NV.clamp(min=-1e4)).sum(-1)
