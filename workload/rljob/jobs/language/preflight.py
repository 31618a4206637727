"""The preflight of a language-model job, which checks its model, code and environments without Ray or a GPU."""

import asyncio
import contextlib
from dataclasses import replace

from rljob.envs import registry
from rljob.envs.base import CheckContext, Environment, EnvironmentCheck
from rljob.envs.errors import EnvironmentLocation
from rljob.envs.rules import CURRENT_RULES
from rljob.envs.timeouts import MIN_IMPORT_SECONDS
from rljob.inference import vllm_arguments
from rljob.jobs.base import JobInputs, Notice
from rljob.jobs.inputs.previous_run import PreviousRun
from rljob.jobs.inputs.workspace import Workspace
from rljob.jobs.language import (
    cache_plan,
    cache_room,
    evaluation_checks,
    fit_checks,
    frozen_memory,
    local_hosting,
    resuming,
    teacher_checks,
)
from rljob.jobs.language.plan import LanguagePlan, read
from rljob.runs import spec_diff
from rljob.sandboxes import broker
from rljob.sandboxes.bubblewrap import BubblewrapProvider
from rljob.sandboxes.client import SandboxClient
from rljob.training.backends.choice import check_backend_config
from rljob.usercode.base import CodeLocation, UserCodeError
from rljob.usercode.pool import UserCodePool
from rljob_api.base import parse_duration
from rljob_api.errors import Failure, Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import LanguageSpec


async def check(spec: LanguageSpec, inputs: JobInputs, previous: PreviousRun | None) -> LanguagePlan:
    """Returns the plan with its `checks` filled in. Refuses a job whose model, code or environments cannot work."""
    workspace = inputs.workspace
    notice = inputs.notice
    if previous is None:
        evaluation_checks.check_metric(spec)
    evaluation_checks.require_rewards_for_distill(spec)
    unchanged = resuming.unchanged_environments(previous, spec, inputs.bundle.digest) if previous else set()
    earlier = resuming.carry_over_resolved(previous, spec, unchanged) if previous else None
    rules = earlier.rules if earlier else CURRENT_RULES
    code = inputs.bundle.install(inputs.scratch)
    search_path_hint = workspace.describe_search_path(spec.code)
    locations = {
        settings.name: EnvironmentLocation(settings.name, f"spec.environments[{index}]", search_path_hint)
        for index, settings in enumerate(spec.environments)
    }
    async with contextlib.AsyncExitStack() as stack:
        sandboxes = _start_sandboxes(spec, inputs, stack)
        environments = registry.create_all(resuming.spec_under_rules(spec, rules), code, sandboxes)
        tools = {}
        for name, environment in environments.items():
            stack.push_async_callback(environment.close)
            tools[name] = await environment.import_code(locations[name])
        loss_arguments = await _check_algorithm_functions(spec, code, search_path_hint)
        teacher_checks.require_use(spec, loss_arguments)

        plan = read(spec, workspace, notice, inputs.bundle, earlier, inputs.origin, tools, loss_arguments)
        plan = _check_resources(plan, notice)
        for routing_warning in fit_checks.routing_warnings(plan.memory_inputs):
            notice(routing_warning)
        check_backend_config(plan.memory_inputs.backend_settings, notice)
        vllm_arguments.check(spec.inference.engine_args)
        if (room := cache_room.estimate(plan)) and (warning := cache_room.warning(plan, room)):
            notice(warning)

        probed = local_hosting.small_enough_to_probe(plan.frozen.values())
        models = stack.enter_context(local_hosting.hosting(plan.frozen.values(), loaded=probed))
        checks = {}
        for name, environment in environments.items():
            environment.connect(models, locations[name])
            context = CheckContext(
                splits=plan.splits[name],
                chat=plan.chat,
                max_length=plan.resolved.max_length,
                max_new_tokens=plan.resolved.max_new_tokens,
                location=locations[name],
                notice=notice,
                already_accepted=name in unchanged,
            )
            checks[name] = await _check_environment(environment, context, workspace)
        # An unchanged environment keeps the result of the preflight that accepted it.
        without_success = [name for name in checks if not checks[name].rewards_decide_success and name not in unchanged]
        plan = plan.without_success_in([*plan.resolved.without_success, *without_success])
        _check_evaluation(plan, previous)
        return replace(plan, checks=checks)


