import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rljob.algorithms import losses
from rljob.algorithms.distribution import Distribution, entropy
from rljob.training import recipe
from rljob.training.micro_batches import micro_batches
from rljob.usercode.base import CodeLocation
from tests.support.recipes import algorithm


def logs(*probabilities):
    return torch.tensor(probabilities).log()


def loss_and_gradient(pi, pi_old, mu, advantages, lengths=None, name="grpo", **loss):
    log_pi = logs(*pi).requires_grad_()
    tokens = losses.LossInputs(log_pi, logs(*pi_old), logs(*mu), torch.tensor(advantages), None, lengths or [len(pi)])
    found, clipped = recipe.build_policy_loss(algorithm(name, loss=loss), CodeLocation())(tokens)
    found.sum().backward()
    return found.tolist(), log_pi.grad.tolist(), clipped.tolist()


@pytest.mark.parametrize(
    ("pi", "pi_old", "mu", "advantage", "loss", "gradient"),
    [
        (0.2, 0.2, 0.2, 2.0, -2.0, -2.0),
        (0.2, 0.2, 0.4, 2.0, -1.0, -1.0),
        (0.5, 0.5, 0.1, 1.0, -2.0, -2.0),  # The importance weight is capped at 2.
        (0.25, 0.2, 0.2, 1.0, -1.25, -1.25),
        (0.3, 0.2, 0.2, 1.0, -1.28, 0.0),
        (0.3, 0.2, 0.2, -1.0, 1.5, 1.5),
        (0.1, 0.2, 0.2, -1.0, 0.8, 0.0),
        (0.1, 0.2, 0.2, 1.0, -0.5, -0.5),
    ],
)
def test_the_loss_and_its_gradient(pi, pi_old, mu, advantage, loss, gradient):
    [found], [slope], [clipped] = loss_and_gradient([pi], [pi_old], [mu], [advantage])
    assert (found, slope) == pytest.approx((loss, gradient), abs=1e-5)
    assert clipped == (gradient == 0)


def test_dual_clip_bounds_the_loss_of_a_negative_advantage():
    found, slopes, clipped = loss_and_gradient([0.5, 0.2, 0.5], [0.1] * 3, [0.1] * 3, [-2.0, -2, 2], dualClip=3)
    assert found + slopes == pytest.approx([6, 4, -2.56, 0, 4, 0])
    assert clipped == [True, False, True]


def test_gspo_clips_the_geometric_mean_of_each_row():
    # The first row's ratios are 2.42 and 0.5, with the mean 1.1. The second's are 4 and 1, with the mean 2.
    found, slopes, clipped = loss_and_gradient(
        [0.484, 0.1, 0.8, 0.2], [0.2] * 4, [0.2] * 4, [1.0] * 4, [2, 2], "gspo", clipHigh=0.2
    )
    assert found + slopes == pytest.approx([-1.1, -1.1, -1.2, -1.2, -1.1, -1.1, 0, 0])
    assert clipped == [False, False, True, True]


def test_cispo_clips_the_weight_and_keeps_the_gradient():
    found, slopes, clipped = loss_and_gradient([0.9, 0.01], [0.1, 0.1], [0.2, 0.1], [1.0, -1], name="cispo")
    assert found + slopes == pytest.approx([-2.5 * math.log(0.9), 0.1 * math.log(0.01), -2.5, 0.1])
    assert clipped == [True, False]


def test_a_ratio_that_overflows_has_a_finite_gradient():
    assert loss_and_gradient([1.0], [1e-45], [1e-45], [1.0])[:2] == (pytest.approx([-1.28]), [0])


def test_the_critics_loss():
    values, old, returns = torch.tensor([[3.0, 3.0], [1.0, 1.0], [4.0, 0.0]])
    assert losses.value_loss(values, old, returns, None).tolist() == [0.5, 4.5]
    assert losses.value_loss(values, old, returns, 1).tolist() == [2, 4.5]


def test_divergence():
    found = losses.approx_kl(logs(0.3, 0.2), logs(0.3, 0.4))
    assert found.tolist() == pytest.approx([0, 1 - math.log(2)], abs=1e-6)


def test_entropy_and_its_gradient_where_tokens_were_cut():
    logits = logs(0.4, 0.4, 0.2)[None].requires_grad_()
    found = entropy(Distribution(top_k=2).log_probabilities(logits))
    found.backward()
    assert [found.item(), *logits.grad[0].tolist()] == pytest.approx([math.log(2), 0, 0, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("distribution", "keep", "weights"),
    [
        (Distribution(), None, [1, 4, 3, 2]),
        (Distribution(0.5), None, [1, 16, 9, 4]),
        (Distribution(top_k=2), None, [0, 4, 3, 0]),
        (Distribution(top_k=99), None, [1, 4, 3, 2]),
        (Distribution(top_p=0.75), None, [0, 4, 3, 2]),
        (Distribution(top_k=2, top_p=0.5), None, [0, 1, 0, 0]),
        (Distribution(top_k=2), torch.tensor([3]), [0, 4, 3, 2]),
    ],
)
def test_the_sampling_distribution(distribution, keep, weights):
    found = distribution.log_probabilities(logs(0.1, 0.4, 0.3, 0.2)[None], keep)[0].exp()
    assert found.tolist() == pytest.approx([weight / sum(weights) for weight in weights], abs=1e-6)


@pytest.mark.parametrize("temperature", [0.6, 1.0])
def test_top_p_keeps_the_tokens_that_a_full_sort_would(temperature):
    """The rows' nuclei have from one token to most of the vocabulary."""
    spreads = torch.tensor([20, 6, 3, 2, 1, 0.1])[:, None]
    logits = spreads * torch.randn(6, 9000, generator=torch.Generator().manual_seed(0))
    probabilities = (logits.double() / temperature).softmax(-1).sort(descending=True).values
    expected = (probabilities.cumsum(-1) - probabilities < 0.9).sum(-1)
    assert expected[0] < 10 and expected[-1] > 7000
    kept = Distribution(temperature, top_p=0.9).log_probabilities(logits).isfinite().sum(-1)
    assert kept.tolist() == expected.tolist()


@given(st.lists(st.integers(2, 300), max_size=40), st.integers(1, 5), st.integers(1, 600))
def test_every_row_is_in_one_micro_batch_and_all_ranks_take_equally_many(lengths, ranks, budget):
    passes = micro_batches(lengths, ranks, budget)
    batches = [batch for shares in passes for batch in shares]
    assert sorted(row for batch in batches for row in batch) == list(range(len(lengths)))
    assert all(len(shares) == ranks and any(shares) for shares in passes)
    assert all(len(batch) <= 1 or sum(lengths[row] for row in batch) <= budget for batch in batches)
    for shares in passes:
        loads = [sum(lengths[row] for row in batch) for batch in shares]
        assert max(loads) - min(loads) <= max(lengths)


def test_packing_fills_the_budget_and_keeps_ranks_level():
    lengths = [50 + number * 37 % 900 for number in range(1000)]
    loads = [[sum(lengths[row] for row in batch) for batch in shares] for shares in micro_batches(lengths, 8, 8192)]
    assert len(loads) == math.ceil(sum(lengths) / (8 * 8192))
    assert sum(map(max, loads)) * 8 < 1.01 * sum(lengths)
