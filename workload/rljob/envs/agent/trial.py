"""Runs a trial, which is Harbor's term for one run of a task in a fresh sandbox.

For each `TaskStep`, the set-up runs, then the `Solver` works, and only then are the tests uploaded and run.
"""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from rljob.envs.agent.task import AgentTask, SetupAction, TaskStep, script_command
from rljob.envs.agent.verifier import REWARD_FOLDER, VerifierResult, verify
from rljob.sandboxes.client import Sandbox, SandboxClient
from rljob.sandboxes.errors import Died, Fault
from rljob_api.reasons import Reason
from rljob_sandbox import LOGS_DIR, SOLUTION_DIR, TESTS_DIR
from rljob_sandbox.wire import CallError

# Works on one step of a task: an agent, `run_solution` or `do_nothing`.
Solver = Callable[[Sandbox, TaskStep], Awaitable[None]]
AGENT_LOG_FOLDERS = (f"{LOGS_DIR}/agent", f"{LOGS_DIR}/artifacts")


@dataclass(frozen=True)
class TrialResult:
    """The verifier's results for a trial, and the rewards that follow from them."""

    task: AgentTask
    step_results: Sequence[VerifierResult]
    """One result for each step that was reached."""

    @property
    def weights(self) -> list[float]:
        """The weight of each step that was reached.

        Steps that were not reached keep their share of the weight and score 0, or else stopping early would pay.
        """
        step_count = len(self.task.steps)
        reached = range(len(self.step_results))
        if self.task.only_last_step_counts:
            return [1.0 if index == step_count - 1 else 0.0 for index in reached]
        return [1 / step_count for _ in reached]

    @property
    def step_rewards(self) -> list[float]:
        """The weighted reward of each step that was reached."""
        return [weight * result.reward for weight, result in zip(self.weights, self.step_results, strict=True)]

    @property
    def reward(self) -> float:
        return round(sum(self.step_rewards), 12)

    @property
    def parts(self) -> dict[str, float]:
        """The weighted sum over the steps of each reward that the verifier reported, other than "reward"."""
        names = dict.fromkeys(name for result in self.step_results for name in result.rewards if name != "reward")
        weighted = list(zip(self.weights, self.step_results, strict=True))
        return {name: sum(weight * result.rewards.get(name, 0) for weight, result in weighted) for name in names}


class UnscoredTrial(Fault):
    """Raised when a trial cannot continue after the solver has started. The solver or the task may be the cause."""

    def __init__(self, reason: Reason, message: str, partial: TrialResult) -> None:
        super().__init__(reason, message)
        failed_step = VerifierResult({"reward": 0.0}, message)
        self.result_if_solver_caused = TrialResult(partial.task, [*partial.step_results, failed_step])
        """The result with a reward of 0 for the step that failed."""


async def run(sandboxes: SandboxClient, task: AgentTask, env: Mapping[str, str], solver: Solver) -> TrialResult:
    """Runs one trial of `task`. Raises a `Fault` for any failure that is not certainly the solver's doing."""
    step_results: list[VerifierResult] = []
    solver_has_started = False
    async with contextlib.AsyncExitStack() as leases:
        try:
            sandbox = await leases.enter_async_context(sandboxes.lease(task.template, {**task.env, **env}))
            for step in task.steps:
                agent_logs = () if solver_has_started else AGENT_LOG_FOLDERS
                await sandbox.call("clear", paths=[TESTS_DIR, REWARD_FOLDER, *agent_logs])
                await _set_up(sandbox, step)
                await sandbox.set_egress(step.agent.egress)
                solver_has_started = True
                await solver(sandbox, step)
                if not task.keep_processes:
                    await sandbox.call("sweep")  # Kill the processes that the solver has left running.
                if step.verifier_sandbox:
                    new_lease = sandboxes.lease(step.verifier_sandbox, {**task.env, **env})
                    sandbox = await _move_to_verifier_sandbox(sandbox, step, leases, new_lease)
                result = await verify(sandbox, step)
                step_results.append(result)
                if any(result.rewards.get(name, -math.inf) < minimum for name, minimum in step.min_rewards.items()):
                    break
        except (Died, CallError) as error:
            if not solver_has_started:
                raise Fault(Reason.SETUP_FAILED, str(error)) from None
            if isinstance(error, CallError):
                raise UnscoredTrial(Reason.NO_REWARD, str(error), TrialResult(task, step_results)) from None
            step_results.append(VerifierResult({"reward": 0.0}, str(error), sandbox_died=True))
    return TrialResult(task, step_results)


async def run_solution(sandbox: Sandbox, step: TaskStep) -> None:
    """A `Solver` that runs the step's reference solution."""
    assert step.solution
    await sandbox.call("put", folder=SOLUTION_DIR, data=step.solution.files)
    command = script_command(f"{SOLUTION_DIR}/{step.solution.name}")
    await sandbox.run(command, step.agent.seconds, env=dict(step.solution.env), user=step.agent.user)


async def do_nothing(sandbox: Sandbox, step: TaskStep) -> None:
    """A `Solver` that leaves the sandbox untouched, to find out what the tests give for no work."""


async def _set_up(sandbox: Sandbox, step: TaskStep) -> None:
    if not step.setup:
        return
    await sandbox.set_egress(step.setup_egress)
    for action in step.setup:
        if action.files:
            await sandbox.call("put", folder=sandbox.folder, data=action.files)
        if action.command:
            await _run_setup_command(sandbox, action)
    await sandbox.call("keep")  # Exempt the processes that the set-up has started from "sweep".


async def _run_setup_command(sandbox: Sandbox, action: SetupAction) -> None:
    """Runs the command until it succeeds. Raises `CallError` if its last try fails."""
    for try_number in range(1, action.max_tries + 1):
        result = await sandbox.run(action.command, action.seconds)
        if not result.failure:
            return
        if try_number == action.max_tries:
            raise CallError(f"{action.description} {result.failure}")
        await asyncio.sleep(action.retry_seconds)


async def _move_to_verifier_sandbox(
    sandbox: Sandbox,
    step: TaskStep,
    leases: contextlib.AsyncExitStack,
    new_lease: contextlib.AbstractAsyncContextManager[Sandbox],
) -> Sandbox:
    """Copies `step.verifier_paths`, or else the working directory, to a new sandbox, and returns that sandbox.

    The old sandbox is released before the new one is requested, because a full pool would otherwise deadlock.
    """
    folder = sandbox.folder
    files = await sandbox.call("get", paths=list(step.verifier_paths or [folder]))
    await leases.aclose()
    new_sandbox = await leases.enter_async_context(new_lease)
    if not step.verifier_paths:
        await new_sandbox.call("clear", paths=[folder])
    await new_sandbox.call("put", folder="/", data=files)
    return new_sandbox
