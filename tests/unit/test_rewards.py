import pytest

from rljob import rewards
from tests.support import needs, runs


@pytest.mark.parametrize(
    ("answer", "reply", "score"),
    [
        ("42", "It is 42.", 1),
        (42, "41", 0),
        ("42", "", 0),
        ("1,000", "1000", 1),
        (-7.0, "3 - 10 = -7", 1),
        ("-7", "7", 0),
        (1e-05, "0.00001", 1),
        ("2 + 2 = 4\n#### 1,200", "so $1200", 1),
        ("18", "9 * 2 = 18\n#### 19", 0),
        ("18", "#### 1. Eggs\nShe makes 18", 1),
        (r"\frac{1}{2}", r"\boxed{0.5}", 1),
        (r"2\sqrt{2}", r"\boxed{2}", 0),
        (r"Adding up, we get $\boxed{x+1}$.", r"$1 + x$", 1),
        ("5", "<think>maybe 5</think>I do not know", 0),
        ("5", "<think>maybe 5", 0),
        ("5", r"<think>\boxed{4}</think>5", 1),
    ],
)
def test_math(answer, reply, score):
    assert rewards.math(reply, {"answer": answer}) == score


def test_math_agrees_with_gsm8ks_authors():
    rows = runs.lines(needs.shared("data/gsm8k/model_solutions_400.jsonl"))
    agreed = [
        rewards.math(each["solution"], {"answer": row["ground_truth"].rpartition("A:")[2]}) == each["is_correct"]
        for row in rows
        for each in row.values()
        if isinstance(each, dict)
    ]
    print(f"{sum(agreed)} of {len(agreed)}")
    assert len(agreed) == 1600
    assert sum(agreed) >= 0.99 * 1600


@pytest.mark.parametrize("split", ["train", "test"])
def test_every_gsm8k_reference_solution_scores_1(split):
    rows = runs.lines(needs.shared(f"data/gsm8k/{split}.jsonl"))
    assert [row["answer"] for row in rows if rewards.math(row["answer"], row) != 1] == []
