"""Plays one episode between the policy and an OpenEnv server."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jinja2

from rljob.envs.conversation import Conversation, Sampler
from rljob.envs.text.openenv import actions, observations
from rljob.envs.text.openenv.actions import ActionFormat, ToolActions
from rljob.envs.text.openenv.client import Observation, OpenEnvClient, RequestRejected, ServerEnded
from rljob.envs.text.openenv.observations import ObservedImages
from rljob.envs.tool_parsing import UNPARSED_CALL_ERROR
from rljob.models.tool_calls.reader import ToolCall, ToolCallReader
from rljob.sandboxes.errors import Died
from rljob.usercode.base import UserCodeError
from rljob.usercode.wire import sanitize_text
from rljob_api.base import Json
from rljob_api.spec import TextEnvSpec

# Some chat templates drop or refuse an empty message.
EMPTY_FIRST_OBSERVATION = "Begin."
EMPTY_OBSERVATION = "(no output)"


@dataclass(frozen=True)
class Opening:
    """How an episode starts, after `reset`."""

    messages: list[Json]
    action_format: ActionFormat

    @property
    def tools(self) -> list[Json]:
        return list(self.action_format.tools) if isinstance(self.action_format, ToolActions) else []


@dataclass
class TurnResult:
    """What came of one reply."""

    rewards: list[float] = field(default_factory=list)
    """The server's reward for each of the reply's actions that got one."""
    is_invalid: bool = False
    """Whether an action could not be read, was rejected, or brought the server down."""


async def start(
    client: OpenEnvClient, text: TextEnvSpec, template: jinja2.Template | None, arguments: Json, images: ObservedImages
) -> Opening:
    """Resets the server with `arguments`, and returns the episode's first messages."""
    assert text.openenv
    try:
        observation = images.take_from(await client.reset(arguments))
    except RequestRejected as error:
        raise UserCodeError(f"reset failed: {error}", error.kind) from None
    if observation.done:
        raise UserCodeError(f"reset ended the episode at once: {observations.render(observation, None):.500}", "Misuse")
    action_format = await actions.choose_format(text.openenv, client)
    first_text = observations.render(observation, template)
    if not (first_text or text.system_prompt):
        raise UserCodeError("the first observation is empty. Describe the task in text.systemPrompt", "Misuse")
    instructions = action_format.instructions
    if pattern := text.openenv.action_pattern:
        instructions += f"\nWrite it so that this regular expression finds it: {pattern}"
    messages: list[Json] = [
        {"role": "system", "content": text.system_prompt or sanitize_text(instructions)},
        {"role": "user", "content": images.put_into(first_text) or EMPTY_FIRST_OBSERVATION},
    ]
    return Opening(messages, action_format)


class OpenEnvEpisode:
    """The conversation and the rewards of one episode. They stay readable if `play` raises."""

    def __init__(
        self,
        text: TextEnvSpec,
        template: jinja2.Template | None,
        call_reader: Callable[[], ToolCallReader],
        sampler: Sampler,
    ) -> None:
        assert text.openenv
        self.conversation = Conversation(sampler)
        self.turns: list[TurnResult] = []
        self._text = text
        self._action_pattern = text.openenv.action_pattern
        self._template = template
        self._call_reader = call_reader
        self._sampler = sampler
        self._images = ObservedImages(sampler.chat.takes_images)
        self._is_done = False

    async def play(self, client: OpenEnvClient, reset_arguments: Json) -> str:
        """Plays until the episode ends, and returns its stop reason."""
        opening = await start(client, self._text, self._template, reset_arguments, self._images)
        self.conversation = Conversation(self._sampler, opening.messages, opening.tools)
        while len(self.turns) < self._text.max_turns:
            reply = await self.conversation.reply()
            if reply is None:
                return "context"
            self.turns.append(TurnResult())
            try:
                await self._act(client, opening, reply)
            except RequestRejected as error:
                self.turns[-1].is_invalid = True
                self._show("user", f"Invalid action: {error}")
            except (ServerEnded, Died) as error:
                # The action may be the cause. As a fault, it would be a way to avoid a low reward.
                self.turns[-1].is_invalid = True
                self._show("user", f"The episode has ended: {error}")
                return "timeout" if isinstance(error, ServerEnded) and error.kind == "Timeout" else "sandboxDied"
            if self._is_done:
                if not any(turn.rewards for turn in self.turns):
                    raise UserCodeError("the server ended the episode without ever giving a reward", "Misuse")
                return "terminated"
        return "maxTurns"

    async def _act(self, client: OpenEnvClient, opening: Opening, reply: str) -> None:
        """Sends a reply's actions to the server, and adds what it answers to the conversation."""
        if isinstance(opening.action_format, ToolActions):
            await self._call_tools(client, opening.tools, reply)
            return
        _, answer = self._sampler.chat.split_reply(reply)
        action = opening.action_format.parse(actions.find_action(answer, self._action_pattern))
        observation = await self._step(client, action)
        # No model reads the last observation, which often lacks the fields that the template needs.
        self._show("user", observations.render(observation, None if observation.done else self._template))

    async def _call_tools(self, client: OpenEnvClient, tools: list[Json], reply: str) -> None:
        parsed = self._call_reader().read(reply, tools)
        if not (parsed.calls or parsed.unparsed):
            raise RequestRejected("the reply calls no tool")
        self.conversation.add_tool_calls(reply, parsed)
        for call in parsed.calls:
            self._show("tool", await self._call_tool(client, call), name=call.name)
            if self._is_done:
                return
        for _ in range(parsed.unparsed):
            self.turns[-1].is_invalid = True
            self._show("tool", UNPARSED_CALL_ERROR, name="")

    async def _call_tool(self, client: OpenEnvClient, call: ToolCall) -> str:
        """Returns the text of a call's result. A failed call is invalid, unless the server has scored it itself."""
        try:
            observation = await self._step(client, ToolActions.call(call.name, call.arguments))
        except RequestRejected as error:
            self.turns[-1].is_invalid = True
            return f"Error: {error}"
        if observations.tool_error(observation) and observation.reward is None:
            self.turns[-1].is_invalid = True
        return observations.render_tool_result(observation)

    async def _step(self, client: OpenEnvClient, action: Json) -> Observation:
        observation = self._images.take_from(await client.step(action))
        if observation.reward is not None:
            self.turns[-1].rewards.append(observation.reward)
        self._is_done = observation.done
        return observation

    def _show(self, role: str, text: str, **fields: str) -> None:
        content = self._images.put_into(sanitize_text(text)) or EMPTY_OBSERVATION
        self.conversation.messages.append({"role": role, **fields, "content": content})
