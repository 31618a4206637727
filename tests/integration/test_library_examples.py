"""The examples for reasoning-gym, GEM and TextArena, with the real libraries."""

import asyncio
import itertools
import os
import re
import sys
from pathlib import Path

import filelock
import pytest

from rljob.driver import preflight
from rljob.jobs.inputs.workspace import Workspace
from rljob.usercode import requirements
from rljob.usercode.base import CodeLocation
from rljob_cli import manifests
from tests.support import agents, needs, runs

EXAMPLES = needs.ROOT / "examples"
CACHE = Path(os.environ.get("RLJOB_CACHE", Path.home() / ".cache/rljob"))


def cached_packages(requirement):
    """Installs a requirement as a job does, but only once on a machine. Returns its folder."""
    folder = CACHE / f"{requirement}-{sys.implementation.cache_tag}"
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "installed").exists():
            location = CodeLocation()
            requirements.install(requirements.resolve([requirement], location), [requirement], location, folder)
            (folder / "installed").touch()
    return folder


@pytest.fixture
def play(long_context_model, monkeypatch):
    """A function that plays an example's first held-out task once for each policy, and returns the episodes.

    A policy takes the text of the prompt, and returns the reply.
    """

    def run(name, *policies):
        file = EXAMPLES / f"{name}.yaml"
        [requirement] = manifests.load(file, []).spec.code.requirements
        monkeypatch.setenv("PYTHONPATH", str(cached_packages(requirement)), prepend=os.pathsep)
        changes = [f"spec.model.name={long_context_model}", "spec.trainer=null", "spec.code.requirements=null"]
        plan = preflight.check(manifests.load(file, changes).spec, Workspace(EXAMPLES, local=True), lambda _: None)
        task = next(iter(plan.splits.values())).held_out[0]

        async def episodes():
            def reply_to(request):
                return policies[len(played)](plan.chat.decode(request.prompt.tokens))

            played = []
            async with agents.scripted_worker(plan, reply_to) as run_group:
                for _ in policies:
                    [rollout] = await run_group(task)
                    played.append(rollout.episode)
            return played

        return asyncio.run(episodes())

    return run


def test_reasoning_gym_pays_for_the_right_answer_however_long_the_reasoning(play):
    def replying(template):
        def policy(prompt):
            terms = re.search(r"problem: (.*) =", prompt)[1].replace(" ", "")
            return template.format(sum(map(int, re.findall(r"[+-]?\d+", terms))))

        return policy

    right = ["<answer>{}</answer>", "Let me think. " * 20 + "<answer> {} </answer>"]
    wrong = ["{}", "<answer>{}0</answer>", "<answer>1 or {} or 2</answer>", "<answer></answer>"]
    episodes = play("reasoning-gym", *map(replying, right + wrong))
    assert [(episode.reward, episode.success) for episode in episodes] == [(1, True)] * 2 + [(0, False)] * 4


def sudoku_move(prompt):
    """Returns a move that the last board in the prompt forces."""
    board = [re.findall(r"[.\d]", row) for row in re.findall(r"^R\d (.*)", prompt, re.MULTILINE)[-4:]]
    for row, column in itertools.product(range(4), repeat=2):
        square = {board[row // 2 * 2 + down][column // 2 * 2 + right] for down in (0, 1) for right in (0, 1)}
        digits = set("1234") - square - set(board[row]) - {line[column] for line in board}
        if board[row][column] == "." and len(digits) == 1:
            return rf"\boxed{{{row + 1} {column + 1} {digits.pop()}}}"
    pytest.fail("no move is forced")


def test_gem_shows_the_board_and_a_solved_one_is_a_success(play):
    solved, again, invalid = play("gem", sudoku_move, sudoku_move, lambda _: "Hello")
    assert (solved.reward, solved.success, solved.stop_reason) == (pytest.approx(1), True, "terminated")
    assert again.messages == solved.messages
    assert (invalid.reward, invalid.success, invalid.stop_reason) == (-0.1, False, "terminated")


def bisecting_guess(prompt):
    """Returns the middle of the numbers that the hints leave, after thinking about another move."""
    low = 1
    high = 20
    for guess, hint in re.findall(r"</think>\[(\d+)\].*?is (higher|lower)", prompt, re.DOTALL):
        if hint == "higher":
            low = int(guess) + 1
        else:
            high = int(guess) - 1
    return f"<think>Not [99].</think>[{(low + high) // 2}]"


def test_textarena_shows_each_message_once_and_its_longest_game_ends(play):
    [secret] = re.findall(r"\[(\d+)\]$", play("textarena", bisecting_guess)[0].messages[-2]["content"])
    wrong_guesses = [f"[{number}]" for number in range(1, 21) if number != int(secret)]
    slowest = iter(reply for guess in wrong_guesses for reply in ("No move.", guess))
    won, longest = play("textarena", bisecting_guess, lambda _: next(slowest))

    assert (won.reward, won.success, won.stop_reason) == (1, True, "terminated")
    observations = [message["content"] for message in won.messages[2:-1:2]]
    assert observations and all(re.fullmatch(r"The target number is \w+\.", text) for text in observations)
    assert (longest.stop_reason, longest.turns, longest.success) == ("terminated", 22, False)


@pytest.mark.long
@pytest.mark.parametrize("name", ["reasoning-gym", "gem", "textarena"])
def test_an_example_installs_its_library_and_trains_at_a_small_size(tmp_path, long_context_model, name):
    small = {
        "steps": 2,
        "model.name": long_context_model,
        "algorithm.groupsPerStep": 2,
        "algorithm.groupSize": 2,
        "sampling.maxNewTokens": 8,
        "evaluation.episodes": 2,
        "inference.engine": "transformers",
        "trainer": "null",
    }
    changes = [f"--set=spec.{path}={value}" for path, value in small.items()]
    done = runs.rljob("run", EXAMPLES / f"{name}.yaml", "--output", tmp_path, *changes)
    assert done.returncode == 0, done.stderr + runs.logs(tmp_path)
    assert [(line["scored"], line["faulted"]) for line in runs.lines(tmp_path / "metrics.jsonl")] == [(4, 0)] * 2
