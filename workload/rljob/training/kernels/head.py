"""A fused kernel for `ChunkedHead`. torch.compile turns all the work on a chunk's logits into one kernel each way.

Tensor suffixes: N sampled token, H hidden size, V vocabulary, C column of the scores.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rljob.algorithms.distribution import entropy
from rljob.models.head import logits
from rljob.training.chunked_head import ChunkedHead, TokenScorer, chunk_tokens, score_chunks
from rljob.training.kernels.base import relative_error

# The compiler would otherwise start a pool of processes beside each rank.
COMPILER_OPTIONS = {"compile_threads": 1}


class FusedHead:
    """Implements `Kernel` for a policy's output head."""

    name = "the output head"

    def __init__(self, head: ChunkedHead, scorer: TokenScorer) -> None:
        self._head = head
        self._scorer = scorer

    def error(self, device: torch.device, dtype: torch.dtype) -> float:
        vocabulary_size = self._head.vocabulary_size
        # The compiler tunes its kernels for the first size that it sees, so that is a full chunk where one is small.
        tokens = min(chunk_tokens(device, vocabulary_size), 1024) + 5
        width = 64
        # The two sides sum these multiples of a power of two exactly, so that top-k and top-p keep the same tokens.
        inputs = [(torch.randint(-4, 5, (size, width)) / 4).to(device, dtype) for size in (tokens, vocabulary_size)]
        targets_N = torch.randint(vocabulary_size, (tokens,)).to(device)
        bias_V = None if self._head.bias is None else inputs[1][:, 0].clone()
        fused, plain = (
            functools.partial(function, bias_V=bias_V, targets_N=targets_N, scorer=self._scorer)
            for function in (fused_score_chunks, score_chunks)
        )
        return relative_error(fused, plain, inputs)

    def enable(self, enabled: bool) -> None:
        self._head.score_chunks = fused_score_chunks if enabled else score_chunks


def fused_score_chunks(
    hidden_NH: Tensor, weight_VH: Tensor, bias_V: Tensor | None, targets_N: Tensor, scorer: TokenScorer
) -> Tensor:
    """Computes the same as `score_chunks`."""
    scores_NC: Tensor = _FusedScores.apply(hidden_NH, weight_VH, bias_V, targets_N, scorer)
    return scores_NC


class _FusedScores(torch.autograd.Function):
    """Keeps four numbers for each token, from which the backward pass gets the logits' gradient in a single sweep."""

    @staticmethod
    def forward(
        context: Any,
        hidden_NH: Tensor,
        weight_VH: Tensor,
        bias_V: Tensor | None,
        targets_N: Tensor,
        scorer: TokenScorer,
    ) -> Tensor:
        distribution = scorer.distribution
        size = chunk_tokens(hidden_NH.device, len(weight_VH))
        # As a tensor, the temperature can change without another compilation.
        scale = torch.full((), 1 / (distribution.temperature or 1), device=hidden_NH.device)
        summaries = []
        for hidden, targets in zip(hidden_NH.split(size), targets_N.split(size), strict=True):
            logits_NV = logits(hidden, weight_VH, bias_V)
            cutoffs = distribution.cutoffs(logits_NV)
            if cutoffs is None:
                cutoffs = logits_NV.new_full(targets.shape, -torch.inf)
            summaries.append(_run_compiled(_summarize, scale, logits_NV, targets, cutoffs))
        summary_NC = torch.cat(summaries)
        context.save_for_backward(hidden_NH, weight_VH, bias_V, targets_N, summary_NC, scale)
        context.entropy_gradient = scorer.entropy_gradient
        return summary_NC[:, :2].clone()

    @staticmethod
    def backward(context: Any, gradient_NC: Tensor) -> tuple[Tensor | None, ...]:
        hidden_NH, weight_VH, bias_V, targets_N, summary_NC, scale = context.saved_tensors
        _, trains_weight, trains_bias, *_ = context.needs_input_grad
        gradient_NC = gradient_NC.clone(memory_format=torch.contiguous_format)
        if not context.entropy_gradient:
            gradient_NC[:, 1] = 0
        size = chunk_tokens(hidden_NH.device, len(weight_VH))
        hidden_gradients = []
        weight_gradient_VH = torch.zeros_like(weight_VH) if trains_weight else None
        bias_gradient_V = torch.zeros_like(bias_V, dtype=torch.float32) if trains_bias else None
        chunks = (tensor.split(size) for tensor in (hidden_NH, targets_N, summary_NC, gradient_NC))
        for hidden, *by_token in zip(*chunks, strict=True):
            logits_NV = logits(hidden, weight_VH, bias_V)
            gradient_NV = _run_compiled(_logit_gradient, scale, logits_NV, *by_token, dtype=hidden.dtype)
            hidden_gradients.append(gradient_NV @ weight_VH)
            if weight_gradient_VH is not None:
                weight_gradient_VH.addmm_(gradient_NV.T, hidden)
            if bias_gradient_V is not None:
                bias_gradient_V += gradient_NV.sum(0, dtype=torch.float32)
        return torch.cat(hidden_gradients), weight_gradient_VH, bias_gradient_V, None, None