def _check_resources(plan: LanguagePlan, notice: Notice) -> LanguagePlan:
    """Returns the plan with its model cache. Refuses a job that does not fit in its pods."""
    plan = cache_plan.with_model_cache(plan, notice)
    fit_checks.require_fit_in_pods(plan.memory_inputs, plan.resolved.needs)
    frozen_memory.require_fit_in_pods(plan.spec, plan.frozen.values(), plan.resolved.needs)
    return plan


def _start_sandboxes(spec: LanguageSpec, inputs: JobInputs, stack: contextlib.AsyncExitStack) -> SandboxClient | None:
    """Starts a broker that lives as long as `stack`, if the job has sandboxes, and returns a client of it."""

    def report_delay(problem: Failure | None) -> None:
        if problem:
            inputs.notice(problem.message)

    local_base = inputs.workspace.base if inputs.workspace.local else None
    sandbox_broker = broker.start(spec, local_base, on_delay=report_delay)
    if sandbox_broker is None:
        return None
    stack.push_async_callback(asyncio.to_thread, sandbox_broker.close)
    return stack.enter_context(contextlib.closing(SandboxClient(sandbox_broker.address)))


async def _check_algorithm_functions(spec: LanguageSpec, code: CodeLocation, search_path_hint: str) -> list[str]:
    """Calls the user's advantage and loss functions on synthetic episodes, and refuses the job if either fails.

    Returns the value of `Resolved.loss_arguments`.
    """
    results = {}
    timeout = max(parse_duration(spec.timeouts.call), MIN_IMPORT_SECONDS)
    for name, settings in (("advantage", spec.algorithm.advantage), ("loss", spec.algorithm.loss)):
        if not settings.function:
            continue
        adapter = f"rljob.training.plugins:Users{name.title()}"
        pool = UserCodePool(settings.function, adapter, {"config": settings.config}, code, 1, timeout)
        try:
            results[name] = await pool.call("probe", timeout)
        except UserCodeError as error:
            hint = f" {search_path_hint}" if error.kind == "NoSuchModule" else ""
            message = f"spec.algorithm.{name}.function {settings.function} {error}{hint}."
            raise Refusal(Reason.INVALID_FUNCTION, message) from None
        finally:
            pool.close()
    return list(results.get("loss", ()))


async def _check_environment(environment: Environment, context: CheckContext, workspace: Workspace) -> EnvironmentCheck:
    """Runs the environment's check. If that needs sandboxes that cannot start here, only renders its first task."""
    if not environment.settings.sandbox or _can_start_sandboxes(environment, context, workspace):
        try:
            return await environment.check(context)
        except Refusal as refusal:
            if refusal.reason != Reason.IMAGE_PULL_FAILED:
                raise
            _skip_sandboxes(refusal, environment, context, workspace)
    messages = context.splits.all_tasks[0].messages or [{"role": "user", "content": ""}]
    return EnvironmentCheck(messages, context.chat.render(messages))


def _can_start_sandboxes(environment: Environment, context: CheckContext, workspace: Workspace) -> bool:
    """Whether the preflight can start the environment's sandboxes."""
    if not workspace.may_start_sandboxes:
        return False
    if not workspace.local:
        return True
    try:
        for template in environment.all_sandboxes(context.splits):
            BubblewrapProvider(environment.spec, workspace.base).require_supported(template)
    except Refusal as refusal:
        _skip_sandboxes(refusal, environment, context, workspace)
        return False
    return True


def _skip_sandboxes(refusal: Refusal, environment: Environment, context: CheckContext, workspace: Workspace) -> None:
    """Refuses a run whose sandboxes cannot start here. A check only gives a notice, as the job may be for a cluster."""
    if not workspace.check_only:
        raise refusal
    context.notice(f"The sandboxes of environment {environment.settings.name} were not checked. {refusal.message}")


def _check_evaluation(plan: LanguagePlan, previous: PreviousRun | None) -> None:
    """Refuses evaluation settings that cannot work.

    A resumed run is checked only if `evaluation` or `environments` was edited, because the release that started it may
    have accepted what is now refused.
    """
    spec = plan.spec
    to_check = spec.environments
    if previous:
        differences = spec_diff.between(previous.record.spec, plan.record(previous.record.name).spec)
        edited = {change.environment for change in differences if change.is_within(("evaluation", "environments"))}
        if None not in edited:  # None stands for an edit outside any one environment, which affects all of them.
            to_check = [environment for environment in spec.environments if environment.name in edited]
    if to_check:
        evaluation_checks.require_varied_samples(spec, to_check)
        evaluation_checks.check_metric(resuming.spec_under_rules(spec, plan.resolved.rules))
