"""The rehearsal: passes over made-up rows, which the trainer runs before any episode is sampled.

These passes show which optimizations leave the model's results unchanged, and whether the largest pass fits in memory.
Meanwhile the job's status shows the reason `Rehearsing`.

Tensor suffixes: T token of a row or packed sequence, N sampled token, H hidden size.
"""

from collections.abc import Iterator

import torch
import torch.distributed as dist

from rljob.episodes import Row
from rljob.models import linear_attention
from rljob.training import attention, blockwise_attention, image_probes
from rljob.training.kernels.base import is_correct
from rljob.training.networks import Network, Policy
from rljob.training.prefix_tree import PrefixTree
from rljob.training.probes import (
    TOLERANCES,
    ProbeResult,
    probe,
    probe_rows,
    random_row,
    results_match,
    true_on_all_ranks,
    try_probe,
)
from rljob.training.sequence_parallel import SequenceGroup
from rljob.training.trainer import PLACEHOLDER_ROW, Trainer
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

FUSED_KERNEL_DEVICES = ("cuda",)


def enable_optimizations(trainer: Trainer, max_length: int) -> Iterator[str]:
    """Enables fast attention, chunked logits, packing, prefix sharing and fused kernels, if the results stay the same.

    Yields notices for the user about those that stay off.
    """
    policy = trainer.network
    assert isinstance(policy, Policy)
    first, second = probe_rows(trainer, max_length)

    has_linear_head = policy.chunks_logits
    policy.chunks_logits = False
    kernels_are_correct, (expected_N, expected_gradient_TH) = _choose_attention(trainer, policy, second)
    if not kernels_are_correct:
        yield "The fast attention kernels fail on this model or change its results, so it uses its own slower code."
    elif policy.has_linear_attention and policy.device.type == "cuda" and not linear_attention.has_fast_kernels():
        yield "This model's linear attention is slow without its kernels: pip install fla-core"
    if has_linear_head:
        policy.chunks_logits = True
        chunked = try_probe(trainer, [second])
        policy.chunks_logits = chunked is not None and true_on_all_ranks((chunked[0] - expected_N).abs().max() < 1e-3)
    if not policy.chunks_logits:
        yield "This model's output head is not a plain linear layer, so a pass holds the logits of all sampled tokens."

    def packing_is_correct(share: bool) -> bool:
        """Returns whether the second row has the same results when it is packed after the first."""
        policy.pack(enabled=True, share=share)
        packed = try_probe(trainer, [first, second])
        if packed is None:
            return False
        packed_N, gradient_TH = packed
        path = torch.from_numpy(PrefixTree.of([first.input_T, second.input_T], share).paths[1]).to(policy.device)
        matches = results_match((packed_N, gradient_TH[path]), (expected_N, expected_gradient_TH), policy.model.dtype)
        # This check is exact, so rounding cannot hide a leak: tokens outside the row must get no gradient from it.
        leaks = gradient_TH.index_fill(0, path, 0).any()
        return true_on_all_ranks(matches & ~leaks)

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
    yield from image_probes.verify(trainer)


def enable_sequence_parallelism(trainer: Trainer, group: SequenceGroup, max_length: int) -> None:
    """Has the group share the policy's passes. Refuses the job unless they give the same results as one rank does."""
    policy = trainer.network
    rows = image_probes.probe_rows(policy) if policy.images else probe_rows(trainer, max_length)
    obstacle = "they cannot be packed"
    if policy.packs_rows:
        expected = probe(trainer, rows)
        policy.sequence_group = group
        if split := try_probe(trainer, rows):
            log_pi_N, gradient_TH = split
            joined = (log_pi_N, group.join(gradient_TH)[: len(expected[1])])
            if true_on_all_ranks(results_match(joined, expected, policy.model.dtype)):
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
    if policy.images and other.images:
        other.images.bidirectional_layers = policy.images.bidirectional_layers
    if isinstance(policy, Policy) and isinstance(other, Policy):
        other.chunks_logits = policy.chunks_logits
    if true_on_all_ranks(torch.tensor(bool(policy.kernels), device=policy.device)):
        _use_correct_kernels(other)


