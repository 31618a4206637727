"""Runs and scores the episodes of an agent's tasks."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from rljob.envs.agent import trial
from rljob.envs.agent.agents import AgentSession
from rljob.envs.agent.audit import Auditor
from rljob.envs.agent.references import ReferenceRuns
from rljob.envs.agent.task import AgentTask, TaskStep, definition_of
from rljob.envs.agent.trial_result import TrialResult, UnscoredTrial
from rljob.envs.conversation import Sampler
from rljob.envs.retries import fault_rollout, run_with_retries
from rljob.envs.tasks import Task
from rljob.episodes import RewardFinding, Rollout
from rljob.models.tool_calls.reader import ToolCallReader
from rljob.sandboxes.client import Sandbox, SandboxClient
from rljob.sandboxes.errors import Fault, Gone
from rljob_api import redaction
from rljob_api.base import parse_duration
from rljob_api.spec import AgentSpec, LanguageSpec, SandboxesSpec

# An environment's verifiers are assumed to work for this long after an episode or reference solution earned something.
VERIFIER_TRUSTED_SECONDS = 300
MAX_TAMPERING_LISTED = 5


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
        self.rule = agent.verifier.reward_rule
        self._references = ReferenceRuns(self.run_trial)
        self.auditor = None if agent.verifier.audit is False else Auditor(self.run_trial, self.rule)

    def new_session(self, sampler: Sampler) -> AgentSession:
        return AgentSession(self.agent, sampler, self._command_timeout, self._get_call_reader)

    async def run_trial(self, task: AgentTask, solver: trial.Solver) -> TrialResult:
        return await trial.Trial(self._sandboxes, self.agent, task, solver).run()

    async def run_group(self, task: Task, samplers: Sequence[Sampler]) -> list[Rollout]:
        """Runs one episode for each sampler. The first carries what has been found out about rewards meanwhile."""
        first, *others = group = await self._run_episodes(task, samplers)
        episodes = [rollout.episode for rollout in group]
        findings = [RewardFinding("tampered", episode.suspect, episode) for episode in episodes if episode.suspect]
        if self.auditor:
            findings += self.auditor.take_findings()
        return [replace(first, episode=replace(first.episode, findings=findings)), *others]

    async def close(self) -> None:
        if self.auditor:
            await self.auditor.close()

    async def _run_episodes(self, task: Task, samplers: Sequence[Sampler]) -> list[Rollout]:
        """Runs a group. If no episode earns anything, and the reference solution does not either, all are faults."""
        group = await run_with_retries(functools.partial(self._run_episode, task), samplers)
        rewards = [rollout.episode.reward for rollout in group if rollout.episode.reward is not None]
        if not rewards:
            return group
        if max(rewards) > self.rule.lowest:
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
        tampering = "; ".join(result.tampering[:MAX_TAMPERING_LISTED])
        rollout = conversation.to_rollout(
            task,
            "sandboxDied" if last_step.sandbox_died else session.stop_reason,
            reward=result.reward,
            parts=result.parts,
            success=self.rule.is_success(result.reward),
            success_is_stated=self.rule.highest is not None,
            suspect=redaction.redact(tampering) or None,
            turn_rewards=tuple(turn_rewards) if len(definition_of(task).steps) > 1 else (),
            outputs={name: redaction.redact(text) for name, text in outputs.items() if text},
        )
        if self.auditor:
            self.auditor.observe(rollout.episode, result)
        return rollout

    async def _run_agent_trial(self, task: AgentTask, session: AgentSession) -> TrialResult:
        """Runs a trial with the agent. One in which it has forged a reward gets the lowest."""

        async def solve(sandbox: Sandbox, step: TaskStep) -> None:
            await session.run_step(sandbox, step)
            if step is task.steps[-1]:
                session.sampler.room.release()  # Another episode can sample while the tests run.

        try:
            result = await self.run_trial(task, solve)
        except UnscoredTrial as unscored:
            result = unscored.result_if_solver_caused
        if forgeries := await self._references.find_forgeries(result):
            return result.forfeited(forgeries)
        if result.step_results[-1].is_unscored and not await self._agent_broke_tests(result):
            raise UnscoredTrial(result)
        return result

    async def _agent_broke_tests(self, unscored: TrialResult) -> bool:
        """Returns whether the agent is why the last step of a trial could not be scored. If not, that is a fault.

        An agent must not escape a low score by breaking what the tests need. So the trial is repeated with the
        reference solution, or with no work if there is none. If that scores the step, the agent is to blame.

        It is not blamed if the step's tests have egress, or if the set-up of a step after the first has, because a
        download may fail by itself.
        """
        task = unscored.task
        steps_reached = len(unscored.step_results)
        step = task.steps[steps_reached - 1]
        if step.verifier.egress != "none" or (steps_reached > 1 and step.setup_egress != "none"):
            return False
        without_agent = await self.run_trial(task, trial.run_solution if task.has_solution else trial.do_nothing)
        return len(without_agent.step_results) >= steps_reached

    async def _find_verifier_problem(self, task: AgentTask) -> str | None:
        """Runs the task's reference solution, and returns a message if it fails to run or earns nothing.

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
        if result.reward <= self.rule.lowest:
            return f"the reference solution earns no reward either: {result.step_results[-1].output[-500:]}"
        self._verifier_trusted_until = time.monotonic() + VERIFIER_TRUSTED_SECONDS
        return None
