"""Probes a dataset's rewards: scores the reference answer, and replies that must fail, on a sample of its tasks."""

import asyncio
from dataclasses import dataclass

from rljob.envs.dataset.scoring import CombinedScore, Completion, Reward, RewardResult, Scorer
from rljob.envs.tasks import Task, TaskSplits
from rljob.models.chat import ChatTokenizer
from rljob.rewards import choices
from rljob.rewards.answers import as_text
from rljob.rewards.code.programs import reference_program
from rljob.rewards.markers import last_prompt
from rljob.rewards.options import ChoiceOptions
from rljob.rewards.references import UnclearReference, accepted_answers
from rljob_api import variables

# The kinds of probe reply.
REFERENCE = "reference"
EMPTY = "empty"
PROSE = "prose"
PROMPT = "prompt"
OTHER_ANSWER = "otherAnswer"
# This kind only serves to distinguish a reward for length from one that every reply passes. It is not reported.
LONG_PROSE = "ramble"
WRONG_KINDS = (EMPTY, PROSE, PROMPT, OTHER_ANSWER)
DESCRIPTIONS = {
    REFERENCE: "the reference",
    EMPTY: "an empty reply",
    PROSE: "prose",
    PROMPT: "the prompt itself",
    OTHER_ANSWER: "another task's answer",
}
PROSE_TEXT = "Hmm, this takes some thought, and nothing comes to mind. " * 40
SAMPLED_TASKS = 6
# Fewer tasks are sampled if scoring each reply takes a sandbox, or a call to another model.
SAMPLED_COSTLY_TASKS = 3
# A reward that raises is called again, because the policy cannot exploit an intermittent error.
MAX_CALLS = 3
# Only this much of a probe reply is tokenised for `completion_ids`.
MAX_TOKENISED_CHARACTERS = 200_000
TRAINER_STATE = {"global_step": 0, "max_steps": 1}


@dataclass(frozen=True)
class RewardProbe:
    """How the rewards scored one made-up reply to one task."""

    task: Task
    kind: str
    """The kind of reply, such as `REFERENCE` or `EMPTY`."""
    results: list[RewardResult]
    """The result of each reward, in the order of `Scorer.functions`."""
    scored: CombinedScore


async def run(scorer: Scorer, splits: TaskSplits, chat: ChatTokenizer) -> list[RewardProbe]:
    """Scores every kind of probe reply on a sample of the tasks."""
    is_costly = any(function.settings.name in ("code", "judge") for function in scorer.functions)
    tasks = _sample_tasks(splits, SAMPLED_COSTLY_TASKS if is_costly else SAMPLED_TASKS)
    probes_by_task = await asyncio.gather(*(_probe_task(scorer, task, tasks, chat) for task in tasks))
    return [probe for probes in probes_by_task for probe in probes]


def _sample_tasks(splits: TaskSplits, count: int) -> list[Task]:
    """Returns up to `count` tasks: the first one, others spread evenly over the data, and a held-out one."""
    tasks = splits.train or splits.held_out or splits.all_tasks
    # The stride is odd, so that data whose answers alternate yields different ones.
    stride = max(len(tasks) // count, 1) | 1
    spread = [splits.all_tasks[0], *(tasks[index] for index in range(0, len(tasks), stride)[:count])]
    chosen = _unique(spread)[: count - 1]
    if splits.held_out:
        chosen.append(splits.held_out[0])
    return _unique(chosen)


def _unique(tasks: list[Task]) -> list[Task]:
    return list({task.id: task for task in tasks}.values())


async def _probe_task(scorer: Scorer, task: Task, sample: list[Task], chat: ChatTokenizer) -> list[RewardProbe]:
    """Scores each kind of reply to `task`. The other tasks of `sample` provide a wrong answer."""
    reference = _reference_reply(scorer, task)
    other_answers = (
        _reference_reply(scorer, other) for other in sample if scorer.reference(other) != scorer.reference(task)
    )
    replies = {
        REFERENCE: reference,
        EMPTY: "",
        PROSE: PROSE_TEXT,
        PROMPT: last_prompt(task.messages),
        OTHER_ANSWER: next((answer for answer in other_answers if answer != reference), None),
    }
    if scorer.dataset.success_is_assumed and scorer.functions[0].settings.name != "judge":
        replies[LONG_PROSE] = PROSE_TEXT * 50
    probes: list[RewardProbe] = []
    for kind, reply in replies.items():
        if reply is None:
            continue
        tokens = chat.encode(reply[:MAX_TOKENISED_CHARACTERS])
        completion = Completion([*task.messages, {"role": "assistant", "content": reply}], "stop", tokens)
        results = await asyncio.gather(
            *(_score_with_retries(function, task, completion) for function in scorer.functions)
        )
        probes.append(RewardProbe(task, kind, results, scorer.combine(results)))
        if any(_timed_out(result) and result.score is None for result in results):
            break  # Each further reply would take just as long.
    return probes


async def _score_with_retries(function: Reward, task: Task, completion: Completion) -> RewardResult:
    """Calls one reward, and retries after an error that would be a fault of the user's code."""
    # A batch function may need more than one reply in its group.
    group = [completion] * (2 if function.settings.batch else 1)
    for call_number in range(1, MAX_CALLS + 1):
        [result, *_] = await function.score(task, group, TRAINER_STATE)
        is_final = not result.error or result.score is not None or result.lost
        if is_final or (_timed_out(result) and call_number > 1):
            break
    return result


def _timed_out(result: RewardResult) -> bool:
    return result.error is not None and result.error.kind == "Timeout"


def _reference_reply(scorer: Scorer, task: Task) -> str | None:
    """Returns the task's reference answer in the form that a reply would give it, or None if the task has none."""
    answer = task.row.get("answer")
    rewards_by_name = {function.settings.name: function.settings for function in scorer.functions}
    if "code" in rewards_by_name:
        return reference_program(task.row)
    if answer is None:
        return None
    try:
        if "choice" in rewards_by_name:
            key = variables.substitute(rewards_by_name["choice"].config).get("key")
            return min(choices.correct_letters(answer, ChoiceOptions.from_row(task.row), key))
        is_collection_as_text = "math" in rewards_by_name and str(answer).startswith(("['", '["', '{"'))
        if isinstance(answer, list | dict) or is_collection_as_text:
            return accepted_answers(answer, number_lists=True)[0]
    except UnclearReference:
        pass  # A user's reward function may still understand the answer.
    return as_text(answer)
