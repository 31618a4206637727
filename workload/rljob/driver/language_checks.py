"""The preflight of a language-model job."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rljob.driver import agent_checks, continuity, differences, figures, fit, probes, reward_proofs
from rljob.driver.earlier import Earlier
from rljob.driver.plan import Notice, Plan, read, require_varied_samples
from rljob.driver.workspace import Workspace
from rljob.envs.datasets.options import RULES
from rljob.envs.tasks import Task
from rljob.inference import vllm_arguments
from rljob.rollout.agent_player import AgentPlayer
from rljob.rollout.players import DatasetPlayer, Player, player_for
from rljob.sandboxes import broker, shapes
from rljob.sandboxes.client import Lender
from rljob.sandboxes.on_this_machine import OnThisMachine
from rljob.storage.checkpoints import Checkpoint
from rljob.training import zero_config
from rljob.usercode.bundle import Bundle
from rljob_api.base import Json
from rljob_api.errors import Failure, Refusal
from rljob_api.spec import Environment, LanguageSpec


@dataclass(frozen=True)
class Sample:
    """An environment's first task."""

    messages: Sequence[Json]
    rendered: str
    proof: reward_proofs.Proof | None = None
    """For a data set, what its rewards gave to replies that must fail, and to the reference."""


async def check(
    spec: LanguageSpec,
    workspace: Workspace,
    notice: Notice,
    bundle: Bundle,
    earlier: Earlier | None,
    origin: Checkpoint | None,
    scratch: Path,
) -> tuple[Plan, dict[str, Sample]]:
    if earlier is None:
        figures.check_metric(spec)
    settled = earlier.settled(spec, bundle.digest) if earlier else set()
    kept = earlier.resolved(spec, settled) if earlier else None
    home = bundle.install(scratch)
    async with contextlib.AsyncExitStack() as stack:
        places = {
            each.name: probes.Place(each.name, f"spec.environments[{index}]", workspace.searched(spec.code))
            for index, each in enumerate(spec.environments)
        }
        lender = None
        if lending := broker.start(spec, workspace.base if workspace.local else None, on_trouble=_say(notice)):
            stack.push_async_callback(asyncio.to_thread, lending.close)
            stack.callback((lender := Lender(lending.contact)).close)
        players, tools = {}, {}
        for each in continuity.scored_as_it_was_meant(spec, kept.rules if kept else RULES).environments:
            players[each.name] = player = player_for(each, spec, home, lender)
            stack.push_async_callback(player.close)
            if isinstance(player, DatasetPlayer):
                await probes.import_code(player, places[each.name])
                tools[each.name] = player.tools.schemas

        await probes.try_algorithm(spec, home, workspace.searched(spec.code))
        plan = read(spec, workspace, notice, bundle, kept, origin, tools)
        fit.require_in_pods(plan.job, plan.resolved.needs)
        zero_config.check(plan.job.sharding, notice)
        vllm_arguments.check(spec.inference.engine_args)
        samples = {}
        for each in spec.environments:
            if _can_try(each, plan, workspace, notice):
                samples[each.name] = await _sample(
                    players[each.name], plan, places[each.name], notice, resumes=each.name in settled
                )
            else:
                messages = plan.supplies[each.name].everything[0].messages or [{"role": "user", "content": ""}]
                samples[each.name] = Sample(messages, plan.chat.render(messages))
        shaping = [name for name, sample in samples.items() if sample.proof and sample.proof.only_shapes]
        judged_now = [name for name in shaping if name not in settled]
        plan = plan.without_success_in([*plan.resolved.without_success, *judged_now])
        _check_evaluation(plan, earlier)
        return plan, samples


def _check_evaluation(plan: Plan, earlier: Earlier | None) -> None:
    """A run is refused only for what an edit has touched: it may have started before a check existed."""
    spec, edited = plan.spec, plan.spec.environments
    if earlier:
        found = differences.between(earlier.record.spec, plan.record(earlier.record.name).spec)
        touched = {item.environment for item in found if item.is_within(("evaluation", "environments"))}
        edited = [environment for environment in edited if touched & {None, environment.name}]
    if edited:
        require_varied_samples(spec, edited)
        figures.check_metric(continuity.scored_as_it_was_meant(spec, plan.resolved.rules))


def _say(notice: Notice) -> Callable[[Failure | None], None]:
    return lambda trouble: notice(trouble.message) if trouble else None


def _can_try(environment: Environment, plan: Plan, workspace: Workspace, notice: Notice) -> bool:
    if environment.sandbox and not workspace.tries_sandboxes:
        return False
    if not (environment.sandbox and workspace.local):
        return True
    works = agent_checks.assignments(plan.supplies[environment.name]) if environment.agent else ()
    needed = {shape for work in works for shape in (work.shape, *(step.apart for step in work.steps))}
    try:
        for shape in filter(None, {*needed, shapes.of_environment(environment)}):
            OnThisMachine(plan.spec, workspace.base).require_possible(shape)
    except Refusal as refusal:
        if not workspace.for_check:
            raise
        notice(f"The sandboxes of environment {environment.name} were not tried. {refusal.message}")
        return False
    return True


async def _sample(player: Player, plan: Plan, place: probes.Place, notice: Notice, resumes: bool) -> Sample:
    tasks = plan.supplies[place.name].everything
    if isinstance(player, DatasetPlayer):
        await player.open(plan.chat)
        proof = await reward_proofs.prove(player.scorer, plan.supplies[place.name], plan.chat, place)
        proof.report(notice, resumes)
        _warn_of_short_replies(plan, player, tasks[0], notice)
        return Sample(tasks[0].messages, plan.chat.render(tasks[0].messages, player.tools.schemas), proof)
    if isinstance(player, AgentPlayer):
        return Sample(tasks[0].messages, await agent_checks.try_agent(player, plan, place, notice))
    messages = await probes.try_environment(player, tasks, place, notice)
    _require_room(plan, place.name, rendered := plan.chat.render(messages))
    return Sample(messages, rendered)


def _warn_of_short_replies(plan: Plan, player: DatasetPlayer, task: Task, notice: Notice) -> None:
    is_checked = any(function.settings.needs_answers for function in player.scorer.functions)
    reference = player.scorer.reference(task) or ""
    if is_checked and len(reference) < 20 and len(plan.chat.encode(reference)) >= plan.resolved.max_new_tokens:
        notice(
            f"spec.sampling.maxNewTokens of {plan.resolved.max_new_tokens} leaves no room for the answer {reference!r} "
            "and an end token. A reply that is cut off scores 0 unless it has marked its answer."
        )


def _require_room(plan: Plan, name: str, rendered: str) -> None:
    if (length := len(plan.chat.encode(rendered))) >= plan.resolved.max_length:
        raise Refusal(
            "PromptsTooLong",
            f"The first prompt of environment {name} has {length} tokens, "
            f"and spec.model.maxLength is {plan.resolved.max_length}.",
        )
