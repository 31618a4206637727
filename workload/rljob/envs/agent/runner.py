"""Runs and scores the episodes of an agent's tasks."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from rljob.envs.agent import trial
from rljob.envs.agent.agents import AgentSession
from rljob.envs.agent.task import AgentTask, definition_of
from rljob.envs.conversation import Sampler
from rljob.envs.retries import fault_rollout, run_with_retries
from rljob.envs.tasks import Task
from rljob.episodes import Rollout
from rljob.models.tool_calls.reader import ToolCallReader
from rljob.sandboxes.client import SandboxClient
from rljob.sandboxes.errors import Fault, Gone
from rljob_api import redaction
from rljob_api.base import parse_duration
from rljob_api.spec import AgentSpec, LanguageSpec, SandboxesSpec

# An environment's verifiers are assumed to work for this long after an episode or reference solution scored above 0.
VERIFIER_TRUSTED_SECONDS = 300


class AgentRunner:
    """Runs the trials of one agent environment, and decides whether a failure is the policy's or a fault."""

    def __init__(
        self,
        agent: AgentSpec,
        spec: LanguageSpec,
        sandboxes: SandboxClient,
        get_call_reader: Callable[[], ToolCallReader],
    ) -> None:
        self.agent = agent
        self._sandboxes = sandboxes
        self._get_call_reader = get_call_reader
        self._command_timeout = parse_duration(spec.timeouts.call)
        self._checks_solutions = (spec.sandboxes or SandboxesSpec()).check_solutions != "none"
        self._verifier_trusted_until = 0.0

    def new_session(self, sampler: Sampler) -> AgentSession:
        return AgentSession(self.agent, sampler, self._command_timeout, self._get_call_reader)

    async def run_trial(self, task: AgentTask, solver: trial.Solver) -> trial.TrialResult:
        return await trial.run(self._sandboxes, task, self.agent.env, solver)

    async def run_group(self, task: Task, samplers: Sequence[Sampler]) -> list[Rollout]:
        """Runs one episode for each sampler.

        If none scores above 0, and `_find_verifier_problem` finds that the reference solution does not either, all of
        them become faults.
        """
        group = await run_with_retries(functools.partial(self._run_episode, task), samplers)
        rewards = [rollout.episode.reward for rollout in group if rollout.episode.reward is not None]
        if not rewards:
            return group
        if max(rewards) > 0:
            self._verifier_trusted_until = time.monotonic() + VERIFIER_TRUSTED_SECONDS
            return group
        problem = await self._find_verifier_problem(definition_of(task))
        if not problem:
            return group
        error = redaction.redact(problem)
        return [
            replace(rollout, episode=replace(rollout.episode, reward=None, error=error, lost=True)) for rollout in group
        ]

    async def _run_episode(self, task: Task, sampler: Sampler) -> Rollout:
        session = self.new_session(sampler)
        conversation = session.conversation
        try:
            result = await self._run_agent_trial(definition_of(task), session)
        except Fault as fault:
            return fault_rollout(conversation, task, fault)
        last_step = result.step_results[-1]
        if not conversation.turns:
            error = f"before the model's first reply, {last_step.output}"
            return conversation.to_rollout(task, "fault", reward=None, error=error)
        # Each step's reward goes to that step's last turn.
        turn_rewards = [0.0] * len(conversation.turns)
        for turn_count, reward in zip(session.turns_after_step, result.step_rewards, strict=False):
            turn_rewards[turn_count - 1] += reward
        outputs = {"agent": session.output, "verifier": last_step.output}
        return conversation.to_rollout(
            task,
            "sandboxDied" if last_step.sandbox_died else session.stop_reason,
            reward=result.reward,
            parts=result.parts,
            success=result.reward >= 1,
            success_is_stated=True,
            turn_rewards=tuple(turn_rewards) if len(definition_of(task).steps) > 1 else (),
            outputs={name: redaction.redact(text) for name, text in outputs.items() if text},
        )

    async def _run_agent_trial(self, task: AgentTask, session: AgentSession) -> trial.TrialResult:
        """Runs a trial with the agent. If a step of the task cannot be scored, it gets 0 or the episode is a fault.

        An agent must not escape a low score by breaking what the tests need. So the trial is repeated with the
        reference solution, or with no work if there is none. If that scores the step, the agent is to blame and gets 0.

        The episode is a fault without that repeat if the step's tests have egress, or if the set-up of a step after
        the first has, because a download may fail by itself.
        """
        try:
            return await self.run_trial(task, session.run_step)
        except trial.UnscoredTrial as unscored:
            steps_reached = len(unscored.result_if_solver_caused.step_results)
            step = task.steps[steps_reached - 1]
            if step.verifier.egress != "none" or (steps_reached > 1 and step.setup_egress != "none"):
                raise
            without_agent = await self.run_trial(task, trial.run_solution if task.has_solution else trial.do_nothing)
            if len(without_agent.step_results) < steps_reached:
                raise
            return unscored.result_if_solver_caused

    async def _find_verifier_problem(self, task: AgentTask) -> str | None:
        """Runs the task's reference solution, and returns a message if it fails to run or scores 0 or less.

        This detects a verifier that gives 0 to every episode, for example while a download that it needs fails. Nothing
        runs if the task has no solution, spec.sandboxes.checkSolutions is `none`, or a verifier has worked recently.
        """
        if not (self._checks_solutions and task.has_solution) or time.monotonic() < self._verifier_trusted_until:
            return None
        try:
            result = await self.run_trial(task, trial.run_solution)
        except Gone:
            return None
        except Fault as fault:
            return f"no episode earned a reward, and with the reference solution {fault}"
        if result.reward <= 0:
            return f"the reference solution earns no reward either: {result.step_results[-1].output[-500:]}"
        self._verifier_trusted_until = time.monotonic() + VERIFIER_TRUSTED_SECONDS
        return None
