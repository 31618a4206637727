"""Users' rewards, in their real processes."""

import asyncio
import contextlib
import textwrap

import psutil
import pytest

from rljob.envs.scoring import Scorer
from rljob_api.spec import Reward


@pytest.fixture
def score(tmp_path):
    """Scores each completion in turn, or all at once, with the function `f` in the given source."""

    def run(source, completions=("reply",), together=False, more=(), **settings):
        (tmp_path / "mine.py").write_text(textwrap.dedent(source).lstrip("\n"))
        rewards = [Reward.model_validate(each) for each in ({"function": "mine:f", **settings}, *more)]

        async def all_of_them():
            with contextlib.closing(Scorer(rewards, tmp_path)) as scorer:
                calls = [scorer.score(each, {"answer": "4"}, [{"role": "user"}], "length") for each in completions]
                return await asyncio.gather(*calls) if together else [await call for call in calls]

        return asyncio.run(all_of_them())

    return run


@pytest.mark.parametrize(
    "source",
    [
        "def f(completion): return len(completion) - 4",
        "def f(stop_reason, row, messages, scale=1): return (stop_reason, row['answer'], len(messages)) == ('length', '4', 1)",
        "def f(**all): return len(all) / 4",
        "async def f(): return 1",
        "import asyncio\ndef f(): return asyncio.run(asyncio.sleep(0, 1))",
        "import numpy\ndef f():\n    print('noise')\n    return numpy.float32(1)",
        "from concurrent.futures import *\npool = ThreadPoolExecutor(1)\npool.submit(int).result()\ndef f(): return pool.submit(int, 1).result()",
    ],
)
def test_a_reward_takes_what_it_wants_by_name(score, source):
    assert score(source, timeout="20s")[0].reward == 1


def test_rewards_add_up_by_weight_and_none_does_not_apply(score):
    source = "def f(): return 0.5\ndef g(): return 3\ndef h(): return None"
    [scored] = score(source, weight=2, more=[{"function": "mine:g", "weight": -1}, {"function": "mine:h"}])
    assert (scored.reward, scored.parts) == (-2, {"mine:f": 0.5, "mine:g": 3})


@pytest.mark.parametrize(
    ("line", "phrases"),
    [
        ("1 / 0", ["ZeroDivisionError", "mine.py:4 in f"]),
        ("sys.exit(0)", ["SystemExit", "mine.py:4"]),
        ("return float('nan')", ["returned nan"]),
        ("return '1'", ["returned '1'"]),
        ("return None", ["none applies"]),
        ("row['Answer']", ["no column 'Answer', only answer"]),
        ("re.match('(a+)+$', 'a' * 99 + 'b')", ["within 2s", "mine.py:4"]),
        ("ctypes.string_at(0)", ["ended its process", "mine.py:4"]),
        ("os._exit(0)", ["ended its process"]),
    ],
)
def test_a_failing_reward_is_a_fault_that_costs_one_episode(score, line, phrases):
    source = f"import ctypes, os, re, sys\ndef f(completion, row):\n    if completion == 'bad':\n        {line}\n    return 1"
    bad, good = score(source, ["bad", "good"], timeout="2s")
    assert (bad.reward, good.reward) == (None, 1)
    assert all(phrase in bad.error for phrase in phrases), bad.error


def test_on_error_gives_a_score_instead(score):
    assert score("def f(): raise ValueError", onError=-1)[0].reward == -1


def test_calls_in_flight_have_processes_and_random_numbers_of_their_own_and_none_is_left(score):
    before = psutil.Process().children(recursive=True)
    source = "import time, numpy.random\ndef f():\n    time.sleep(0.5)\n    return numpy.random.rand()"
    assert len({each.reward for each in score(source, ["a"] * 8, together=True)}) == 8
    assert psutil.Process().children(recursive=True) == before


def test_a_process_that_leaks_is_replaced(score):
    source = "import os\nheld = []\ndef f(completion):\n    held.append(b'x' * int(completion))\n    return os.getpid()"
    first, second, third = (each.reward for each in score(source, ["1", "600000000", "1"]))
    assert first == second != third
