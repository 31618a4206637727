import pytest
from hypothesis import given
from hypothesis import strategies as st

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
        *[(answer, "-7.5", 1) for answer in ("\u22127.5", "7.5-", "-7,5", "-7.5E+00", "-7,5e0", "-\uff17.\uff15")],
        *[(answer, "12345.5", 1) for answer in ("12,345.5", "12.345,5", "12\u00a0345,5", "12'345.5", "1.23455E+04")],
        ("12,5", "12", 0),
        *[("2", f"So:\n#### {reply}", 0) for reply in (r"2\sqrt{3}", r"2\pi", "2x+1")],
        (r"2\sqrt{3}", "So:\n#### 2\\sqrt{3}", 1),
        ("18", "<answer>18</answer>\nI used 3 steps.", 1),
        ("18", "#### $18\nI hope this helps with all 3 parts.", 1),
        ("1000", "1,000.", 1),
        ("0,125", "0.125", 1),
        ("1,2", r"\boxed{2, 1}", 1),
        ("2\u00b2", "22", 0),
        ("-7", "It is \u22127", 1),
        (["1/3", "0.33"], "0.33", 1),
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
        rewards.math(attempt["solution"], {"answer": row["ground_truth"]}) == attempt["is_correct"]
        for row in rows
        for attempt in row.values()
        if isinstance(attempt, dict)
    ]
    print(f"{sum(agreed)} of {len(agreed)}")
    assert len(agreed) == 1600
    assert sum(agreed) >= 0.99 * 1600


@pytest.mark.parametrize("split", ["train", "test"])
def test_every_gsm8k_reference_solution_scores_1(split):
    rows = runs.lines(needs.shared(f"data/gsm8k/{split}.jsonl"))
    assert [row["answer"] for row in rows if rewards.math(row["answer"], row) != 1] == []


RIGHT = {
    "42": [
        r"\boxed{6 \times 7 = 42}",
        "**Final Answer**\n\n$$\n42\n$$",
        "The answer is 42, not 41.",
        "She earns **$42** in 7 days.",
        "Over 6 weeks she reads 42 books in total. Would you like more?",
        "42 is larger than 17.",
        "The answer is forty-two.",
        r"\boxed{41}. Wait, that is off by one. Final answer: 42",
        r"\boxed{x = 042}",
        "**Answer:** The 10th term is 42. ✅",
        '{"reasoning": "6 times 7", "answer": "42"}',
        "She makes $42 a day after selling 3.",
        "The number of those who do not play is 42, including 12 children.",
        "Answer: There are 6 boxes. Each has 7 pens. So there are 42.",
        "\\boxed{42}\nThe answer is rounded to 2 places. If order mattered, the answer would be 84.",
        r"\boxed{\textbf{(C) } \color{red}{42}}",
        r"\boxed{\text{Tom has 42 apples.}}",
        "The answer is 41. Hmm, that's wrong. It should be 42.",
    ],
    "1817517": [r"\boxed{1{,}817{,}517}", r"1.817517 \times 10^6"],
    "5000000": ["About 5 million people."],
    r"\frac13": ["0.333333", r"0.\overline{3}", "The answer is 1/3, or 2/6.", r"\boxed{\dfrac{1}{3} \approx 0.33}"],
    "1.6e-19": [r"\boxed{1.6 \times 10^{-19} \text{ C}}", "1.60 × 10⁻¹⁹"],
    r"2\sqrt{2}": [r"Answer: \sqrt{8}", "2√2", "2.828427", r"\boxed{2\sqrt{2} \text{ cm}}"],
    r"5\text{ m}": ["5", "It is 5 metres long.", r"\boxed{500\,\mathrm{cm}}"],
    r"25\%": ["25", "0.25", "25 percent"],
    r"90^\circ": ["90", "90°", "The angle is 90 degrees."],
    "4:30 p.m.": ["16:30", "She arrives at 4:30 PM."],
    "2024-03-04": ["The answer is March 4th, 2024."],
    r"\text{Evelyn}": ["evelyn", "The fastest is Evelyn."],
    "52_8": [r"\boxed{52_{8}}", "52"],
    "xy": ["yx"],
    "(1, 2]": [r"\boxed{1 < x \le 2}"],
    "1, -2": [r"x = \boxed{-2} or x = \boxed{1}"],
    "['7', '8']": ["8"],
    '{"ground_truth": 7}': ["7"],
}
WRONG = {
    "42": [
        *(
            rf"\boxed{{{undone}}}"
            for undone in (r"6 \cdot 7", r"\frac{84}{2}", r"\sqrt{1764}", "40 + 2", r"\binom{42}{1}")
        ),
        "The answer is 6 times 7.",
        "What is 84 - 42?",
        "Find the largest divisor of 42.",
        r"\boxed{41} or \boxed{42}",
        "The answer is 42 or 43.",
        "40\n41\n42",
        "It is less than 42.",
        "I don't think the answer is 42.",
        "The answer is 42. Actually, it is 43.",
        r"\boxed{41 \approx 42}",
        r"\boxed{x > 42}",
        r"not \boxed{42}",
        r"\boxed{42} or 43",
        "The answer is 42. Or maybe 43.",
        "The answer is 42 choose 3.",
        "The answer is 42 minutes 30 seconds.",
        "It takes 6 hours to travel 42 miles.",
        "It cannot be 42.",
        "42bb",
        "42 thousand",
        "42_8",
    ],
    "1817517": ["1817518", "1817517.4"],
    "1024": ["2^{10}"],
    r"\frac13": ["0.33"],
    "1e-12": ["0", "2e-12"],
    r"\pi \times 10^{-12}": ["0.0", r"2\pi \times 10^{-12}"],
    "(1e-9, 2)": ["(0.0, 2)"],
    "(0.000000001, 2)": ["(0.0, 2)"],
    "2ab": ["2"],
    "x = 5": ["y = 5"],
    r"5\text{ cm}^2": [r"5\text{ cm}"],
    "5 apples": ["5 pears"],
    r"25\%": [r"0.25\%"],
    "3:15": ["1:05", "0.2"],
    "2017": ["2024-04-03"],
    "3/4/2024": ["4/3/2024"],
    "stop": ["pots"],
    "5 mW": ["5 MW"],
    "x + 1": [r"\boxed{9^{9^{9^9}}}"],
}


