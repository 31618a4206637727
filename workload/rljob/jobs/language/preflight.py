"""The preflight of a language-model job."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rljob.envs import checks
from rljob.envs.agent import checks as agent_checks
from rljob.envs.agent.environment import AgentEnvironment
from rljob.envs.dataset import reward_checks
from rljob.envs.dataset.options import RULES
from rljob.envs.registry import DatasetEnvironment, Player, player_for
from rljob.envs.tasks import Task
from rljob.inference import vllm_arguments
from rljob.jobs.inputs import resume_checks
from rljob.jobs.inputs.previous_run import PreviousRun
from rljob.jobs.inputs.workspace import Workspace
from rljob.jobs.language import memory
from rljob.jobs.language.plan import LanguagePlan, Notice, read, require_varied_samples
from rljob.runs import metrics, spec_diff
from rljob.sandboxes import broker, templates
from rljob.sandboxes.bubblewrap import BubblewrapProvider
from rljob.sandboxes.client import SandboxClient
from rljob.storage.checkpoints import Checkpoint
from rljob.training.backends.deepspeed import config
from rljob.usercode.bundle import Bundle
from rljob_api.base import Json
from rljob_api.errors import Failure, Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import EnvironmentSpec, LanguageSpec


@dataclass(frozen=True)
class FirstTask:
    """An environment's first task."""

    messages: Sequence[Json]
    rendered: str
    proof: reward_checks.RewardCheck | None = None
    """For a data set, what its rewards gave to replies that must fail, and to the reference."""


async def check(
    spec: LanguageSpec,
    workspace: Workspace,
    notice: Notice,
    bundle: Bundle,
    earlier: PreviousRun | None,
    origin: Checkpoint | None,
    scratch: Path,
) -> tuple[LanguagePlan, dict[str, FirstTask]]:
    if earlier is None:
        metrics.check_metric(spec)
    settled = earlier.settled(spec, bundle.digest) if earlier else set()
    kept = earlier.resolved(spec, settled) if earlier else None
    home = bundle.install(scratch)
    async with contextlib.AsyncExitStack() as stack:
        places = {
            each.name: checks.EnvironmentLocation(
                each.name, f"spec.environments[{index}]", workspace.searched(spec.code)
            )
            for index, each in enumerate(spec.environments)
        }
        lender = None
        if lending := broker.start(spec, workspace.base if workspace.local else None, on_trouble=_say(notice)):
            stack.push_async_callback(asyncio.to_thread, lending.close)
            stack.callback((lender := SandboxClient(lending.contact)).close)
        players, tools = {}, {}
        for each in resume_checks.scored_as_it_was_meant(spec, kept.rules if kept else RULES).environments:
            players[each.name] = player = player_for(each, spec, home, lender)
            stack.push_async_callback(player.close)
            if isinstance(player, DatasetEnvironment):
                await checks.import_code(player, places[each.name])
                tools[each.name] = player.tools.schemas

        await checks.try_algorithm(spec, home, workspace.searched(spec.code))
        plan = read(spec, workspace, notice, bundle, kept, origin, tools)
        memory.require_in_pods(plan.job, plan.resolved.needs)
        config.check(plan.job.sharding, notice)
        vllm_arguments.check(spec.inference.engine_args)
        samples = {}
        for each in spec.environments:
            if _can_try(each, plan, workspace, notice):
                samples[each.name] = await _sample(
                    players[each.name], plan, places[each.name], notice, resumes=each.name in settled
                )
            else:
                messages = plan.supplies[each.name].everything[0].messages or [{"role": "user", "content": ""}]
                samples[each.name] = FirstTask(messages, plan.chat.render(messages))
        shaping = [name for name, sample in samples.items() if sample.proof and sample.proof.only_shapes]
        judged_now = [name for name in shaping if name not in settled]
        plan = plan.without_success_in([*plan.resolved.without_success, *judged_now])
        _check_evaluation(plan, earlier)
        return plan, samples


def _check_evaluation(plan: LanguagePlan, earlier: PreviousRun | None) -> None:
    """A run is refused only for what an edit has touched: it may have started before a check existed."""
    spec, edited = plan.spec, plan.spec.environments
    if earlier:
        found = spec_diff.between(earlier.record.spec, plan.record(earlier.record.name).spec)
        touched = {item.environment for item in found if item.is_within(("evaluation", "environments"))}
        edited = [environment for environment in edited if touched & {None, environment.name}]
    if edited:
        require_varied_samples(spec, edited)
        metrics.check_metric(resume_checks.scored_as_it_was_meant(spec, plan.resolved.rules))


def _say(notice: Notice) -> Callable[[Failure | None], None]:
    return lambda trouble: notice(trouble.message) if trouble else None


def _can_try(environment: EnvironmentSpec, plan: LanguagePlan, workspace: Workspace, notice: Notice) -> bool:
    if environment.sandbox and not workspace.tries_sandboxes:
        return False
    if not (environment.sandbox and workspace.local):
        return True
    works = agent_checks.assignments(plan.supplies[environment.name]) if environment.agent else ()
    needed = {shape for work in works for shape in (work.shape, *(step.apart for step in work.steps))}
    try:
        for shape in filter(None, {*needed, templates.of_environment(environment)}):
            BubblewrapProvider(plan.spec, workspace.base).require_possible(shape)
    except Refusal as refusal:
        if not workspace.for_check:
            raise
        notice(f"The sandboxes of environment {environment.name} were not tried. {refusal.message}")
        return False
    return True


async def _sample(
    player: Player, plan: LanguagePlan, place: checks.EnvironmentLocation, notice: Notice, resumes: bool
) -> FirstTask:
    tasks = plan.supplies[place.name].everything
    if isinstance(player, DatasetEnvironment):
        await player.open(plan.chat)
        proof = await reward_checks.prove(player.scorer, plan.supplies[place.name], plan.chat, place)
        proof.report(notice, resumes)
        _warn_of_short_replies(plan, player, tasks[0], notice)
        return FirstTask(tasks[0].messages, plan.chat.render(tasks[0].messages, player.tools.schemas), proof)
    if isinstance(player, AgentEnvironment):
        return FirstTask(tasks[0].messages, await agent_checks.try_agent(player, plan, place, notice))
    messages = await checks.try_environment(player, tasks, place, notice)
    _require_room(plan, place.name, rendered := plan.chat.render(messages))
    return FirstTask(messages, rendered)


def _warn_of_short_replies(plan: LanguagePlan, player: DatasetEnvironment, task: Task, notice: Notice) -> None:
    is_checked = any(function.settings.needs_answers for function in player.scorer.functions)
    reference = player.scorer.reference(task) or ""
    if is_checked and len(reference) < 20 and len(plan.chat.encode(reference)) >= plan.resolved.max_new_tokens:
        notice(
            f"spec.sampling.maxNewTokens of {plan.resolved.max_new_tokens} leaves no room for the answer {reference!r} "
            "and an end token. A reply that is cut off scores 0 unless it has marked its answer."
        )


def _require_room(plan: LanguagePlan, name: str, rendered: str) -> None:
    if (length := len(plan.chat.encode(rendered))) >= plan.resolved.max_length:
        raise Refusal(
            Reason.PROMPTS_TOO_LONG,
            f"The first prompt of environment {name} has {length} tokens, "
            f"and spec.model.maxLength is {plan.resolved.max_length}.",
        )
