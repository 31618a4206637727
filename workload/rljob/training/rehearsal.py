"""The rehearsal: passes over made-up rows, which the trainer runs before any episode is sampled.

These passes show which optimizations leave the model's results unchanged, and whether the largest pass fits in memory.
Meanwhile the job's status shows the reason `Rehearsing`.

Tensor suffixes: T token of a row or packed sequence, N sampled token, H hidden size.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rljob.episodes import Row
from rljob.models import linear_attention
from rljob.training import attention, blockwise_attention
from rljob.training.chunked_head import chunk_tokens
from rljob.training.kernels.base import is_correct
from rljob.training.networks import Network, Policy
from rljob.training.prefix_tree import PrefixTree
from rljob.training.sequence_parallel import SequenceGroup
from rljob.training.trainer import PLACEHOLDER_ROW, Trainer
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

PROBE_TOKENS = 24
# How far two kernels' results may differ through rounding: the mean absolute difference of the log-probabilities, and
# the difference of the gradients relative to their norm.
TOLERANCES = {torch.float32: (1e-3, 1e-2), torch.bfloat16: (0.15, 0.3)}
FUSED_KERNEL_DEVICES = ("cuda",)
# A row's log-probabilities, and a gradient at the embeddings. See `_probe`.
ProbeResult = tuple[Tensor, Tensor]


def enable_optimizations(trainer: Trainer, max_length: int) -> Iterator[str]:
    """Enables fast attention, chunked logits, packing, prefix sharing and fused kernels, if the results stay the same.

    Yields notices for the user about those that stay off.
    """
    policy = trainer.network
    assert isinstance(policy, Policy)
    first, second = _probe_rows(trainer, max_length)

    has_linear_head = policy.chunks_logits
    policy.chunks_logits = False
    kernels_are_correct, (expected_N, expected_gradient_TH) = _choose_attention(trainer, policy, second)
    if not kernels_are_correct:
        yield "The fast attention kernels fail on this model or change its results, so it uses its own slower code."
    elif policy.has_linear_attention and policy.device.type == "cuda" and not linear_attention.has_fast_kernels():
        yield "This model's linear attention is slow without its kernels: pip install fla-core"
    if has_linear_head:
        policy.chunks_logits = True
        chunked = _try_probe(trainer, [second])
        policy.chunks_logits = chunked is not None and _true_on_all_ranks((chunked[0] - expected_N).abs().max() < 1e-3)
    if not policy.chunks_logits:
        yield "This model's output head is not a plain linear layer, so a pass holds the logits of all sampled tokens."

    def packing_is_correct(share: bool) -> bool:
        """Returns whether the second row has the same results when it is packed after the first."""
        policy.pack(enabled=True, share=share)
        packed = _try_probe(trainer, [first, second])
        if packed is None:
            return False
        packed_N, gradient_TH = packed
        path = torch.from_numpy(PrefixTree.of([first.input_T, second.input_T], share).paths[1]).to(policy.device)
        matches = _matches((packed_N, gradient_TH[path]), (expected_N, expected_gradient_TH), policy.model.dtype)
        # This check is exact, so rounding cannot hide a leak: tokens outside the row must get no gradient from it.
        leaks = gradient_TH.index_fill(0, path, 0).any()
        return _true_on_all_ranks(matches & ~leaks)

    supported = kernels_are_correct and attention.supports_packing(policy.model, policy.device)
    # A recurrent state cannot branch at the end of a shared prefix.
    can_share = supported and not policy.has_linear_attention and packing_is_correct(share=True)
    can_pack = can_share or (supported and packing_is_correct(share=False))
    policy.pack(enabled=can_pack, share=can_share)
    if not policy.packs_rows:
        yield "This model's rows cannot be packed, so each takes a pass of its own."
    elif not policy.shares_prefixes:
        yield "This model's rows cannot share their prompts, so each computes its own."
    if policy.device.type in FUSED_KERNEL_DEVICES:
        yield from _enable_fused_kernels(trainer, second, (expected_N, expected_gradient_TH))


def enable_sequence_parallelism(trainer: Trainer, group: SequenceGroup, max_length: int) -> None:
    """Has the group share the policy's passes. Refuses the job unless they give the same results as one rank does."""
    policy = trainer.network
    rows = _probe_rows(trainer, max_length)
    obstacle = "they cannot be packed"
    if policy.packs_rows:
        expected = _probe(trainer, rows)
        policy.sequence_group = group
        if split := _try_probe(trainer, rows):
            log_pi_N, gradient_TH = split
            joined = (log_pi_N, group.join(gradient_TH)[: len(expected[1])])
            if _true_on_all_ranks(_matches(joined, expected, policy.model.dtype)):
                return
        obstacle = "that changes its results"
    raise Refusal(
        Reason.INVALID_SPEC,
        f"spec.trainer.sequenceParallel: this model's rows cannot be split, as {obstacle}. Remove it.",
    )


def copy_optimizations(policy: Network, other: Network) -> None:
    """Gives a critic or a reference model the optimizations that the policy has passed the checks for."""
    other.unpacked_attention = policy.unpacked_attention
    other.pack(policy.packs_rows, policy.shares_prefixes)
    other.sequence_group = policy.sequence_group
    if isinstance(policy, Policy) and isinstance(other, Policy):
        other.chunks_logits = policy.chunks_logits
    if policy.kernels:
        _use_correct_kernels(other)