def pairs(table):
    return [(answer, reply) for answer, replies in table.items() for reply in replies]


@pytest.mark.parametrize(("answer", "reply"), pairs(RIGHT))
def test_a_right_reply_scores_1(answer, reply):
    assert rewards.math(reply, {"answer": answer}) == 1


@pytest.mark.parametrize(("answer", "reply"), pairs(WRONG))
def test_a_wrong_reply_scores_0(answer, reply):
    assert rewards.math(reply, {"answer": answer}) == 0


@pytest.mark.parametrize(
    ("config", "answer", "reply"),
    [
        ({"allow_unevaluated": True}, "1024", r"\boxed{2^{10}}"),
        ({"allow_unevaluated": True}, "42", r"\boxed{\frac{84}{2}}"),
        ({"tolerance": 0.01}, "1.6e-19", "1.61e-19"),
        ({"tolerance": 0.01}, r"\pi", "3.14"),
        ({"decimal_mark": ","}, "18.000", "18000"),
    ],
)
def test_what_only_the_config_allows(config, answer, reply):
    assert (rewards.math(reply, {"answer": answer}), rewards.math(reply, {"answer": answer}, **config)) == (0, 1)


@pytest.mark.parametrize(
    ("prompt", "answer", "copied"),
    [
        ("Simplify 6/8.", "3/4", r"\boxed{\frac{6}{8}}"),
        ("Factor $ab+5b+2a+10$.", "(a+5)(b+2)", r"\boxed{ab+5b+2a+10}"),
        ("The larger of these two: 23, then 71", "71", "The larger of these two: 23, then 71"),
    ],
)
def test_the_question_is_not_its_own_answer(prompt, answer, copied):
    messages = [{"role": "user", "content": prompt}]
    assert [rewards.math(reply, {"answer": answer}, messages=messages) for reply in (copied, answer)] == [0, 1]


def test_no_prompt_of_rolls_benchmarks_scores_as_its_own_reply_and_every_answer_does():
    rows = runs.lines(needs.shared("data/roll/math_benchmarks_120.jsonl"))
    assert len(rows) == 120
    for row in rows:
        task = {"answer": row["ground_truth"]}
        assert (rewards.math(row["prompt"], task), rewards.math(rf"\boxed{{{row['ground_truth']}}}", task)) == (0, 1)


PIECES = [
    "\\boxed{",
    "}",
    "{",
    "$",
    "\\frac",
    "/",
    "0",
    "9",
    "1e999",
    "^",
    "answer is ",
    "####",
    "=",
    ":",
    ".",
    "\n",
    " m",
    "B",
    "(",
    ")",
    "%",
    "²",
    "\\approx",
    "_",
]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.sampled_from(["stop", "length"]))
def test_no_reply_makes_a_built_in_reward_raise(reply, stop_reason):
    for answer in ("7", "7 m", "4:30", "No"):
        assert rewards.math(reply, {"answer": answer}, stop_reason=stop_reason) in (0, 1)
    for reward in (rewards.exact, rewards.regex, rewards.choice):
        assert reward(reply, {"answer": "B"}, stop_reason=stop_reason) in (0, 1)
