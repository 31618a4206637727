"""Every expected value here is worked out by hand, from the estimator's definition."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rljob.algorithms import advantages, estimators, schedules
from rljob.algorithms.estimators import Experience
from rljob.training import recipe
from rljob.usercode.base import CodeLocation
from tests.support.recipes import algorithm


def floats(values):
    return None if values is None else torch.tensor(values, dtype=torch.float64)


def episode(rewards, lengths=None, group=0, environment="a", penalties=None, values=None, last_value=0.0):
    lengths = torch.tensor(lengths or [1] * len(rewards))
    return Experience(environment, group, floats(rewards), lengths, floats(penalties), floats(values), last_value)


def estimate(name, episodes, **advantage):
    return torch.cat(recipe.build_estimator(algorithm(name, advantage=advantage), CodeLocation())(episodes)).tolist()


FOUR_GROUPS = [
    episode([reward], group=number // 2, environment="ab"[number // 4])
    for number, reward in enumerate([4, 0, 1, 3, 8, 8, 0, 8])
]


@pytest.mark.parametrize(
    ("name", "advantage", "expected"),
    [
        ("grpo", {}, [2, -2, -1, 1, 0, 0, -4, 4]),
        ("grpo", {"divideByStd": True}, [sign * 0.5**0.5 for sign in (1, -1, -1, 1, 0, 0, -1, 1)]),
        ("rloo", {}, [4, -4, -2, 2, 0, 0, -8, 8]),
        ("grpo", {"baseline": "environment"}, [2, -2, -1, 1, 2, 2, -6, 2]),
        ("grpo", {"baseline": "batch"}, [0, -4, -3, -1, 4, 4, -4, 4]),
        ("grpo", {"baseline": "none"}, [4, 0, 1, 3, 8, 8, 0, 8]),
    ],
)
def test_baselines(name, advantage, expected):
    assert estimate(name, FOUR_GROUPS, **advantage) == pytest.approx(expected, abs=1e-5)


def test_grpo_gives_every_token_of_every_turn_the_episodes_advantage():
    assert estimate("grpo", [episode([1, 2], [2, 1]), episode([1], [2])]) == [1, 1, 1, -1, -1]


def test_rloo_compares_with_the_mean_of_the_others():
    assert estimate("rloo", [episode([6]), episode([0]), episode([3])]) == [6 - 1.5, 0 - 4.5, 3 - 3]


@given(st.floats(-1e6, 1e6), st.integers(1, 50), st.booleans(), st.booleans())
def test_equal_rewards_give_exactly_no_advantage(reward, size, divide, leave_one_out):
    assert not advantages.centred(floats([reward] * size), divide, leave_one_out).any()


def test_step_reinforce_gives_each_turn_its_return_less_the_groups_mean():
    # The returns are 2, 2, 4 and 0, and their mean is 2.
    group = [episode([1, 0, 4], [1, 2, 1]), episode([0], [2])]
    assert estimate("stepReinforce", group, turnGamma=0.5, baseline="none") == [2, 2, 2, 4, 0, 0]
    assert estimate("stepReinforce", group, turnGamma=0.5) == [0, 0, 0, 2, -2, -2]


def test_reinforce_plus_plus_discounts_by_token_and_pays_the_penalty():
    # By token the rewards are -1, 2, 0 and 8.
    one = episode([2, 8], [2, 2], penalties=[1, 0, 0, 0])
    assert estimate("reinforcePlusPlus", [one], gamma=0.5) == [1, 4, 4, 8]


@pytest.mark.parametrize(
    ("advantage", "last_value", "expected"),
    [
        # With lambda 1 an advantage is the return less the value. The returns are 1 + 0.5 * 4, twice, and 4.
        ({"turnGamma": 0.5}, 0, [3 - 1, 3 - 2, 4 - 3]),
        # Cut off at a state worth 8, they are 1 + 0.5 * 8, twice, and 4 + 0.5 * 8.
        ({"turnGamma": 0.5}, 8, [5 - 1, 5 - 2, 8 - 3]),
        # The one-step errors are 0 + 2 - 1, 1 + 0.5 * 3 - 2, and 4 - 3.
        ({"turnGamma": 0.5, "gaeLambda": 0}, 0, [1, 0.5, 1]),
        ({"turnGamma": 0.5, "gaeLambda": 0.5}, 0, [1 + 0.5 * 0.75, 0.5 + 0.25 * 1, 1]),
        ({"turnGamma": 1, "gamma": 0.5}, 0, [2.5 - 1, 5 - 2, 4 - 3]),
    ],
)
def test_gae(advantage, last_value, expected):
    assert estimate("ppo", [episode([1, 4], [2, 1], values=[1, 2, 3], last_value=last_value)], **advantage) == expected


@pytest.mark.parametrize(("last_value", "expected"), [(0, [0.75, -0.5, 0, -2]), (8, [1.25, 0.5, 2, 2])])
def test_bi_level_gae_knows_a_turn_that_earned_nothing(last_value, expected):
    # Over turns, the values are 2 and 4, and the errors 0 + 0.5 * 4 - 2 = 0, and 2 + 0.5 * last - 4.
    # Within a turn, the first token's error is 1, to which half of the last token's advantage is added.
    one = episode([0, 2], [2, 2], values=[1, 2, 3, 4], last_value=last_value)
    assert estimate("ppo", [one], biLevel=True, turnGamma=0.5, gaeLambda=0.5) == expected


def test_whitening_comes_before_the_clip():
    assert estimators.whiten_and_clip(floats([10, 12, 14]), True, None).tolist() == pytest.approx([-1, 0, 1], abs=1e-5)
    assert estimators.whiten_and_clip(floats([10, 12, 14]), True, 0.2).tolist() == [-0.2, 0, 0.2]
    assert estimators.whiten_and_clip(floats([3, 3]), True, None).tolist() == [0, 0]


@pytest.mark.parametrize(("share", "kept"), [(0.01, [3]), (0.5, [1, 3]), (0.75, [1, 2, 3]), (1, [0, 1, 2, 3])])
def test_the_variance_filter_keeps_the_groups_that_vary_most(share, kept):
    assert advantages.highest_variance_groups([[9, 9], [0, 2], [5, 6], [0, 3]], share) == kept


@pytest.mark.parametrize(
    ("name", "expected"),
    [("constant", [0.5, 1, 1, 1, 1]), ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]), ("cosine", [0.5, 1, 1, 0.75, 0.25])],
)
def test_schedules(name, expected):
    assert [schedules.rate_fraction(name, 2, step, 5) for step in range(1, 6)] == pytest.approx(expected)
