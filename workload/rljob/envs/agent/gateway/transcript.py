"""Samples the replies to an agent's calls, and keeps the episode's turns and messages."""

import json
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rljob.envs.agent.gateway import selection, system_messages
from rljob.envs.agent.gateway.attachments import AttachmentReader
from rljob.envs.agent.gateway.calls import AgentMessage, ModelCall, ModelResponse, ResponseHeader
from rljob.envs.agent.gateway.history import Exchange, ReplyIndex
from rljob.envs.conversation import Conversation, Sampler
from rljob.envs.prompts import Prompt
from rljob.models.tool_calls.reader import ParsedReply, ToolCallReader
from rljob_api.base import Json
from rljob_api.spec.gateway import GatewaySpec


@dataclass(frozen=True)
class PreparedCall:
    """A call that the model can answer."""

    call: ModelCall
    history: Sequence[Json]
    """The call's messages, with the model's replies as they were sampled."""
    prompt: Prompt
    call_reader: ToolCallReader | None


class Transcript:
    """The calls of one episode's agent, as turns and messages of its `Conversation`.

    Sampling parameters in a call, such as the temperature, are ignored, because the trainer must know the distribution
    that each token was drawn from. A call can only lower the token limit and add stop strings.
    """

    def __init__(
        self, conversation: Conversation, sampler: Sampler, get_call_reader: Callable[[], ToolCallReader]
    ) -> None:
        self._conversation = conversation
        self._sampler = sampler
        self._get_call_reader = get_call_reader
        self._replies = ReplyIndex()
        self._attachments = AttachmentReader(sampler.chat)
        self._recorded_prefixes: set[int] = set()
        """The hashes of the lists of messages whose last message is in the episode's record."""
        self._step_replies: dict[Exchange, Json] = {}
        """The exchanges of the current step, each with its reply in the episode's record."""

    def count_tokens(self, call: ModelCall) -> int:
        call = self._attachments.resolve(call, only_counts=True)
        messages = self._prompt_messages(call, [given.message for given in call.messages])
        return self._sampler.chat.prompt_length(messages, call.tools)

    def prepare(self, call: ModelCall) -> PreparedCall:
        """Builds the call's prompt. Raises `BadModelCall`, `ContextOverflow` or `Refusal` if it cannot be answered."""
        call = self._attachments.resolve(call)
        history = self._replies.restore(call)
        call_reader = self._get_call_reader() if call.tools else None
        prompt = self._conversation.build_prompt(self._prompt_messages(call, history), call.tools)
        return PreparedCall(call, history, prompt, call_reader)

    async def sample(self, prepared: PreparedCall, header: ResponseHeader) -> tuple[Exchange, ModelResponse]:
        """Samples and records one turn."""
        call = prepared.call
        default = self._sampler.decoding
        max_new_tokens = min(call.max_tokens or default.max_new_tokens, default.max_new_tokens)
        decoding = replace(default, max_new_tokens=max_new_tokens, stop=default.stop + call.stop)
        asked_at = time.monotonic()
        sampled_text, turn = await self._conversation.sample_prompt(prepared.prompt, decoding)

        stop_string = min((stop for stop in call.stop if stop in sampled_text), key=sampled_text.find, default=None)
        text = sampled_text.partition(stop_string)[0] if stop_string else sampled_text
        parsed = prepared.call_reader.read(text, call.tools) if prepared.call_reader else ParsedReply(text)
        if parsed.unparsed:  # The agent gets the whole reply as text, and may tell the model what is wrong.
            self._conversation.count_unparsed_calls(parsed.unparsed)
            parsed = ParsedReply(text)
        elif parsed.calls:
            self._conversation.add_tool_calls(sampled_text, parsed)
        thinking, text = self._sampler.chat.split_own_thinking(parsed.preamble.rstrip() if parsed.calls else text)

        calls = [(header.call_id(index), made.name, made.arguments) for index, made in enumerate(parsed.calls)]
        exchange = Exchange(
            id=header.id,
            model=header.model,
            lets_model_act=call.lets_model_act,
            instructions=sys.intern(call.instructions),
            history=prepared.history,
            sent=AgentMessage.from_reply(text, calls),
            sampled_text=sampled_text,
            turn=turn,
            asked_at=asked_at,
            answered_at=time.monotonic(),
        )
        self._record(prepared.prompt.messages, exchange)
        hit_token_limit = turn.reply.stop_reason == "length"
        return exchange, ModelResponse(
            text, thinking, parsed.calls, hit_token_limit, stop_string, len(turn.reply.tokens)
        )

    def mark_received(self, exchange: Exchange) -> None:
        exchange.received = True
        self._replies.add(exchange)

    def end_step(self, settings: GatewaySpec) -> list[str]:
        """Takes the replies that are not trained on out of the episode's turns. Returns their roles in its messages."""
        roles: list[str] = []
        for exchange, role in selection.untrained_replies(list(self._step_replies), settings):
            self._conversation.discard(exchange.turn)
            self._step_replies[exchange]["role"] = role
            roles.append(role)
        self._step_replies = {}
        return roles

    def _prompt_messages(self, call: ModelCall, history: Sequence[Json]) -> list[Json]:
        system = [{"role": "system", "content": call.instructions}] if call.instructions else []
        return system_messages.fit_to_template([*system, *history], self._sampler.chat)

    def _record(self, messages: Sequence[Json], exchange: Exchange) -> None:
        """Appends to the episode's record the messages that follow those shared with an earlier call, and the reply.

        In the record, only sampled replies have the role "assistant". Those that the agent supplies become "history".
        """
        prefix = 0
        for message in messages:
            prefix = hash((prefix, json.dumps(message, default=repr)))
            if prefix not in self._recorded_prefixes:
                self._recorded_prefixes.add(prefix)
                is_supplied = message["role"] == "assistant"
                self._conversation.messages.append(message | {"role": "history"} if is_supplied else message)
        reply = exchange.reply
        self._recorded_prefixes.add(hash((prefix, json.dumps(reply))))
        self._conversation.messages.append(reply)
        self._step_replies[exchange] = reply