def take_largest_step(trainer: Trainer, max_length: int, tokens: int) -> None:
    """Takes an optimizer step at peak memory use, with a micro-batch of `tokens` or one full row. No weight changes."""
    # This allocates the optimizer's state, which is in memory from the first optimizer step on.
    trainer.reset_optimizer(0)
    pass_tokens = max(tokens, max_length) if trainer.network.packs_rows else max_length
    full_rows, remainder = divmod(pass_tokens, max_length)
    lengths = [max_length] * full_rows
    if remainder > 1:
        lengths.append(remainder)
    # Each row has its own seed, so that the rows share no prefix.
    rows = [_random_row(trainer, length, seed) for seed, length in enumerate(lengths)]
    # The first pass allocates the gradients, which a real optimizer step holds in all its later passes.
    for micro_batch in ([PLACEHOLDER_ROW], rows):
        trainer.sharded.backward(0 * trainer.sharded.forward(micro_batch).sum())
    trainer.sharded.step(learning_rate=0.0)
    trainer.reset_optimizer(0)


def _enable_fused_kernels(trainer: Trainer, row: Row, expected: ProbeResult) -> Iterator[str]:
    """Enables each fused kernel that is correct by itself, provided that the model's results for `row` stay the same.

    Yields notices about those that stay off.
    """
    network = trainer.network
    _use_correct_kernels(network)
    for name in dict.fromkeys(kernel.name for kernel in network.candidate_kernels if kernel not in network.kernels):
        yield f"The fused kernel for {name} fails here or gives other results, so slower code is used."
    fused = _try_probe(trainer, [row])
    if fused is None or not _true_on_all_ranks(_matches(fused, expected, network.model.dtype)):
        network.use_kernels([])
        yield "The fused kernels fail on this model or change its results, so it uses its own slower code."


def _use_correct_kernels(network: Network) -> None:
    dtype = network.model.dtype
    network.use_kernels([kernel for kernel in network.candidate_kernels if is_correct(kernel, network.device, dtype)])


def _matches(actual: ProbeResult, expected: ProbeResult, dtype: torch.dtype) -> Tensor:
    """Returns whether two probes' results differ by no more than rounding."""
    log_pi_N, gradient_TH = actual
    expected_N, expected_gradient_TH = expected
    value_tolerance, gradient_tolerance = TOLERANCES[dtype]
    matches: Tensor = (log_pi_N - expected_N).abs().mean() < value_tolerance
    matches &= (gradient_TH - expected_gradient_TH).norm() < gradient_tolerance * expected_gradient_TH.norm()
    return matches


def _choose_attention(trainer: Trainer, policy: Policy, row: Row) -> tuple[bool, ProbeResult]:
    """Sets the fastest unpacked attention that matches the model's reference code.

    Returns whether that is the first choice, and the result of `_probe` with it.
    """
    with policy.unoptimized(eager=True):
        reference = _probe(trainer, [row])
    default = policy.unpacked_attention
    candidates = [] if default == "eager" else [default]
    if blockwise_attention.supports(policy.model):
        candidates.append(blockwise_attention.IMPLEMENTATION_NAME)
    value_tolerance, _ = TOLERANCES[policy.model.dtype]
    for position, candidate in enumerate(candidates):
        policy.unpacked_attention = candidate
        policy.pack(enabled=False)
        result = _try_probe(trainer, [row])
        if result and _true_on_all_ranks((result[0] - reference[0]).abs().mean() < value_tolerance):
            return position == 0, result
        linear_attention.enable_kernels(False)
    policy.unpacked_attention = "eager"
    policy.pack(enabled=False)
    return not candidates, reference


def _try_probe(trainer: Trainer, rows: Sequence[Row]) -> ProbeResult | None:
    """Like `_probe`, but returns None if the model's code cannot run with an optimization, which all ranks find."""
    try:
        return _probe(trainer, rows)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # Models and Triton's compiler each have errors of their own.
        trainer.sharded.abandon_pass()
        return None


def _probe(trainer: Trainer, rows: Sequence[Row]) -> ProbeResult:
    """Returns the last row's log-probabilities, and the gradient of their mean at the embeddings of all the rows."""
    gradients: list[Tensor] = []

    def record_gradient(_module: object, _inputs: object, embeddings: Tensor) -> None:
        embeddings.requires_grad_().register_hook(gradients.append)

    with trainer.network.model.get_input_embeddings().register_forward_hook(record_gradient):
        log_pi_N = trainer.sharded.forward(rows)[-len(rows[-1].log_mu_N) :, 0]
    trainer.sharded.backward(log_pi_N.mean())
    return log_pi_N.detach(), gradients[0][0].float()


def _probe_rows(trainer: Trainer, max_length: int) -> tuple[Row, Row]:
    """Returns two short rows of random tokens, which share their first half."""
    first, second = (_random_row(trainer, min(PROBE_TOKENS, max_length), seed) for seed in (1, 2))
    first.tokens_T[: len(first) // 2] = second.tokens_T[: len(first) // 2]
    return first, second


def _random_row(trainer: Trainer, length: int, seed: int) -> Row:
    """Returns a row of random tokens, of which enough count as sampled to need the peak memory of that length."""
    network = trainer.network
    vocabulary_size = network.model.config.get_text_config().vocab_size
    sampled = length - 1
    if getattr(network, "chunks_logits", True):  # A critic has no logits at all.
        # Beyond two chunks of logits, more sampled tokens take time and hardly any memory.
        sampled = min(sampled, 2 * chunk_tokens(network.device, vocabulary_size))
    return Row.with_sampled_suffix(np.random.RandomState(seed).randint(vocabulary_size, size=length).tolist(), sampled)


def _true_on_all_ranks(condition: Tensor) -> bool:
    votes = condition.int()
    dist.all_reduce(votes, dist.ReduceOp.MIN)
    return bool(votes)
