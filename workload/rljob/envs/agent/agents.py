"""The two kinds of agent: a user's command that calls the model, and a built-in loop that runs shell commands."""

import asyncio
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rljob.envs.agent.gateway.gateway import Gateway
from rljob.envs.agent.task import TaskStep
from rljob.envs.agent.verifier import MAX_STORED_OUTPUT_CHARACTERS
from rljob.envs.conversation import PROMPT_TOO_LONG, ContextOverflow, Conversation, Sampler
from rljob.models.tool_calls.reader import ToolCallReader
from rljob.sandboxes.client import CommandResult, Sandbox
from rljob.sandboxes.errors import Fault
from rljob_api.reasons import Reason
from rljob_api.spec import AgentSpec
from rljob_sandbox import LOGS_DIR, MODEL_PORT
from rljob_sandbox.wire import CallError

SYSTEM_PROMPT = (
    "You work in a Linux shell. To run a command, reply with it in one ```bash block, and you will see its output. "
    "The shell keeps its folder and variables. When the task is done, reply without a block."
)
PROMPT_FILE = f"{LOGS_DIR}/prompt.md"
# Linux limits a single command-line argument to 128 KiB.
MAX_ARGUMENT_BYTES = 2**17 - 64


@dataclass
class AgentSession:
    """The agent's side of one episode, over all steps of its task. A step here is a `TaskStep`, not a training step."""

    agent: AgentSpec
    sampler: Sampler
    command_timeout: float
    """The time limit in seconds for each command of the built-in agent."""
    get_call_reader: Callable[[], ToolCallReader]
    stop_reason: str = "stop"
    """Why the agent stopped in the latest step."""
    output: str = ""
    """The end of what the user's command printed in the latest step."""
    turns_after_step: list[int] = field(default_factory=list)
    """For each step, the number of turns that the episode had when the agent stopped."""

    def __post_init__(self) -> None:
        self.conversation = Conversation(self.sampler)

    async def run_step(self, sandbox: Sandbox, step: TaskStep) -> None:
        """Lets the agent work on one step. This is a `trial.Solver`."""
        try:
            if self.agent.command:
                self.stop_reason = await self._run_user_agent(sandbox, step)
            else:
                self.stop_reason = await self._run_built_in_agent(sandbox, step)
        finally:
            self.turns_after_step.append(len(self.conversation.turns))

    async def _run_built_in_agent(self, sandbox: Sandbox, step: TaskStep) -> str:
        """Runs the command in each reply and shows the model its output, until a reply has none. Returns why it ended.

        The model sees only the messages of the current step, while the conversation records those of all steps.
        """
        messages = [
            {"role": "system", "content": self.agent.system_prompt or SYSTEM_PROMPT},
            {"role": "user", "content": step.prompt},
        ]
        self.conversation.messages += messages
        seconds_left = step.agent.seconds  # Only commands count against the limit, and sampling does not.
        for _ in range(self.agent.max_turns):
            try:
                reply, turn = await self.conversation.sample(messages, (), self.sampler.decoding)
            except ContextOverflow:
                if not self.conversation.turns:
                    raise Fault(Reason.PROMPTS_TOO_LONG, PROMPT_TOO_LONG) from None
                return "context"
            messages.append({"role": "assistant", "content": reply})
            self.conversation.messages.append(messages[-1])
            command = extract_command(self.sampler.chat.split_reply(reply)[1])
            if command is None:
                return turn.reply.stop_reason
            started_at = time.monotonic()
            result = await sandbox.shell(command, min(self.command_timeout, seconds_left), step.agent.user)
            messages.append({"role": "user", "content": _format_observation(result)})
            self.conversation.messages.append(messages[-1])
            seconds_left -= time.monotonic() - started_at
            if seconds_left <= 0:
                return "timeout"
        return "maxTurns"

    async def _run_user_agent(self, sandbox: Sandbox, step: TaskStep) -> str:
        """Runs `agent.command` while a `Gateway` answers its calls to the model. Returns why it ended."""
        gateway = Gateway(self.conversation, self.sampler, self.agent.max_turns, self.get_call_reader)
        sandbox.model = gateway.answer
        command = asyncio.create_task(self._run_command(sandbox, step))
        stop_requested = asyncio.create_task(gateway.stop_requested.wait())
        try:
            await asyncio.wait([command, stop_requested], return_when=asyncio.FIRST_COMPLETED)
            if not command.done():
                await sandbox.call("stop")
            result = await command
        finally:
            sandbox.model = None
            command.cancel()
            stop_requested.cancel()
            await asyncio.gather(command, return_exceptions=True)
            await gateway.finish()
        self.output = result.output[-MAX_STORED_OUTPUT_CHARACTERS:]
        if not self.conversation.turns:
            api_error = f" It was told: {gateway.last_error_message}" if gateway.last_error_message else ""
            raise Fault(
                Reason.AGENT_FAILED, f"the agent got no reply from the model.{api_error} It {result.failure or 'ended'}"
            )
        return gateway.stop_reason or result.ended or ("agentError" if result.code else "stop")

    async def _run_command(self, sandbox: Sandbox, step: TaskStep) -> CommandResult:
        """Runs `agent.command` with environment variables that point API clients at the gateway."""
        port = await sandbox.listen()
        url = f"http://localhost:{port}"
        env = {
            "OPENAI_BASE_URL": f"{url}/v1",
            "OPENAI_API_BASE": f"{url}/v1",
            "OPENAI_API_KEY": "unused",
            "ANTHROPIC_API_KEY": "unused",
            "ANTHROPIC_BASE_URL": url,
        }
        env |= {name: _replace_model_port(value, port) for name, value in self.agent.env.items()}
        try:
            if any("{promptFile}" in argument for argument in self.agent.command):
                await sandbox.call("write", path=PROMPT_FILE, data=step.prompt.encode())
            command = list(_fill_placeholders(self.agent.command, step.prompt, port))
            return await sandbox.run(command, step.agent.seconds, env=env, user=step.agent.user)
        except CallError as error:
            if self.conversation.turns:
                raise
            where = f"the image {sandbox.image}" if sandbox.image else "the sandbox"
            hint = f", nor in /agent/bin of {self.agent.image}" if self.agent.image and "command" in str(error) else ""
            raise Fault(Reason.AGENT_FAILED, f"the agent cannot start: {error} in {where}{hint}") from None


