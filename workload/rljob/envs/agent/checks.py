"""The preflight of an agent: one sandbox for its image, set-up, command and solution, or one for every solution."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import replace

from rljob.algorithms.distribution import Distribution
from rljob.envs.agent import trial
from rljob.envs.agent.runner import AgentRunner
from rljob.envs.agent.task import AgentTask, TaskStep, definition_of
from rljob.envs.base import CheckContext
from rljob.envs.conversation import Sampler
from rljob.envs.tasks import TaskSplits, TaskSubset
from rljob.episodes import Reply
from rljob.inference.engine import Decoding, SampleRequest
from rljob.sandboxes.client import Sandbox
from rljob.sandboxes.errors import Fault
from rljob_api.base import seconds
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import LanguageSpec, Sandboxes

NAMED = 5


class _Called(Exception):
    """The agent has got as far as the model."""


def all_definitions(supply: TaskSplits) -> Iterator[AgentTask]:
    apart = isinstance(supply.held_out, TaskSubset) and supply.held_out.tasks is not supply.everything
    for tasks in (supply.everything, supply.held_out) if apart else (supply.everything,):
        yield from (definition_of(tasks[index]) for index in range(len(tasks)))


async def check_agent(player: AgentRunner, spec: LanguageSpec, context: CheckContext) -> str:
    """Returns the first prompt, as the model sees it."""
    place, notice, prompts = context.location, context.notice, list[str]()
    wanted = (spec.sandboxes or Sandboxes()).check_solutions
    work = definition_of(context.splits.everything[0])
    solves = work.has_solution and wanted == "first"

    async def generate(request: SampleRequest) -> Reply:
        prompts.append(context.chat.tokenizer.decode(list(request.prompt.tokens)))
        raise _Called

    async def act(box: Sandbox, step: TaskStep) -> None:
        if step is work.steps[0]:
            policy = Sampler(context.chat, generate, Decoding(Distribution(), 1), context.max_length, 0)
            soon = replace(step.agent, seconds=min(step.agent.seconds, seconds(spec.timeouts.call)))
            with contextlib.suppress(_Called):
                await player.session(policy).act(box, replace(step, agent=soon))
            await box.call("sweep")
        if solves:
            await trial.solve(box, step)

    try:
        result = await player.attempt(work, act)
        if not prompts:
            raise Fault(Reason.AGENT_FAILED, f"before the agent called the model, {result.verdicts[-1].output}")
        if solves and result.reward < 1:
            problem = f"{_shortfall(result)} To run all the same, set spec.sandboxes.checkSolutions to none"
            if result.reward <= 0:
                raise Fault(Reason.SOLUTION_FAILS, problem)
            notice(place.sandbox_failure(Fault(Reason.SOLUTION_FAILS, _shortfall(result)), work.name).message)
    except Fault as fault:
        raise place.sandbox_failure(fault, work.name) from None
    if wanted == "all":
        await _try_solutions(player, spec, context)
    return prompts[0]


async def _try_solutions(player: AgentRunner, spec: LanguageSpec, context: CheckContext) -> None:
    place, notice = context.location, context.notice
    problems: list[str] = []
    works, solved = all_definitions(context.splits), list[bool]()

    async def work_through() -> None:
        for work in works:
            solved.append(work.has_solution)
            if problem := await _problem(player, work):
                problems.append(work.name)
                notice(f"{place.name}, task {work.name}: {problem}")

    await asyncio.gather(*(work_through() for _ in range((spec.sandboxes or Sandboxes()).max)))
    if problems:
        names = ", ".join(sorted(problems)[:NAMED]) + ", and more" * (len(problems) > NAMED)
        raise Refusal(
            Reason.SOLUTION_FAILS,
            f"In environment {place.name}, {len(problems)} of {len(solved)} tasks have a solution that fails, "
            f"or tests that pass untouched: {names}. Mend or remove them.",
        )
    counts = f"{sum(solved)} of {len(solved)} tasks have a solution"
    notice(f"{place.name}: {counts}. Each scores 1, and no tests pass untouched.")


async def _problem(player: AgentRunner, work: AgentTask) -> str | None:
    try:
        if work.has_solution and (result := await player.attempt(work, trial.solve)).reward < 1:
            return _shortfall(result)
        if (await player.attempt(work, trial.leave_alone)).reward >= 1:
            return "its tests pass untouched."
    except Fault as fault:
        return str(fault)
    return None


def _shortfall(result: trial.TrialResult) -> str:
    said = result.verdicts[-1].output[-500:].strip()
    return f"the reference solution scores {result.reward:g}." + (f" The verifier ended with: {said}\n" if said else "")
