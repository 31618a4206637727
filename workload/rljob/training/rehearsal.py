"""Tries a network before the first rollout: are the shortcuts right for this model, and does the largest pass fit?"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rljob.episodes import Row
from rljob.training import attention
from rljob.training.networks import CHUNK_LOGITS, Policy
from rljob.training.prefix_tree import PrefixTree
from rljob.training.trainer import BLANK, Trainer

PROBE_TOKENS = 24
# How far two kernels' rounding may move a mean log-probability, and a gradient as a share of its norm.
TOLERANCE = {torch.float32: (1e-3, 1e-2), torch.bfloat16: (0.15, 0.3)}


def choose_shortcuts(trainer: Trainer, max_length: int) -> Iterator[str]:
    """Turns packing, sharing and chunked logits on where they give the model's own results. Tells of the rest."""
    policy = trainer.network
    assert isinstance(policy, Policy)
    first, second = (_row(trainer, min(PROBE_TOKENS, max_length), seed) for seed in (1, 2))
    first.tokens_T[: len(first) // 2] = second.tokens_T[: len(first) // 2]
    could_chunk, policy.chunks = policy.chunks, False
    alone_N, alone_gradient = _probe(trainer, [second])
    policy.chunks = could_chunk
    policy.chunks = could_chunk and _all_agree((_probe(trainer, [second])[0] - alone_N).abs().max() < 1e-3)
    if not policy.chunks:
        yield "This model does more than a linear head does, so a pass holds the logits of all its sampled tokens."

    def keeps_rows_apart(share: bool) -> bool:
        policy.pack(True, share)
        packed_N, gradient = _probe(trainer, [first, second])
        path = torch.from_numpy(PrefixTree.of([first.read_T, second.read_T], share).paths[1]).to(policy.device)
        values, gradients = TOLERANCE[policy.model.dtype]
        same = (packed_N - alone_N).abs().mean() < values
        same &= (gradient[path] - alone_gradient).norm() < gradients * alone_gradient.norm()
        # Rounding cannot hide this one: nothing of a row may depend on what only the row before it holds.
        return _all_agree(same & ~gradient.index_fill(0, path, 0).any())

    suits = attention.suits(policy.model, policy.device)
    shares = suits and keeps_rows_apart(share=True)
    policy.pack(shares or (suits and keeps_rows_apart(share=False)), shares)
    if not policy.packs:
        yield "This model's rows cannot be packed, so each takes a pass of its own."
    elif not policy.shares:
        yield "This model's rows cannot share their prompts, so each computes its own."


def take_largest_step(trainer: Trainer, max_length: int, tokens: int) -> None:
    """The optimizer's state is there beside the pass, as in every step but the first. No weight changes."""
    trainer.restart(0)
    whole, rest = divmod(max(tokens, max_length) if trainer.network.packs else max_length, max_length)
    # Rows that differ, so that they share nothing.
    rows = [_row(trainer, length, seed) for seed, length in enumerate([max_length] * whole + [rest] * (rest > 1))]
    # After a first pass the gradients are there too, as in every pass but a step's first.
    for each in ([BLANK], rows):
        trainer.engine.backward(0 * trainer.engine(each).sum(), scale_wrt_gas=False)
    trainer.step(0.0)
    trainer.restart(0)


def _probe(trainer: Trainer, rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
    """The last row's log-probabilities, and their gradient at every row's embeddings."""
    gradients: list[Tensor] = []

    def watch(_: object, __: object, embedded: Tensor) -> None:
        embedded.requires_grad_().register_hook(gradients.append)

    with trainer.network.model.get_input_embeddings().register_forward_hook(watch):
        log_pi_N = trainer.engine(rows)[-len(rows[-1].log_mu_N) :, 0]
    trainer.engine.backward(log_pi_N.mean(), scale_wrt_gas=False)
    return log_pi_N.detach(), gradients[0][0].float()


def _row(trainer: Trainer, length: int, seed: int) -> Row:
    network = trainer.network
    vocabulary = network.model.config.get_text_config().vocab_size
    # Past two chunks of logits, more sampled tokens take time and hardly any memory.
    enough = 2 * CHUNK_LOGITS[network.device.type] // vocabulary if getattr(network, "chunks", True) else length
    return Row.ending_in(np.random.RandomState(seed).randint(vocabulary, size=length).tolist(), min(length - 1, enough))


def _all_agree(verdict: Tensor) -> bool:
    votes = verdict.int()
    dist.all_reduce(votes, dist.ReduceOp.MIN)
    return bool(votes)
