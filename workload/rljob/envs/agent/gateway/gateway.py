"""Serves one agent's HTTP calls to the model, and records each as a turn of its episode."""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import replace

from rljob.envs.agent.gateway import anthropic_api, openai_api
from rljob.envs.agent.gateway.calls import (
    JSON_TYPE,
    BadModelCall,
    ModelCall,
    ModelResponse,
    fingerprint,
)
from rljob.envs.conversation import ContextOverflow, Conversation, Sampler
from rljob.models.template_markup import assistant_message
from rljob.models.tool_calls.reader import ParsedReply, ToolCallReader
from rljob.sandboxes.client import HttpResponse
from rljob_api.base import Json
from rljob_api.errors import Refusal

ROUTES = {"/chat/completions": openai_api, "/messages": anthropic_api, "/messages/count_tokens": anthropic_api}
MODELS = {"object": "list", "data": [{"id": "policy", "object": "model", "created": 0, "owned_by": "rljob"}]}


class Gateway:
    """Answers the requests that an agent sends to the model's port in its sandbox, during one `TaskStep`.

    Sampling parameters in a request, such as the temperature, are ignored, because the trainer must know the
    distribution that each token was drawn from. A request can only lower the token limit and add stop strings.
    """

    def __init__(
        self,
        conversation: Conversation,
        sampler: Sampler,
        max_turns: int,
        get_call_reader: Callable[[], ToolCallReader],
    ) -> None:
        self._conversation = conversation
        self._sampler = sampler
        self._turns_left = max_turns
        self._get_call_reader = get_call_reader
        self._sampled_texts: dict[tuple[int | None, str], str] = {}
        """The exact text of each reply, by the position and the fingerprint of the message that the agent received.

        Replies that differ only in their thinking have one fingerprint. Position None has the latest of them.
        """
        self._previous_messages: Sequence[Json] = ()
        """The messages of the latest request, followed by its reply."""
        self._pending: set[asyncio.Task[HttpResponse]] = set()
        self._internal_error: Exception | None = None
        self.stop_requested = asyncio.Event()
        """Set when the agent must be stopped: it is out of turns, or an internal error has occurred."""
        self.stop_reason: str | None = None
        """The episode's stop reason if the agent's last call got no reply: "maxTurns" or "context"."""
        self.last_error_message: str | None = None
        """The message of the latest error that the agent was sent."""

    async def answer(self, path: str, data: bytes) -> HttpResponse:
        """Returns the response to one HTTP request. The request is completed even if this call is cancelled."""
        task = asyncio.create_task(self._respond(path, data))
        self._pending.add(task)
        task.add_done_callback(self._pending.discard)
        return await asyncio.shield(task)

    async def finish(self) -> None:
        """Waits for the pending requests, which an engine continues even if nobody waits for them.

        Raises any internal error that occurred, so that it is not mistaken for a failure of the agent.
        """
        await asyncio.gather(*self._pending)
        if self._internal_error:
            raise self._internal_error

    async def _respond(self, path: str, data: bytes) -> HttpResponse:
        # Anthropic's client adds /v1, even to a base URL that already ends with it.
        route = path.removeprefix("/v1").removeprefix("/v1").rstrip("/")
        if route == "/models":
            return 200, JSON_TYPE, json.dumps(MODELS)
        api = ROUTES.get(route)
        if api is None:
            self.last_error_message = f"There is no {path:.100}, only /v1/chat/completions and /v1/messages."
            return 404, JSON_TYPE, json.dumps(openai_api.error_body(self.last_error_message))
        try:
            request_body, call = _parse_body(api.parse_request, data)
            if route.endswith("count_tokens"):
                tokens = self._sampler.chat.encode(self._sampler.chat.render(call.messages, call.tools))
                return 200, JSON_TYPE, json.dumps({"input_tokens": len(tokens)})
            content_type, response_body = api.format_response(request_body, await self._sample(call))
            return 200, content_type, response_body
        except ContextOverflow as overflow:
            self.stop_reason = "context"
            error_body = api.context_overflow_body(overflow.tokens, self._sampler.max_length)
        except (BadModelCall, Refusal) as error:
            error_body = api.error_body(str(error))
        except Exception as error:
            self._internal_error = error
            error_body = api.error_body("The episode is over.")
            self.stop_requested.set()
        self.last_error_message = error_body["error"]["message"]
        return 400, JSON_TYPE, json.dumps(error_body)

    async def _sample(self, call: ModelCall) -> ModelResponse:
        """Samples and records one turn."""
        if self._turns_left == 0:
            self.stop_reason = "maxTurns"
            self.stop_requested.set()
            raise BadModelCall("The episode has had all its turns.")
        call_reader = self._get_call_reader() if call.tools else None
        messages = [self._restore_sampled_text(position, message) for position, message in enumerate(call.messages)]
        default = self._sampler.decoding
        max_new_tokens = min(call.max_tokens or default.max_new_tokens, default.max_new_tokens)
        self._turns_left -= 1
        try:
            decoding = replace(default, max_new_tokens=max_new_tokens, stop=default.stop + call.stop)
            sampled_text, turn = await self._conversation.sample(messages, call.tools, decoding)
        except (ContextOverflow, Refusal):
            self._turns_left += 1
            raise
        if not self.stop_requested.is_set():
            self.stop_reason = None  # The agent has recovered from any earlier overflow.
        self._record_messages(messages, sampled_text)
        stop_string = min((stop for stop in call.stop if stop in sampled_text), key=sampled_text.find, default=None)
        text = sampled_text.partition(stop_string)[0] if stop_string else sampled_text
        parsed = call_reader.read(text, call.tools) if call_reader else ParsedReply(text)
        if parsed.unparsed:  # The agent gets the whole reply as text, and may tell the model what is wrong.
            self._conversation.count_unparsed_calls(parsed.unparsed)
            parsed = ParsedReply(text)
        elif parsed.calls:
            self._conversation.add_tool_calls(sampled_text, parsed)
        thinking, text = self._sampler.chat.split_own_thinking(parsed.preamble.rstrip() if parsed.calls else text)
        calls = [(tool_call.name, tool_call.arguments) for tool_call in parsed.calls]
        for position in (len(messages), None):
            self._sampled_texts[position, fingerprint(assistant_message(text, calls=calls))] = sampled_text
        return ModelResponse(
            id=f"{self._sampler.seed % 2**32:08x}{len(self._conversation.turns):04d}",
            text=text,
            thinking=thinking,
            calls=parsed.calls,
            hit_token_limit=turn.reply.stop_reason == "length",
            stop_string=stop_string,
            prompt_tokens=turn.prompt_length,
            reply_tokens=len(turn.reply.tokens),
        )

    def _restore_sampled_text(self, position: int, message: Json) -> Json:
        """Replaces a reply that the agent has sent back unchanged with the exact text that was sampled.

        The chat template might write the reply's tool calls differently from how the model did.
        """
        if message["role"] != "assistant":
            return message
        key = fingerprint(message)
        sampled_text = self._sampled_texts.get((position, key), self._sampled_texts.get((None, key)))
        return message if sampled_text is None else {"role": "assistant", "content": sampled_text}

    def _record_messages(self, messages: Sequence[Json], reply: str) -> None:
        """Appends to the episode's record the messages that follow those shared with the last call, and the reply.

        In the record, only sampled replies have the role "assistant". Those that the agent supplies become "history".
        """
        shared = 0
        for message, previous in zip(messages, self._previous_messages, strict=False):
            if message != previous:
                break
            shared += 1
        new_messages = [
            message | {"role": "history"} if message["role"] == "assistant" else message
            for message in messages[shared:]
        ]
        reply_message = {"role": "assistant", "content": reply}
        self._previous_messages = [*messages, reply_message]
        self._conversation.messages += [*new_messages, reply_message]


def _parse_body(parse_request: Callable[[Json], ModelCall], data: bytes) -> tuple[Json, ModelCall]:
    """Returns a request's body as JSON and as a `ModelCall`. Raises `BadModelCall` if it is malformed."""
    try:
        # JSON can encode a lone surrogate, which no tokenizer accepts. The round trip replaces any with "?".
        body = json.loads(json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace"))
        return body, parse_request(body)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BadModelCall(f"The request is not of this API's form ({type(error).__name__}: {error!s:.200}).") from None
