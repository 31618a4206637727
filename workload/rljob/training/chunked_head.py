"""An output head that scores the sampled tokens without ever holding all their logits.

Tensor suffixes: N sampled token, H hidden size, V vocabulary.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rljob.algorithms.distribution import Distribution, entropy
from rljob.models.head import logits

# The maximum number of logits in one chunk, by device type.
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**27}


@dataclass(frozen=True)
class TokenScorer:
    """Reduces logits to two columns: each sampled token's log-probability, and the entropy of its distribution."""

    distribution: Distribution
    entropy_gradient: bool
    """Whether the entropy carries a gradient."""

    def __call__(self, logits_NV: Tensor, targets_N: Tensor, cutoffs_N: Tensor | None = None) -> Tensor:
        log_p_NV = self.distribution.log_probabilities(logits_NV, targets_N, cutoffs_N)
        # The entropy comes last, because the backward pass recomputes a chunk only up to its last result with a
        # gradient.
        log_p_N = log_p_NV.gather(-1, targets_N[:, None])[:, 0]
        entropy_N = entropy(log_p_NV if self.entropy_gradient else log_p_NV.detach())
        return torch.stack([log_p_N, entropy_N], dim=1)


class ChunkedHead(nn.Module):
    """An output head that computes and reduces its logits a chunk at a time, to save memory.

    All chunks are computed within one call, so ZeRO-3 gathers the weight once, however many chunks each rank has.
    """

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.weight = head.weight
        self.bias = head.bias
        self.vocabulary_size = head.out_features
        self.score_chunks = score_chunks
        """The implementation, which a fused kernel may replace."""

    def forward(self, hidden_NH: Tensor, targets_N: Tensor | None = None, scorer: TokenScorer | None = None) -> Tensor:
        """Returns the scorer's results. Given only hidden states, returns all logits like a plain head."""
        if scorer is None or targets_N is None:
            return logits(hidden_NH, self.weight, self.bias)
        return self.score_chunks(hidden_NH, self.weight, self.bias, targets_N, scorer)


def chunk_tokens(device: torch.device, vocabulary_size: int) -> int:
    """Returns the number of tokens in one chunk."""
    return max(1, CHUNK_LOGITS[device.type] // vocabulary_size)


def score_chunks(
    hidden_NH: Tensor, weight_VH: Tensor, bias_V: Tensor | None, targets_N: Tensor, scorer: TokenScorer
) -> Tensor:
    """Scores the targets a chunk at a time, in plain torch. The backward pass recomputes the logits."""
    size = chunk_tokens(hidden_NH.device, len(weight_VH))
    hidden_chunks = hidden_NH.split(size)
    target_chunks = targets_N.split(size)
    cutoffs: dict[int, Tensor | None] = {}

    def score_chunk(index: int, hidden: Tensor) -> Tensor:
        logits_NV = logits(hidden, weight_VH, bias_V)
        if index not in cutoffs:
            cutoffs[index] = scorer.distribution.cutoffs(logits_NV)
        return scorer(logits_NV, target_chunks[index], cutoffs[index])

    *earlier, last = enumerate(hidden_chunks)
    scores = [checkpoint(score_chunk, *chunk, use_reentrant=False) for chunk in earlier]
    # The backward pass starts with the last chunk, so keeping that chunk's logits costs no extra memory.
    scores.append(score_chunk(*last))
    return torch.cat(scores)
