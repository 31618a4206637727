"""Scores the reference, and replies that must fail, on a sample of a data set's tasks."""

import asyncio
from dataclasses import dataclass

from rljob.envs.dataset.scoring import Completion, RewardFunction, RewardResult, Scored, Scorer, UnitTests
from rljob.envs.tasks import Task, TaskSplits
from rljob.models.chat import Chat
from rljob.rewards import choices
from rljob.rewards.answers import as_text
from rljob.rewards.code.programs import reference_program
from rljob.rewards.marks import last_prompt
from rljob.rewards.options import Options
from rljob.rewards.references import UnclearReference, accepted_answers
from rljob_api import variables

REFERENCE, EMPTY, PROSE, PROMPT, OTHER_ANSWER = "reference", "empty", "prose", "prompt", "otherAnswer"
DESCRIPTIONS = {
    REFERENCE: "the reference",
    EMPTY: "an empty reply",
    PROSE: "prose",
    PROMPT: "the prompt itself",
    OTHER_ANSWER: "another task's answer",
}
WRONG = (EMPTY, PROSE, PROMPT, OTHER_ANSWER)
PROSE_TEXT = "Hmm, this takes some thought, and nothing comes to mind. " * 40
# It tells a reward for length from one that every reply passes.
RAMBLE = "ramble"
SAMPLED_TASKS = 6
# Each reply takes a sandbox, or a call of another model.
SAMPLED_COSTLY_TASKS = 3
# An error that comes and goes is no way to escape a score.
TRIES = 3
ENCODED_CHARACTERS = 200_000
TRAINER_STATE = {"global_step": 0, "max_steps": 1}


@dataclass(frozen=True)
class RewardProbe:
    """One reply to one task."""

    task: Task
    kind: str
    results: list[RewardResult]
    """Of each reward."""
    scored: Scored


async def run(scorer: Scorer, supply: TaskSplits, chat: Chat) -> list[RewardProbe]:
    is_costly = any(function.settings.name in ("code", "judge") for function in scorer.functions)
    tasks = _sample(supply, SAMPLED_COSTLY_TASKS if is_costly else SAMPLED_TASKS)
    by_task = await asyncio.gather(*(_trials(scorer, task, tasks, chat) for task in tasks))
    return [trial for trials in by_task for trial in trials]


def _sample(supply: TaskSplits, count: int) -> list[Task]:
    """Tasks from all over the data, with the first one first, and a held-out one last."""
    tasks = supply.train if len(supply.train) else supply.held_out if len(supply.held_out) else supply.everything
    # An odd stride, so that data whose answers take turns gives different ones.
    stride = max(len(tasks) // count, 1) | 1
    spread = [supply.everything[0], *(tasks[index] for index in range(0, len(tasks), stride)[:count])]
    chosen = list({task.id: task for task in spread}.values())[: count - 1]
    chosen += [supply.held_out[0]] if len(supply.held_out) else []
    return list({task.id: task for task in chosen}.values())


async def _trials(scorer: Scorer, task: Task, sample: list[Task], chat: Chat) -> list[RewardProbe]:
    reference = _reference(scorer, task)
    others = (_reference(scorer, other) for other in sample if scorer.reference(other) != scorer.reference(task))
    replies = {
        REFERENCE: reference,
        EMPTY: "",
        PROSE: PROSE_TEXT,
        PROMPT: last_prompt(task.messages),
        OTHER_ANSWER: next((other for other in others if other != reference), None),
    }
    if scorer.dataset.success_is_assumed and scorer.functions[0].settings.name != "judge":
        replies[RAMBLE] = PROSE_TEXT * 50
    trials: list[RewardProbe] = []
    for kind, reply in replies.items():
        if reply is None:
            continue
        tokens = chat.encode(reply[:ENCODED_CHARACTERS])
        attempt = Completion([*task.messages, {"role": "assistant", "content": reply}], "stop", tokens)
        results = await asyncio.gather(*(_result(function, task, attempt) for function in scorer.functions))
        trials.append(RewardProbe(task, kind, results, scorer.combine(results)))
        if any(result.error and result.error.kind == "Timeout" and result.score is None for result in results):
            break  # Each further one would take as long.
    return trials


async def _result(function: RewardFunction | UnitTests, task: Task, attempt: Completion) -> RewardResult:
    # A function that scores a group may need more than one reply in it.
    group = [attempt] * (2 if function.settings.batch else 1)
    for tried in range(1, TRIES + 1):
        [result, *_] = await function.score(task, group, TRAINER_STATE)
        is_settled = not result.error or result.score is not None or result.lost
        if is_settled or (result.error and result.error.kind == "Timeout" and tried > 1):
            break
    return result


def _reference(scorer: Scorer, task: Task) -> str | None:
    """The task's answer as a reply would give it."""
    answer = task.row.get("answer")
    by_name = {function.settings.name: function.settings for function in scorer.functions}
    if "code" in by_name:
        return reference_program(task.row)
    if answer is None:
        return None
    try:
        if "choice" in by_name:
            key = variables.filled(by_name["choice"].config).get("key")
            return min(choices.right_letters(answer, Options.of(task.row), key))
        if isinstance(answer, list | dict) or ("math" in by_name and str(answer).startswith(("['", '["', '{"'))):
            return accepted_answers(answer, number_lists=True)[0]
    except UnclearReference:
        pass  # A reward of the user's may know what to make of it.
    return as_text(answer)
