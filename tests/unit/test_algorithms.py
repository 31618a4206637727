import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rljob.algorithms.advantages import group_relative
from rljob.algorithms.distribution import Distribution
from rljob.algorithms.losses import clipped_policy_loss, mismatch
from rljob.training.rows import Row, micro_batches


def logs(*probabilities):
    return torch.tensor(probabilities).log()


def test_an_advantage_is_the_reward_less_the_groups_mean():
    assert group_relative(torch.tensor([4.0, 0.0, 0.0, 0.0])).tolist() == [3, -1, -1, -1]


@given(st.floats(-1e6, 1e6), st.integers(1, 50))
def test_equal_rewards_give_exactly_no_advantage(reward, size):
    assert not group_relative(torch.full([size], reward, dtype=torch.float64)).any()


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
    log_pi = logs(pi).requires_grad_()
    found = clipped_policy_loss(log_pi, logs(pi_old), logs(mu), torch.tensor([advantage]))
    found.backward()
    assert (found.item(), log_pi.grad.item()) == pytest.approx((loss, gradient), abs=1e-5)


def test_mismatch():
    assert mismatch(logs(0.3, 0.4), logs(0.3, 0.2)).tolist() == pytest.approx([0, 1 - math.log(2)], abs=1e-6)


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


@given(st.lists(st.integers(2, 300), max_size=40), st.integers(1, 5), st.integers(1, 600))
def test_every_row_is_in_one_micro_batch_and_all_ranks_take_equally_many(lengths, ranks, budget):
    rows = [Row(np.zeros(length), np.zeros(length), np.zeros(0), np.zeros(0)) for length in lengths]
    plans = micro_batches(rows, ranks, budget)
    batches = [batch for plan in plans for batch in plan]
    assert sorted(id(row) for batch in batches for row in batch) == sorted(map(id, rows))
    assert len({len(plan) for plan in plans}) == 1
    assert all(len(batch) <= 1 or max(map(len, batch)) * len(batch) <= budget for batch in batches)
    loads = [sum(len(row) for batch in plan for row in batch) for plan in plans]
    assert max(loads) - min(loads) <= max(lengths, default=0)
