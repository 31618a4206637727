"""The two agents: a command of the user's, and a built-in one that runs the commands in the model's replies."""

import asyncio
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rljob.envs.agent.gateway.gateway import Gateway
from rljob.envs.agent.task import TaskStep
from rljob.envs.agent.trial import KEPT_CHARACTERS
from rljob.envs.conversation import ContextOverflow, Conversation, Sampler
from rljob.models import tool_calls
from rljob.models.thinking import after_thinking
from rljob.sandboxes.client import CommandResult, Sandbox
from rljob.sandboxes.errors import Fault
from rljob_api.base import Json
from rljob_api.reasons import Reason
from rljob_api.spec import AgentSpec
from rljob_sandbox import LOGS, MODEL_PORT
from rljob_sandbox.wire import Declined

SYSTEM_PROMPT = (
    "You work in a Linux shell. To run a command, reply with it in one ```bash block, and you will see its output. "
    "The shell keeps its folder and variables. When the task is done, reply without a block."
)
PROMPT_FILE = f"{LOGS}/prompt.md"
LONGEST_ARGUMENT = 2**17 - 64


@dataclass
class AgentSession:
    """One episode of an agent, over all steps of its task."""

    agent: AgentSpec
    policy: Sampler
    call_seconds: float
    parser: Callable[[list[Json]], tool_calls.Parser]
    reason: str = "stop"
    output: str = ""
    turns_after: list[int] = field(default_factory=list)
    """How many there had been when each step's agent ended."""

    def __post_init__(self) -> None:
        self.talk = Conversation(self.policy)

    async def act(self, box: Sandbox, step: TaskStep) -> None:
        try:
            self.reason = await (self._command(box, step) if self.agent.command else self._built_in(box, step))
        finally:
            self.turns_after.append(len(self.talk.turns))

    async def _built_in(self, box: Sandbox, step: TaskStep) -> str:
        system = {"role": "system", "content": self.agent.system_prompt or SYSTEM_PROMPT}
        messages, left = [system, {"role": "user", "content": step.prompt}], step.agent.seconds
        self.talk.messages += messages
        for _ in range(self.agent.max_turns):
            try:
                reply, turn = await self.talk.sample(messages, (), self.policy.decoding)
            except ContextOverflow:
                if not self.talk.turns:
                    raise Fault(Reason.PROMPTS_TOO_LONG, "the first prompt is longer than model.maxLength") from None
                return "context"
            messages.append({"role": "assistant", "content": reply})
            self.talk.messages.append(messages[-1])
            if (line := command_in(reply)) is None:
                return turn.reply.stop_reason
            started = time.monotonic()
            ran = await box.shell(line, min(self.call_seconds, left), step.agent.user)
            messages.append({"role": "user", "content": _observation(ran)})
            self.talk.messages.append(messages[-1])
            if (left := left - (time.monotonic() - started)) <= 0:
                return "timeout"
        return "maxTurns"

    async def _command(self, box: Sandbox, step: TaskStep) -> str:
        gateway = Gateway(self.talk, self.policy, self.agent.max_turns, self.parser)
        box.model = gateway.answer
        running = asyncio.create_task(self._run(box, step))
        over = asyncio.create_task(gateway.over.wait())
        try:
            await asyncio.wait([running, over], return_when=asyncio.FIRST_COMPLETED)
            if not running.done():
                await box.call("stop")
            ran = await running
        finally:
            box.model = None
            running.cancel()
            over.cancel()
            await asyncio.gather(running, return_exceptions=True)
            await gateway.finish()
        self.output = ran.output[-KEPT_CHARACTERS:]
        if not self.talk.turns:
            told = f" It was told: {gateway.complaint}" if gateway.complaint else ""
            raise Fault(
                Reason.AGENT_FAILED, f"the agent got no reply from the model.{told} It {ran.failure or 'ended'}"
            )
        return gateway.reason or ran.ended or ("agentError" if ran.code else "stop")

    async def _run(self, box: Sandbox, step: TaskStep) -> CommandResult:
        address = f"http://localhost:{(port := await box.listen())}"
        env = {
            **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{address}/v1"),
            **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "unused"),
            "ANTHROPIC_BASE_URL": address,
        }
        env |= {name: _at_port(value, port) for name, value in self.agent.env.items()}
        try:
            if any("{promptFile}" in word for word in self.agent.command):
                await box.call("write", path=PROMPT_FILE, data=step.prompt.encode())
            command = list(_filled(self.agent.command, step.prompt, port))
            return await box.run(command, step.agent.seconds, env=env, user=step.agent.user)
        except Declined as error:
            if self.talk.turns:
                raise
            where = f"the image {box.image}" if box.image else "the sandbox"
            hint = f", nor in /agent/bin of {self.agent.image}" if self.agent.image and "command" in str(error) else ""
            raise Fault(Reason.AGENT_FAILED, f"the agent cannot start: {error} in {where}{hint}") from None


def command_in(reply: str) -> str | None:
    """The first block for a shell. As in Markdown, a longer fence may hold shorter ones."""
    blocks = re.findall(r"(`{3,})(\w*)[ \t]*\n(.*?)\n?[ \t]*\1[ \t]*$", after_thinking(reply), re.DOTALL | re.MULTILINE)
    return next((text for _, language, text in blocks if language in ("bash", "sh", "shell", "")), None)


def _filled(command: list[str], prompt: str, port: int) -> Iterator[str]:
    for word in command:
        if "{prompt}" in word and (len(prompt.encode()) > LONGEST_ARGUMENT or "\0" in prompt):
            raise Fault(
                Reason.AGENT_FAILED, "the prompt cannot be an argument, being over 128 KiB or binary: use {promptFile}"
            )
        yield _at_port(word, port).replace("{promptFile}", PROMPT_FILE).replace("{prompt}", prompt)


def _at_port(text: str, port: int) -> str:
    return re.sub(rf"\b(localhost|127\.0\.0\.1):{MODEL_PORT}\b", rf"\1:{port}", text)


def _observation(ran: CommandResult) -> str:
    if ran.ended:
        how = "ran out of time" if ran.ended == "timeout" else f"went over the limit of {ran.ended}"
        return f"{ran.output}\n[The command {how}, and was killed together with the shell.]".lstrip("\n")
    return (ran.output + (f"\n[exit code {ran.code}]" if ran.code else "")).strip("\n") or "[no output]"