def _summarize(scale: Tensor, logits_NV: Tensor, targets_N: Tensor, cutoffs_N: Tensor) -> Tensor:
    """Returns four columns: the log-probability, the entropy, the log of the softmax's denominator, and the cutoff."""
    scaled_NV, _ = _filter_and_scale(scale, logits_NV, targets_N, cutoffs_N)
    log_totals_N = scaled_NV.logsumexp(-1)
    log_p_N = scale * logits_NV.gather(-1, targets_N[:, None])[:, 0] - log_totals_N
    return torch.stack([log_p_N, entropy(scaled_NV - log_totals_N[:, None]), log_totals_N, cutoffs_N], dim=1)


def _logit_gradient(
    scale: Tensor, logits_NV: Tensor, targets_N: Tensor, summary_NC: Tensor, gradient_NC: Tensor, dtype: torch.dtype
) -> Tensor:
    """Returns the gradient at the logits, given that at the log-probabilities and the entropies."""
    _, entropy_N, log_totals_N, cutoffs_N = summary_NC.unbind(1)
    scaled_NV, is_target_NV = _filter_and_scale(scale, logits_NV, targets_N, cutoffs_N)
    log_p_NV = (scaled_NV - log_totals_N[:, None]).clamp(min=-1e4)
    p_NV = log_p_NV.exp()
    through_log_p_NV = gradient_NC[:, :1] * (is_target_NV.float() - p_NV)
    through_entropy_NV = -gradient_NC[:, 1:] * p_NV * (log_p_NV + entropy_N[:, None])
    return (scale * (through_log_p_NV + through_entropy_NV)).to(dtype)


def _filter_and_scale(scale: Tensor, logits_NV: Tensor, targets_N: Tensor, cutoffs_N: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the logits after filtering and temperature, and a mask of the targets, which are never filtered out."""
    is_target_NV = torch.arange(logits_NV.shape[1], device=logits_NV.device) == targets_N[:, None]
    excluded_NV = (logits_NV < cutoffs_N[:, None]) & ~is_target_NV
    return (scale * logits_NV).masked_fill(excluded_NV, -torch.inf), is_target_NV


def _run_compiled(function: Callable[..., Tensor], scale: Tensor, *by_token: Tensor, **options: Any) -> Tensor:
    """Calls the function through one compilation for any number of tokens. A single token would need its own."""
    if len(by_token[0]) < 2:
        return function(scale, *by_token, **options)
    arguments = [tensor.detach() for tensor in by_token]  # The compiler would also check the tensor that a view is of.
    for tensor in arguments:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return _compile(function)(scale, *arguments, **options)


@functools.cache
def _compile(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, options=dict(COMPILER_OPTIONS))
