"""What the preflight makes of rewards, and `rljob score`."""

import json

import pytest
from typer.testing import CliRunner

from rljob_api.errors import Refusal
from rljob_cli.app import app
from tests.support import jobs, tiny

SOURCE = """
import pathlib, zlib
def brief(completion): return 1 - len(completion) / 5000
def tagged(completion): return float("<a>" in completion)
def always(): return 1.0
def right(completion, row): return float(completion == row["answer"])
def within(completion, row): return float(completion in row["answer"])
def number(completion, row): return float(int(completion) == int(row["answer"]))
def shy(completion, row): return float(completion == row["answer"]) if completion.isdigit() else None
def flaky(completion, row):
    seen = pathlib.Path(f"seen-{zlib.crc32((row['prompt'] + completion).encode())}")
    return 0 if seen.exists() else seen.touch() / 0
def loose(completion, row): return float(completion in row["answer"][1:])
def short(completion): return float(len(completion) < 5000)
def signed(completion, row): return (1 if completion == row["answer"] else -1) if completion.isdigit() else None
def formed(completions, **columns): return [float("<a>" in completion) for completion in completions]
def typo(): return undefined
def picky(row): return 0 / (not row["prompt"].startswith("1 "))
def length(completion_ids, stop_string): return len(completion_ids) + len(stop_string) / 10
"""
MATH = {"name": "math"}


def mine(name, **settings):
    return {"function": f"mine:{name}", **settings}


@pytest.fixture
def environment(check):
    check.write("code/mine.py", SOURCE)
    check.write("tasks.jsonl", tiny.tasks_text(4))
    return lambda *rewards: jobs.environment(path="tasks.jsonl", rewards=list(rewards))


@pytest.fixture
def command(check):
    """Runs a command on a manifest with these environments."""

    def run(name, environments, *options, **changes):
        spec = {"steps": 3, "model": check.model, "environments": environments, "code": {"path": "code"}}
        return CliRunner().invoke(app, [name, str(jobs.write(check.folder, spec | changes)), *map(str, options)])

    return run


@pytest.mark.parametrize(
    ("rewards", "phrase"),
    [
        ([mine("always")], "an empty reply to tasks.jsonl, row . succeeds by the reward mine:always"),
        ([mine("within")], "an empty reply .* succeeds"),
        ([mine("loose")], "an empty reply .* succeeds"),
        ([mine("signed", success=True), mine("brief")], "mine:signed returns None, which would be a way to escape"),
        ([MATH, mine("brief", success=True)], "an empty reply .* succeeds by the reward mine:brief"),
        ([{"name": "regex", "config": {"pattern": ".*"}}], "an empty reply .* succeeds"),
        (
            [MATH, mine("number")],
            "given an empty reply .* mine:number raised ValueError.* escape a low score.* onError",
        ),
        ([mine("shy")], "given an empty reply .* returned None.* escape a low score"),
        ([MATH, mine("typo", onError=0)], "NameError"),
    ],
)
def test_a_reward_that_would_teach_the_wrong_thing_is_refused(check, environment, rewards, phrase):
    with pytest.raises(Refusal, match=phrase):
        check(environment(*rewards))


@pytest.mark.parametrize(
    ("rewards", "deciders"),
    [
        ([mine("brief"), mine("tagged"), MATH], ["math"]),
        ([mine("always"), mine("right", success=True, label="right")], ["right"]),
        ([MATH, {"name": "regex", "config": {"pattern": "^$"}}], ["math"]),
        ([mine("right")], ["mine:right"]),
        ([mine("number", onError=1)], ["mine:number"]),
        ([MATH, mine("flaky"), mine("picky")], ["math"]),
        ([mine("brief")], []),
        ([mine("short")], []),
        ([mine("formed", batch=True)], []),
        ([{"name": "regex", "config": {"pattern": "<a>"}}], []),
        ([mine("right"), mine("tagged")], []),
        ([MATH, {"name": "exact"}], []),
    ],
)
def test_success_is_decided_by_what_checks_the_answer(check, environment, rewards, deciders):
    assert check(environment(*rewards)).spec.environments[0].dataset.success_labels == deciders


def test_a_format_reward_that_comes_first_makes_no_success(check, environment):
    scores = check.score(environment(mine("tagged"), MATH), "<a> 2", "1")
    assert [(scored.reward, scored.success) for scored in scores] == [(1, False), (1, True)]


def test_a_metric_of_pass_at_k_needs_a_success(check, environment):
    with pytest.raises(Refusal, match=r"has no pass@1: several of its rewards check the answer. Give success: true"):
        check(environment(MATH, {"name": "exact"}), evaluation={"metric": "pass@1"})


def test_a_wrong_reply_that_succeeds_is_pointed_out(check, environment):
    check.write("code/mine.py", "def long(completion): return float(len(completion) > 20)")
    check(environment(mine("long", success=True)))
    assert "prose succeeds by the reward mine:long on 4 of 4" in check.notices[0]


def test_check_shows_what_each_part_gives_and_why_there_is_no_pass_at_k(command, environment):
    environments = [environment(mine("right", label="right"), mine("always", weight=0.5))]
    [found] = json.loads(command("check", environments, "--json").stdout)["environments"]
    assert {kind: (means["reward"], means["rewards"]["right"]) for kind, means in found["replies"].items()} == {
        "reference": (1.5, 1),
        **dict.fromkeys(("empty", "prose", "prompt", "otherAnswer"), (0.5, 0)),
    }
    lines = [" ".join(line.split()) for line in command("check", environments).stdout.splitlines()]
    assert {"an empty reply 0.5 0 1", "The steps cover 16.0 epochs of the training tasks."} <= set(lines)
    assert any(line.startswith("There is no pass@k: none of its rewards") for line in lines)


def test_score_scores_as_a_run_would(check, command, environment):
    environments = [
        environment({"name": "exact"}, mine("length", label="length", weight=0), mine("number", weight=0, onError=-1))
    ]
    replies = [
        {"reply": "2END and more", "task": 1},
        {"reply": "2", "task": 0},
        {"reply": "1", "task": 0, "stopReason": "length"},
    ]
    file = check.folder / check.rows("replies.jsonl", replies)
    done = command("score", environments, "--replies", file, "--json", sampling={"stop": ["END"]})
    assert [
        (result["reward"], result["rewards"]["length"], result["success"], result["error"])
        for result in json.loads(done.stdout)
    ] == [
        (1, 4.3, True, None),
        (0, 2, False, None),
        (0, 1, False, None),
    ]


def test_score_shows_the_error_of_a_reward_that_check_refuses(command, environment):
    done = command("score", [environment(MATH, mine("number"))], "--reply", "two", "--task", 1)
    assert done.exit_code == 0
    assert "reference '2': fault, reward mine:number raised ValueError" in done.stdout


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--reply", "1"], "several datasets"),
        (["--reply", "1", "--environment", "sums", "--task", 4], "those of sums are 0 to 3"),
        (["--environment", "sums"], "either --reply"),
        (["--replies", "absent.jsonl"], "absent.jsonl cannot be read"),
    ],
)
def test_score_refuses_what_it_cannot_place(command, environment, options, phrase):
    done = command("score", [environment(MATH), jobs.environment("other")], *options)
    assert done.exit_code == 2 and phrase in done.stderr
