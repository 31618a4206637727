"""Probes: short passes over random tokens, whose results show whether an optimization changes a model.

Tensor suffixes: T token of a row or packed sequence, N sampled token, H hidden size, K chosen expert.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rljob.algorithms.distribution import Distribution
from rljob.episodes import Row
from rljob.models.routers import Routers
from rljob.training.chunked_head import chunk_tokens
from rljob.training.networks import Policy
from rljob.training.trainer import PLACEHOLDER_ROW, Trainer

PROBE_TOKENS = 24
# How far two kernels' results may differ through rounding: the mean absolute difference of the log-probabilities, and
# the difference of the gradients relative to their norm.
TOLERANCES = {torch.float32: (1e-3, 1e-2), torch.bfloat16: (0.15, 0.3)}
# A row's log-probabilities, and a gradient at the embeddings. See `probe`.
ProbeResult = tuple[Tensor, Tensor]


@contextlib.contextmanager
def steady(trainer: Trainer) -> Iterator[None]:
    """Keeps the policy from magnifying rounding errors, within the context. Collective.

    A low temperature multiplies them, and in a mixture of experts they can send a token to another expert.
    """
    policy = trainer.network
    assert isinstance(policy, Policy)
    routers = Routers(policy.model)
    if routers.layers:
        with routers.recording(), policy.unoptimized(eager=True):
            trainer.predict([PLACEHOLDER_ROW])
        routers.override = lambda _, own_TK: torch.arange(own_TK.shape[1], device=own_TK.device).repeat(len(own_TK), 1)
    try:
        with policy.scoring_with(Distribution()):
            yield
    finally:
        routers.override = None


def try_probe(trainer: Trainer, rows: Sequence[Row]) -> ProbeResult | None:
    """Like `probe`, but returns None if the model's code cannot run with an optimization, which all ranks find."""
    try:
        return probe(trainer, rows)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # Models and Triton's compiler each have errors of their own.
        trainer.sharded.abandon_pass()
        return None


def probe(trainer: Trainer, rows: Sequence[Row]) -> ProbeResult:
    """Returns the last row's log-probabilities, and the gradient of their mean at the embeddings of all the rows."""
    gradients: list[Tensor] = []

    def record_gradient(_module: object, _inputs: object, embeddings: Tensor) -> None:
        embeddings.requires_grad_().register_hook(gradients.append)

    with trainer.network.model.get_input_embeddings().register_forward_hook(record_gradient):
        log_pi_N = trainer.sharded.forward(rows)[-len(rows[-1].log_mu_N) :, 0]
    trainer.sharded.backward(log_pi_N.mean())
    return log_pi_N.detach(), gradients[0][0].float()


def probe_rows(trainer: Trainer, max_length: int) -> tuple[Row, Row]:
    """Returns two short rows of random tokens, which share their first half."""
    first, second = (random_row(trainer, min(PROBE_TOKENS, max_length), seed) for seed in (1, 2))
    first.tokens_T[: len(first) // 2] = second.tokens_T[: len(first) // 2]
    return first, second


def random_row(trainer: Trainer, length: int, seed: int) -> Row:
    """Returns a row of random tokens, of which enough count as sampled to need the peak memory of that length."""
    network = trainer.network
    vocabulary_size = network.model.config.get_text_config().vocab_size
    sampled = length - 1
    if getattr(network, "chunks_logits", True):  # A critic has no logits at all.
        # Beyond two chunks of logits, more sampled tokens take time and hardly any memory.
        sampled = min(sampled, 2 * chunk_tokens(network.device, vocabulary_size))
    return Row.with_sampled_suffix(np.random.RandomState(seed).randint(vocabulary_size, size=length).tolist(), sampled)


def true_on_all_ranks(condition: Tensor) -> bool:
    votes = condition.int()
    dist.all_reduce(votes, dist.ReduceOp.MIN)
    return bool(votes)


def results_match(actual: ProbeResult, expected: ProbeResult, dtype: torch.dtype) -> Tensor:
    """Returns whether two probes' results differ by no more than rounding."""
    log_pi_N, gradient_TH = actual
    expected_N, expected_gradient_TH = expected
    value_tolerance, gradient_tolerance = TOLERANCES[dtype]
    matches: Tensor = (log_pi_N - expected_N).abs().mean() < value_tolerance
    matches &= (gradient_TH - expected_gradient_TH).norm() < gradient_tolerance * expected_gradient_TH.norm()
    return matches
