"""Users' rewards, in their real processes."""

import asyncio
import contextlib
import textwrap

import psutil
import pytest

from rljob.envs.dataset.scoring import Completion, Scorer
from rljob.envs.tasks import Task
from rljob.usercode.base import CodeLocation
from rljob_api.spec import DatasetSpec


@pytest.fixture
def score(tmp_path):
    """Scores each completion in turn, or all at once, with the function `f` in the given source."""

    def run(source, completions=("reply",), together=False, more=(), conversational=False, **settings):
        (tmp_path / "mine.py").write_text(textwrap.dedent(source).lstrip("\n"))
        dataset = DatasetSpec.model_validate({"path": "-", "rewards": [{"function": "mine:f", **settings}, *more]})
        task = Task(
            "sums", "row 1", [{"role": "user", "content": "2+2?"}], {"prompt": "2+2?", "answer": "4"}, conversational
        )
        attempts = [
            Completion([*task.messages, {"role": "assistant", "content": reply}], "length", [7, 8])
            for reply in completions
        ]

        async def all_of_them():
            with contextlib.closing(Scorer(dataset, CodeLocation(tmp_path), 60)) as scorer:
                groups = [attempts] if together else [[attempt] for attempt in attempts]
                return [scored for group in groups for scored in await scorer.score(task, group, {"global_step": 5})]

        return asyncio.run(all_of_them())

    return run


@pytest.mark.parametrize(
    "source",
    [
        "def f(completion): return len(completion) - 4",
        "def f(stop_reason, row, messages, scale=1): return (stop_reason, row['answer'], len(messages)) == ('length', '4', 2)",
        "def f(**all): return len(all) / 9",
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
        ("row['Answer']", ["no column 'Answer', only prompt, answer"]),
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
    assert len({scored.reward for scored in score(source, ["a"] * 8, together=True)}) == 8
    assert psutil.Process().children(recursive=True) == before


def test_a_process_that_leaks_is_replaced(score):
    source = "import os\nheld = []\ndef f(completion):\n    held.append(b'x' * int(completion))\n    return os.getpid()"
    first, second, third = (scored.reward for scored in score(source, ["1", "600000000", "1"]))
    assert first == second != third


def test_config_gives_further_arguments_and_one_function_may_serve_twice(score):
    [scored] = score(
        "def f(max_length): return max_length",
        config={"maxLength": 1},
        more=[{"function": "mine:f", "config": {"max_length": 2}}],
    )
    assert scored.parts == {"mine:f": 1, "mine:f-2": 2}


@pytest.mark.parametrize(
    ("source", "conversational"),
    [
        ("def f(completions, answer, **kwargs): return [float(c == a) for c, a in zip(completions, answer)]", False),
        ("async def f(completions, **kwargs): return [c[0]['content'] == '4' for c in completions]", True),
        (
            """
            def f(prompts, completion_ids, trainer_state, log_metric):
                log_metric("a", 1)
                assert (prompts, completion_ids, trainer_state.global_step) == (["2+2?"] * 2, [[7, 8]] * 2, 5)
                return [0, 1]
            """,
            False,
        ),
    ],
)
def test_trls_signature_scores_a_group_in_one_call(score, source, conversational):
    assert [
        scored.reward for scored in score(source, ["5", "4"], together=True, batch=True, conversational=conversational)
    ] == [0, 1]


@pytest.mark.parametrize(
    ("source", "settings", "phrase"),
    [
        ("def f(completions): return [1]", {"batch": True}, "not a list of 2 scores"),
        ("def f(completions, solution): return [1, 1]", {"batch": True}, "takes solution, and the row has only"),
        ("def f(completions, **kwargs): return [1, 1]", {}, "set batch: true"),
        ("def f(row, limit=1): return 1", {"config": {"limt": 2}}, "no setting limt; its config takes limit"),
    ],
)
def test_a_wrong_signature_is_explained(score, source, settings, phrase):
    assert all(phrase in scored.error for scored in score(source, ["a", "b"], together=True, **settings))


def test_what_an_import_opened_is_not_shared_and_a_slow_import_is_no_part_of_a_call(score):
    source = """
        import time
        time.sleep(0.7)
        file = open(__file__, "rb", buffering=0)
        def f(completion):
            file.seek(int(completion))
            time.sleep(0.1)
            return file.tell()
    """
    offsets = [number % 7 for number in range(24)]
    assert [
        scored.reward for scored in score(source, list(map(str, offsets)), together=True, timeout="600ms")
    ] == offsets


def test_an_async_hang_names_the_line_that_waits(score):
    source = "import asyncio\nasync def wait():\n    await asyncio.sleep(999)\nasync def f():\n    await wait()"
    assert score(source, timeout="1s")[0].error.endswith("was stuck at mine.py:3 in wait")


def test_a_runaway_is_ended_before_it_takes_all_memory(score, monkeypatch):
    monkeypatch.setattr("rljob.machine.memory_bytes", lambda: 400 * 2**20)
    source = "import time\ndef f():\n    held = b'x' * 300_000_000\n    time.sleep(999)"
    assert "running out of memory at mine.py" in score(source)[0].error