def take_largest_step(trainer: Trainer, max_length: int, tokens: int) -> None:
    """Takes an optimizer step at peak memory use, with a micro-batch of `tokens` or one full row. No weight changes."""
    # This allocates the optimizer's state, which is in memory from the first optimizer step on.
    trainer.reset_optimizer(0)
    rows = largest_micro_batch(trainer, max_length, tokens)
    # The first pass allocates the gradients, which a real optimizer step holds in all its later passes.
    for micro_batch in ([PLACEHOLDER_ROW], rows):
        trainer.sharded.backward(0 * trainer.sharded.forward(micro_batch).sum())
    trainer.sharded.step(learning_rate=0.0)
    trainer.reset_optimizer(0)


def largest_micro_batch(trainer: Trainer, max_length: int, tokens: int) -> list[Row]:
    """Returns random rows that fill a micro-batch of `tokens`, or one full row."""
    pass_tokens = max(tokens, max_length) if trainer.network.packs_rows else max_length
    full_rows, remainder = divmod(pass_tokens, max_length)
    lengths = [max_length] * full_rows
    if remainder > 1:
        lengths.append(remainder)
    # Each row has its own seed, so that the rows share no prefix.
    rows = [random_row(trainer, length, seed) for seed, length in enumerate(lengths)]
    return image_probes.with_largest_images(trainer.network, rows)


def _enable_fused_kernels(trainer: Trainer, row: Row, expected: ProbeResult) -> Iterator[str]:
    """Enables each fused kernel that is correct by itself, provided that the model's results for `row` stay the same.

    Yields notices about those that stay off.
    """
    network = trainer.network
    _use_correct_kernels(network)
    for name in dict.fromkeys(kernel.name for kernel in network.candidate_kernels if kernel not in network.kernels):
        yield f"The fused kernel for {name} fails here or gives other results, so slower code is used."
    fused = try_probe(trainer, [row])
    if fused is None or not true_on_all_ranks(results_match(fused, expected, network.model.dtype)):
        network.use_kernels([])
        yield "The fused kernels fail on this model or change its results, so it uses its own slower code."


def _use_correct_kernels(network: Network) -> None:
    """Enables the kernels that have failed on no rank. ZeRO-3 needs all ranks to call the same modules."""
    candidates = network.candidate_kernels
    failed = {kernel.name for kernel in candidates if not is_correct(kernel, network.device, network.model.dtype)}
    failed_by_rank: list[set[str]] = [set()] * dist.get_world_size()
    dist.all_gather_object(failed_by_rank, failed)
    failed = failed.union(*failed_by_rank)
    network.use_kernels([kernel for kernel in candidates if kernel.name not in failed])


def _choose_attention(trainer: Trainer, policy: Policy, row: Row) -> tuple[bool, ProbeResult]:
    """Sets the fastest unpacked attention that matches the model's reference code.

    Returns whether that is the first choice, and the result of `probe` with it.
    """
    with policy.unoptimized(eager=True):
        reference = probe(trainer, [row])
    default = policy.unpacked_attention
    candidates = [] if default == "eager" else [default]
    if blockwise_attention.supports(policy.model):
        candidates.append(blockwise_attention.IMPLEMENTATION_NAME)
    value_tolerance, _ = TOLERANCES[policy.model.dtype]
    for position, candidate in enumerate(candidates):
        policy.unpacked_attention = candidate
        policy.pack(enabled=False)
        result = try_probe(trainer, [row])
        if result and true_on_all_ranks((result[0] - reference[0]).abs().mean() < value_tolerance):
            return position == 0, result
        linear_attention.enable_kernels(False)
    policy.unpacked_attention = "eager"
    policy.pack(enabled=False)
    return not candidates, reference
