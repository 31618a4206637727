"""An episode's chat messages, kept consistent with the exact tokens that the model read and sampled."""

import contextlib
import dataclasses
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rljob import seeds
from rljob.envs.prompts import Prompt, PromptBuilder
from rljob.envs.tasks import Task
from rljob.episodes import Episode, Reply, Rollout, Turn
from rljob.inference.engine import Decoding, SampleRequest
from rljob.models.chat import ChatTokenizer
from rljob.models.tool_calls.reader import ParsedReply
from rljob_api.base import Json

# Sends one request to an inference engine.
Generate = Callable[[SampleRequest], Awaitable[Reply]]
PROMPT_TOO_LONG = "the first prompt is longer than model.maxLength"


class Room:
    """An episode's room in an engine's KV cache. This base class is for engines that always have room."""

    async def acquire(self) -> None:
        """Waits until the engine has room."""

    def release(self) -> None:
        """Gives the room back, if it is held."""

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Keeps room between an episode's turns. Enter it before any time limit starts, and before taking a sandbox.

        Outside this context, each request waits for room by itself.
        """
        try:
            await self.acquire()
            yield
        finally:
            self.release()


@dataclass(frozen=True)
class Sampler:
    """Everything that one episode needs to sample replies from the policy."""

    chat: ChatTokenizer
    generate: Generate
    decoding: Decoding
    max_length: int
    """The context length in tokens, for prompt and reply together."""
    seed: int
    """The episode's seed, from which that of each request is derived."""
    room: Room = dataclasses.field(default_factory=Room)


class ContextOverflow(Exception):
    """Raised when a prompt leaves no room for a reply. `tokens` is a lower bound on the prompt's length."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens


class _PromptFacts(NamedTuple):
    """What an episode's record needs of one turn's prompt."""

    prefilled_characters: int
    message_count: int
    tools: Sequence[Json]


class Conversation:
    """The messages and turns of one episode."""

    def __init__(self, sampler: Sampler, messages: Sequence[Json] = (), tools: Sequence[Json] = ()) -> None:
        self.messages = list(messages)
        self.turns: list[Turn] = []
        self._sampler = sampler
        self._tools = tools
        self._prompts = PromptBuilder(sampler.chat, sampler.max_length)
        self._parsed_calls = 0
        self._unparsed_calls = 0
        self._turn_prompts: list[_PromptFacts] = []
        self._request_numbers = itertools.count()

    async def reply(self) -> str | None:
        """Samples the next reply, appends it to `messages`, and returns its text.

        Returns None if the context is full: either there was no room for a reply, or the one appended was cut short.
        """
        decoding = self._sampler.decoding
        try:
            content, turn = await self.sample(self.messages, self._tools, decoding)
        except ContextOverflow:
            return None
        self.messages.append({"role": "assistant", "content": content})
        limited_by_context = self._sampler.max_length - turn.prompt_length < decoding.max_new_tokens
        return None if turn.reply.stop_reason == "length" and limited_by_context else content

    async def sample(self, messages: Sequence[Json], tools: Sequence[Json], decoding: Decoding) -> tuple[str, Turn]:
        """Samples a reply to arbitrary `messages`, and returns its text and its turn.

        Calls may run concurrently. The turn is recorded, but updating `self.messages` is left to the caller.
        """
        return await self.sample_prompt(self.build_prompt(messages, tools), decoding)

    def build_prompt(self, messages: Sequence[Json], tools: Sequence[Json]) -> Prompt:
        """Returns the prompt for a reply to `messages`. Raises `ContextOverflow` if it leaves no room for one."""
        prompt = self._prompts.build(messages, tools)
        if len(prompt.tokens) >= self._sampler.max_length:
            raise ContextOverflow(len(prompt.tokens))
        return prompt

    async def sample_prompt(self, prompt: Prompt, decoding: Decoding) -> tuple[str, Turn]:
        """Does what `sample` does, for a prompt from `build_prompt`."""
        max_new_tokens = min(self._sampler.max_length - len(prompt.tokens), decoding.max_new_tokens)
        seed = seeds.derive(self._sampler.seed, next(self._request_numbers))
        decoding = dataclasses.replace(decoding, max_new_tokens=max_new_tokens)
        # A prompt that rewrites the history still starts as the last turn did.
        routed_by = prompt.previous or (self.turns[-1] if self.turns else None)
        known_experts = 0
        if routed_by and routed_by.experts:
            known_experts = min(prompt.tokens.common_prefix_length(routed_by.as_input), routed_by.routed_length)
        request = SampleRequest(prompt.tokens, decoding, seed, known_experts)
        turn = Turn.create(prompt.tokens, await self._sampler.generate(request), prompt.previous, routed_by)
        self.turns.append(turn)
        self._turn_prompts.append(_PromptFacts(len(prompt.prefilled), len(prompt.messages), prompt.tools))
        return self._prompts.add_reply(prompt, turn), turn

    def discard(self, turn: Turn) -> None:
        """Leaves a turn out of the episode, so that it is not trained on."""
        index = next(index for index, recorded in enumerate(self.turns) if recorded is turn)
        del self.turns[index]
        del self._turn_prompts[index]

    def add_tool_calls(self, reply: str, parsed: ParsedReply) -> None:
        """Records the calls in a sampled reply, for which tool results will follow."""
        self._prompts.add_tool_calls(reply, parsed)
        self._parsed_calls += len(parsed.calls)
        self._unparsed_calls += parsed.unparsed

    def count_unparsed_calls(self, count: int) -> None:
        """Records calls that did not parse, in a reply that is treated as plain text."""
        self._unparsed_calls += count

    def to_rollout(self, task: Task, stop_reason: str, *, cut_off: bool = False, **outcome: Any) -> Rollout:
        """Returns the finished conversation as a rollout. `outcome` holds further fields of `Episode`.

        `cut_off` means that the task had not ended. The state that was reached is then recorded for a critic to value.
        """
        last_prompt = self._turn_prompts[-1] if self.turns else None
        replies = [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]
        episode = Episode(
            environment=task.environment,
            task=task.id,
            messages=self.messages,
            stop_reason=stop_reason,
            tokens=sum(len(turn.reply.tokens) for turn in self.turns),
            turns=len(self.turns),
            versions=tuple(turn.reply.version for turn in self.turns),
            prefilled=tuple(prompt.prefilled_characters for prompt in self._turn_prompts),
            tools=last_prompt.tools if last_prompt else (),
            truncated=any(turn.reply.stop_reason == "length" for turn in self.turns),
            branched=bool(last_prompt and replies and replies[-1] != last_prompt.message_count),
            tool_calls=self._parsed_calls,
            unparsed_tool_calls=self._unparsed_calls,
            **outcome,
        )
        if not cut_off:
            return Rollout(episode, self.turns)
        if self.messages[-1]["role"] == "assistant":
            state = self.turns[-1].as_input
        else:
            state = self._prompts.build(self.messages, self._tools).tokens
        return Rollout(episode, self.turns, state.truncated(self._sampler.max_length - 1))
