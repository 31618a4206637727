"""One go at a task in a fresh sandbox: set-up, then for each step whoever acts, and only after that the tests."""

import asyncio
import contextlib
import json
import math
import signal
import statistics
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from rljob.envs.agent.task import AgentTask, TaskStep, with_shell
from rljob.sandboxes.client import CommandResult, Sandbox, SandboxClient
from rljob.sandboxes.errors import Died, Fault
from rljob_api.reasons import Reason
from rljob_sandbox import LOGS, SOLUTION, TESTS
from rljob_sandbox.wire import Declined

Act = Callable[[Sandbox, TaskStep], Awaitable[None]]
VERDICTS, AGENTS_FOLDERS = f"{LOGS}/verifier", (f"{LOGS}/agent", f"{LOGS}/artifacts")
SWEBENCH_MARK = "SWEBench results starts here"
VERIFIER_OUTPUT_BYTES, KEPT_CHARACTERS = 2**20, 2000


@dataclass(frozen=True)
class VerifierResult:
    rewards: Mapping[str, float]
    output: str = ""
    died: bool = False

    @property
    def reward(self) -> float:
        return self.rewards["reward"] if "reward" in self.rewards else statistics.fmean(self.rewards.values())


@dataclass(frozen=True)
class TrialResult:
    work: AgentTask
    verdicts: Sequence[VerifierResult]
    """Of the steps that were reached."""

    @property
    def weights(self) -> list[float]:
        """A step that was not reached counts as 0, or stopping early would pay."""
        steps = len(self.work.steps)
        return [float(n == steps - 1) if self.work.last_step_counts else 1 / steps for n in range(len(self.verdicts))]

    @property
    def step_rewards(self) -> list[float]:
        return [weight * each.reward for weight, each in zip(self.weights, self.verdicts, strict=True)]

    @property
    def reward(self) -> float:
        return round(sum(self.step_rewards), 12)

    @property
    def parts(self) -> dict[str, float]:
        names = dict.fromkeys(name for each in self.verdicts for name in each.rewards if name != "reward")
        weighed = list(zip(self.weights, self.verdicts, strict=True))
        return {name: sum(weight * each.rewards.get(name, 0) for weight, each in weighed) for name in names}


class Unscored(Fault):
    """The actor has been at work, and the task cannot go on. Either may be to blame."""

    def __init__(self, reason: Reason, message: str, so_far: TrialResult) -> None:
        super().__init__(reason, message)
        self.as_failure = TrialResult(so_far.work, [*so_far.verdicts, VerifierResult({"reward": 0.0}, message)])


async def run(lender: SandboxClient, work: AgentTask, env: Mapping[str, str], act: Act) -> TrialResult:
    """Raises a Fault for what is not the actor's doing, or may not be."""
    result, acted = TrialResult(work, verdicts := list[VerifierResult]()), False
    async with contextlib.AsyncExitStack() as held:
        try:
            box = await held.enter_async_context(lender.lease(work.shape, {**work.env, **env}))
            for step in work.steps:
                await box.call("clear", paths=[TESTS, VERDICTS, *(() if acted else AGENTS_FOLDERS)])
                await _prepare(box, step)
                await box.confine(step.agent.egress)
                acted = True
                await act(box, step)
                if not work.keep_processes:
                    await box.call("sweep")
                if step.apart:
                    box = await _move(box, step, held, lender.lease(step.apart, {**work.env, **env}))
                verdicts.append(verdict := await _verify(box, step))
                if any(verdict.rewards.get(name, -math.inf) < least for name, least in step.least.items()):
                    break
        except (Died, Declined) as error:
            if not acted:
                raise Fault(Reason.SETUP_FAILED, str(error)) from None
            if isinstance(error, Declined):
                raise Unscored(Reason.NO_REWARD, str(error), result) from None
            verdicts.append(VerifierResult({"reward": 0.0}, str(error), died=True))
    return result


async def solve(box: Sandbox, step: TaskStep) -> None:
    assert step.solution
    await box.call("put", folder=SOLUTION, data=step.solution.files)
    line = with_shell(f"{SOLUTION}/{step.solution.name}")
    await box.run(line, step.agent.seconds, env=dict(step.solution.env), user=step.agent.user)


async def leave_alone(box: Sandbox, step: TaskStep) -> None:
    """What the tests then give is earned by doing nothing."""


async def _prepare(box: Sandbox, step: TaskStep) -> None:
    if not step.preparations:
        return
    await box.confine(step.setup_egress)
    for each in step.preparations:
        if each.files:
            await box.call("put", folder=box.folder, data=each.files)
        for left in reversed(range(each.tries if each.command else 0)):
            if not (failure := (await box.run(each.command, each.seconds)).failure):
                break
            if not left:
                raise Declined(f"{each.what} {failure}")
            await asyncio.sleep(each.pause)
    await box.call("keep")


async def _move(
    box: Sandbox,
    step: TaskStep,
    held: contextlib.AsyncExitStack,
    lease: contextlib.AbstractAsyncContextManager[Sandbox],
) -> Sandbox:
    """The first is given back before the second is asked for, or a full pool would wait for itself."""
    folder, files = box.folder, await box.call("get", paths=list(step.carried or [box.folder]))
    await held.aclose()
    fresh = await held.enter_async_context(lease)
    if not step.carried:
        await fresh.call("clear", paths=[folder])
    await fresh.call("put", folder="/", data=files)
    return fresh


async def _verify(box: Sandbox, step: TaskStep) -> VerifierResult:
    turn = step.verifier
    await box.confine(turn.egress)
    await box.call("clear", paths=[TESTS, VERDICTS])
    await box.call("put", folder=TESTS, data=step.tests.files)
    line = with_shell(f"{TESTS}/{step.tests.name}")
    ran = await box.run(line, turn.seconds, VERIFIER_OUTPUT_BYTES, env=dict(turn.env), user=turn.user)
    # The agent's code runs under the tests, and may be what hangs them or has them killed.
    if ran.ended or ran.code == 128 + signal.SIGKILL:
        return VerifierResult({"reward": 0.0}, f"The verifier {ran.failure}")
    rewards = _in_output(ran) if step.verdict == "swebench" else await _in_files(box)
    if not rewards:
        wanted = "printed no results" if step.verdict == "swebench" else f"wrote no reward to {VERDICTS}"
        raise Declined(f"the verifier {wanted}, and {ran.failure or 'ended with: ' + ran.output[-500:]}")
    return VerifierResult(rewards, ran.output[-KEPT_CHARACTERS:])


def _in_output(ran: CommandResult) -> dict[str, float]:
    _, mark, results = ran.output.rpartition(SWEBENCH_MARK)
    return {"reward": float("PASSED" in results and "FAILED" not in results)} if mark else {}


async def _in_files(box: Sandbox) -> dict[str, float]:
    for name in ("reward.json", "reward.txt"):
        if (content := await box.call("read", path=f"{VERDICTS}/{name}", limit=2**16)) is None:
            continue
        with contextlib.suppress(ValueError, TypeError, AttributeError, RecursionError):
            found = json.loads(content) if name.endswith("json") else {"reward": content}
            rewards = {key[:100]: float(value) for key, value in found.items()}
            if all(map(math.isfinite, rewards.values())):
                return rewards
        raise Declined(f"the verifier's {name} does not hold finite numbers: {content[:100]!r}")
    return {}
