"""Answers one agent's calls, and records each as a turn of its episode."""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import replace

from rljob.envs.agent.gateway import anthropic_api, openai_api
from rljob.envs.agent.gateway.calls import JSON, BadModelCall, ModelCall, ModelResponse, fingerprint, said
from rljob.envs.conversation import ContextOverflow, Conversation, Sampler
from rljob.models import tool_calls
from rljob.sandboxes.client import Response
from rljob_api.base import Json
from rljob_api.errors import Refusal

ROUTES = {"/chat/completions": openai_api, "/messages": anthropic_api, "/messages/count_tokens": anthropic_api}
MODELS = {"object": "list", "data": [{"id": "policy", "object": "model", "created": 0, "owned_by": "rljob"}]}


class Gateway:
    """The agent's temperature and the like are ignored: the trainer must know what each token was drawn from."""

    def __init__(
        self, talk: Conversation, policy: Sampler, max_turns: int, parser: Callable[[list[Json]], tool_calls.Parser]
    ) -> None:
        self._talk, self._policy, self._left, self._parser = talk, policy, max_turns, parser
        self._as_sampled: dict[str, str] = {}
        self._latest: Sequence[Json] = ()
        self._open: set[asyncio.Task[Response]] = set()
        self._error: Exception | None = None
        self.over = asyncio.Event()
        """Set once the agent is to be stopped."""
        self.reason: str | None = None
        """Why its last call got no reply: maxTurns or context."""
        self.complaint: str | None = None

    async def answer(self, path: str, data: bytes) -> Response:
        self._open.add(task := asyncio.create_task(self._respond(path, data)))
        task.add_done_callback(self._open.discard)
        return await asyncio.shield(task)

    async def finish(self) -> None:
        """An engine goes on with a request that nobody waits for. An error of ours must not pass for the agent's."""
        await asyncio.gather(*self._open)
        if self._error:
            raise self._error

    async def _respond(self, path: str, data: bytes) -> Response:
        # Anthropic's client adds /v1 itself, also to an address that has it.
        route = path.removeprefix("/v1").removeprefix("/v1").rstrip("/")
        if route == "/models":
            return 200, JSON, json.dumps(MODELS)
        if (api := ROUTES.get(route)) is None:
            self.complaint = f"There is no {path:.100}, only /v1/chat/completions and /v1/messages."
            return 404, JSON, json.dumps(openai_api.error(self.complaint))
        try:
            body, call = _read(api.read, data)
            if route.endswith("count_tokens"):
                tokens = self._policy.chat.encode(self._policy.chat.render(call.messages, call.tools))
                return 200, JSON, json.dumps({"input_tokens": len(tokens)})
            kind, text = api.write(body, await self._sample(call))
            return 200, kind, text
        except ContextOverflow as full:
            self.reason, problem = "context", api.too_long(full.tokens, self._policy.max_length)
        except (BadModelCall, Refusal) as error:
            problem = api.error(str(error))
        except Exception as error:
            self._error, problem = error, api.error("The episode is over.")
            self.over.set()
        self.complaint = problem["error"]["message"]
        return 400, JSON, json.dumps(problem)

    async def _sample(self, call: ModelCall) -> ModelResponse:
        if self._left == 0:
            self.reason = "maxTurns"
            self.over.set()
            raise BadModelCall("The episode has had all its turns.")
        parse = self._parser(call.tools) if call.tools else None
        usual, messages = self._policy.decoding, [self._restored(each) for each in call.messages]
        most = min(call.max_tokens or usual.max_new_tokens, usual.max_new_tokens)
        self._left -= 1
        try:
            raw, turn = await self._talk.sample(
                messages, call.tools, replace(usual, max_new_tokens=most, stop=usual.stop + call.stop)
            )
        except (ContextOverflow, Refusal):
            self._left += 1
            raise
        self.reason = self.reason if self.over.is_set() else None
        self._note(messages, raw)
        stop = min((each for each in call.stop if each in raw), key=raw.find, default=None)
        text = raw.partition(stop)[0] if stop else raw
        calls = parse(text) if parse else []
        calls = [] if any(each.problem for each in calls) else calls
        text = tool_calls.words_beside(text).rstrip() if calls else text
        self._as_sampled[fingerprint(said(text, [(each.name, each.arguments) for each in calls]))] = raw
        name = f"{self._policy.seed % 2**32:08x}{len(self._talk.turns):04d}"
        cut_short = turn.reply.stop_reason == "length"
        return ModelResponse(name, text, calls, cut_short, stop, turn.prompt_length, len(turn.reply.tokens))

    def _restored(self, message: Json) -> Json:
        """A reply that comes back unchanged is shown as it was sampled, and not as the template would write it."""
        raw = self._as_sampled.get(fingerprint(message)) if message["role"] == "assistant" else None
        return message if raw is None else {"role": "assistant", "content": raw}

    def _note(self, messages: Sequence[Json], reply: str) -> None:
        """The episode's record has what is new in each call. In it, only what was sampled is the assistant's."""
        pairs = enumerate(zip(messages, self._latest, strict=False))
        same = next((index for index, (new, old) in pairs if new != old), min(len(messages), len(self._latest)))
        news = [each | {"role": "history"} if each["role"] == "assistant" else each for each in messages[same:]]
        self._latest = [*messages, {"role": "assistant", "content": reply}]
        self._talk.messages += [*news, self._latest[-1]]


def _read(read: Callable[[Json], ModelCall], data: bytes) -> tuple[Json, ModelCall]:
    try:
        # JSON can spell half of a character, which no tokenizer takes.
        body = json.loads(json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace"))
        return body, read(body)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BadModelCall(f"The request is not of this API's form ({type(error).__name__}: {error!s:.200}).") from None
