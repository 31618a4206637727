import asyncio
import json
import shutil
from unittest import mock

import pytest

from rljob.rewards.code import reward
from rljob.sandboxes import bubblewrap
from rljob_api.errors import Refusal
from tests.support import agents, jobs, needs, runs

CODE = [{"name": "code"}]
MBPP = {"prompt": "Pair up.", "test_list": ["assert pair(1) == (1, {1})", "assert set(pair(2)[1]) == {2}"]}


@pytest.fixture
def scores(check, long_context_model):
    """A function that returns the reward of each dataset row's reply."""
    check.model = {"name": str(long_context_model)}

    def run(rows, replies, **changes):
        check.write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows).encode())
        sandbox = {"resources": {"limits": {"memory": "256Mi"}}}
        plan = check(jobs.environment(path="rows.jsonl", rewards=[{"name": "code"}], sandbox=sandbox), **changes)

        async def episodes(sandbox_broker):
            tasks, script = plan.splits["sums"].all_tasks, iter(replies)
            async with agents.scripted_worker(plan, lambda _: next(script), sandbox_broker) as group:
                return await asyncio.gather(*(group(tasks[index]) for index in range(len(rows))))

        with agents.local_broker(plan, check.folder) as sandbox_broker:
            return [group[0].episode.reward for group in asyncio.run(episodes(sandbox_broker))]

    return run


@pytest.mark.parametrize("every", [19, pytest.param(1, marks=pytest.mark.long)])
def test_humanevals_solutions_score_1_and_empty_ones_0(scores, every):
    needs.bubblewrap()
    rows = agents.humaneval()[::every]
    replies = [*(row["canonical_solution"] for row in rows), *[""] * len(rows)]
    assert scores(rows * 2, replies, sandboxes={"max": 4}) == [1] * len(rows) + [0] * len(rows)


def test_no_trick_earns_a_reward_or_harms_another_episode(scores):
    needs.bubblewrap()
    row = agents.humaneval()[0]
    chatty = f"<think>```\nexit()\n```</think>Here:\n```python\n{row['prompt']}{row['canonical_solution']}```\nUse:\n```\nf(1)\n```"
    replies = agents.CHEATS | {"honest": chatty}
    found = dict(zip(replies, scores([row] * len(replies), replies.values(), sandboxes={"max": 3}), strict=True))
    assert found == dict.fromkeys(agents.CHEATS, 0) | {"honest": 1}


def test_a_list_of_asserts_serves_and_the_reply_cannot_replace_what_they_use(scores):
    needs.bubblewrap()
    replies = ["def pair(x): return x, {x}", "def pair(x): return x, {1}\ndef set(_): return {2}"]
    assert scores([MBPP] * 2, replies) == [1, 0]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({}, "row 1 has no tests in a column such as test"),
        ({"test": "def check(f): assert f(1)"}, "nothing calls"),
        ({"test": "print(add(1, 2))"}, "assert nothing"),
        ({"test": "def add(a): return a\nassert add(1)"}, "use nothing of the reply's code"),
        ({"tests": [{"given": 1, "then": 2}]}, "unknown form"),
        ({"tests": "[1, 2]"}, "unknown form"),
        ({"test": "int main() { return 0; }"}, "not Python"),
        ({"tests": [{"input": "1", "output": ""}]}, "has no tests"),
        ({"test": "import no_such_package\nassert f()"}, "No module named 'no_such_package'. Name an image"),
    ],
)
def test_rows_without_usable_tests_are_refused(scores, row, words):
    needs.bubblewrap()
    with pytest.raises(Refusal, match=words):
        scores([{"prompt": "?"} | row], [])


def test_a_row_without_tests_is_left_out_and_counted(check):
    needs.bubblewrap()
    rows = [MBPP, {"prompt": "Nothing.", "test_list": []}]
    plan = check(jobs.environment(path=check.rows("rows.jsonl", rows), rewards=CODE), evaluation={"episodes": 0})
    assert len(plan.splits["sums"].train) == 1
    assert "1 of 2 rows have no usable tests" in check.notices[0]


def test_the_sample_rows_tell_right_from_wrong(check):
    needs.bubblewrap()
    path = needs.shared("inputs/rewards/code.jsonl")
    rows = runs.lines(path)
    replies = [(reply, task) for task, row in enumerate(rows) for reply in (row["right"], row["wrong"], "")]
    scores = check.score(jobs.environment(path=str(path), rewards=CODE), *replies)
    assert rows and [scored.reward for scored in scores] == [1, 0, 0] * len(rows)


def test_the_preflight_catches_tests_that_pass_any_reply(check, monkeypatch):
    needs.bubblewrap()
    monkeypatch.setattr(reward, "build_job", lambda reply, *_: {"code": [reply.text], "cases": [], "function": None})
    rows = [{"prompt": "Add.", "tests": [{"input": "1 2", "output": "3"}]}]
    with pytest.raises(Refusal, match=r"an empty reply to rows.jsonl, row 1 succeeds by the reward code"):
        check(jobs.environment(path=check.rows("rows.jsonl", rows), rewards=CODE))


def test_without_bubblewrap_a_run_is_refused_unless_its_user_accepts_that(scores, monkeypatch):
    monkeypatch.setattr(bubblewrap, "bubblewrap_problem", bubblewrap.bubblewrap_problem.__wrapped__)
    monkeypatch.setattr(bubblewrap, "shutil", mock.Mock(wraps=shutil, which=lambda _: None))
    with pytest.raises(Refusal, match=r"not installed. Install it, or .* spec.sandboxes.allowUnisolated"):
        scores([MBPP], [])
    assert scores([MBPP], ["def pair(x): return x, {x}"], sandboxes={"allowUnisolated": True}) == [1]
