"""Runs a step's tests in a sandbox, and reads the rewards that they report."""

import contextlib
import json
import math
import signal
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from rljob.envs.agent.task import TaskStep, script_command
from rljob.sandboxes.client import CommandResult, Sandbox
from rljob_sandbox import LOGS_DIR, TESTS_DIR
from rljob_sandbox.wire import CallError

REWARD_FOLDER = f"{LOGS_DIR}/verifier"
SWEBENCH_MARKER = "SWEBench results starts here"
MAX_OUTPUT_BYTES = 2**20
# How much of the end of the agent's and the verifier's output an episode records.
MAX_STORED_OUTPUT_CHARACTERS = 2000


@dataclass(frozen=True)
class VerifierResult:
    """The outcome of one step's tests."""

    rewards: Mapping[str, float]
    output: str = ""
    """The end of the tests' output, or the reason why they gave no result."""
    sandbox_died: bool = False
    """Whether something that ran in the sandbox ended it."""

    @property
    def reward(self) -> float:
        """The reward named "reward", or else the mean of all rewards."""
        return self.rewards["reward"] if "reward" in self.rewards else statistics.fmean(self.rewards.values())


async def verify(sandbox: Sandbox, step: TaskStep) -> VerifierResult:
    """Uploads and runs the step's tests. Raises `CallError` if they finish without reporting a valid reward."""
    settings = step.verifier
    await sandbox.set_egress(settings.egress)
    await sandbox.call("clear", paths=[TESTS_DIR, REWARD_FOLDER])
    await sandbox.call("put", folder=TESTS_DIR, data=step.tests.files)
    command = script_command(f"{TESTS_DIR}/{step.tests.name}")
    result = await sandbox.run(command, settings.seconds, MAX_OUTPUT_BYTES, env=dict(settings.env), user=settings.user)
    # The tests run the agent's code, which may be why they hung or were killed. So that scores 0, and is not a fault.
    if result.ended or result.code == 128 + signal.SIGKILL:
        return VerifierResult({"reward": 0.0}, f"The verifier {result.failure}")
    is_swebench = step.reward_format == "swebench"
    rewards = _parse_swebench_output(result) if is_swebench else await _read_reward_file(sandbox)
    if not rewards:
        problem = "printed no results" if is_swebench else f"wrote no reward to {REWARD_FOLDER}"
        raise CallError(f"the verifier {problem}, and {result.failure or 'ended with: ' + result.output[-500:]}")
    return VerifierResult(rewards, result.output[-MAX_STORED_OUTPUT_CHARACTERS:])


def _parse_swebench_output(result: CommandResult) -> dict[str, float]:
    """Returns a reward of 1 or 0 from the results after the last marker, or no reward if there is no marker."""
    _, marker, results = result.output.rpartition(SWEBENCH_MARKER)
    if not marker:
        return {}
    passed = "PASSED" in results and "FAILED" not in results
    return {"reward": 1.0 if passed else 0.0}


async def _read_reward_file(sandbox: Sandbox) -> dict[str, float]:
    """Returns the rewards in reward.json, or else the one in reward.txt, or none if neither file exists."""
    for name in ("reward.json", "reward.txt"):
        content = await sandbox.call("read", path=f"{REWARD_FOLDER}/{name}", limit=2**16)
        if content is None:
            continue
        with contextlib.suppress(ValueError, TypeError, AttributeError, RecursionError):
            raw_rewards = json.loads(content) if name.endswith("json") else {"reward": content}
            rewards = {key[:100]: float(value) for key, value in raw_rewards.items()}
            if all(map(math.isfinite, rewards.values())):
                return rewards
        raise CallError(f"the verifier's {name} does not hold finite numbers: {content[:100]!r}")
    return {}