def extract_command(answer: str) -> str | None:
    """Returns the answer's first code block that is marked bash, sh or shell, or is not marked, or else None."""
    # The pattern captures the fence, the language and the code. As in Markdown, a longer fence may hold shorter ones.
    blocks = re.findall(r"(`{3,})(\w*)[ \t]*\n(.*?)\n?[ \t]*\1[ \t]*$", answer, re.DOTALL | re.MULTILINE)
    return next((code for _, language, code in blocks if language in ("bash", "sh", "shell", "")), None)


def _fill_placeholders(command: list[str], prompt: str, port: int) -> Iterator[str]:
    """Yields the command's arguments with {prompt}, {promptFile} and the model's port filled in."""
    for argument in command:
        if "{prompt}" in argument and (len(prompt.encode()) > MAX_ARGUMENT_BYTES or "\0" in prompt):
            raise Fault(
                Reason.AGENT_FAILED, "the prompt cannot be an argument, being over 128 KiB or binary: use {promptFile}"
            )
        yield _replace_model_port(argument, port).replace("{promptFile}", PROMPT_FILE).replace("{prompt}", prompt)


def _replace_model_port(text: str, port: int) -> str:
    """Replaces the model's documented port on localhost with the port that the gateway really listens on."""
    return re.sub(rf"\b(localhost|127\.0\.0\.1):{MODEL_PORT}\b", rf"\1:{port}", text)


def _format_observation(result: CommandResult) -> str:
    """Returns what the built-in agent shows the model after a command."""
    if result.ended:
        cause = "ran out of time" if result.ended == "timeout" else f"went over the limit of {result.ended}"
        return f"{result.output}\n[The command {cause}, and was killed together with the shell.]".lstrip("\n")
    exit_code = f"\n[exit code {result.code}]" if result.code else ""
    return (result.output + exit_code).strip("\n") or "[no output]"
