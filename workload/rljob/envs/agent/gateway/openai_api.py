"""OpenAI's chat completions."""

import contextlib
import json
import time
from typing import Any

from rljob.envs.agent.gateway.calls import EVENTS, JSON, BadModelCall, ModelCall, ModelResponse, said, text_of
from rljob_api.base import Json


def read(body: Json) -> ModelCall:
    if (body.get("n") or 1) != 1:
        raise BadModelCall("n must be 1. Make several calls, at the same time if you like.")
    stop = body.get("stop") or ()
    return ModelCall(
        [_message(each) for each in body["messages"]],
        [{"type": "function", "function": dict(each["function"])} for each in body.get("tools") or ()],
        body.get("max_completion_tokens") or body.get("max_tokens"),
        (stop,) if isinstance(stop, str) else tuple(stop),
    )


def write(body: Json, answer: ModelResponse) -> tuple[str, str]:
    calls = [
        {
            "id": f"call_{answer.id}_{n}",
            "type": "function",
            "function": {"name": each.name, "arguments": json.dumps(each.arguments)},
        }
        for n, each in enumerate(answer.calls)
    ]
    message: Json = {"role": "assistant", "content": answer.text or (None if calls else "")}
    reason = "tool_calls" if calls else "length" if answer.cut_short else "stop"
    head = {"id": f"chatcmpl-{answer.id}", "created": int(time.time()), "model": body.get("model", "")}
    usage = {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.reply_tokens,
        "total_tokens": answer.prompt_tokens + answer.reply_tokens,
    }
    if not body.get("stream"):
        choice = {"index": 0, "message": message | ({"tool_calls": calls} if calls else {}), "finish_reason": reason}
        return JSON, json.dumps(head | {"object": "chat.completion", "choices": [choice], "usage": usage})
    deltas = [message, *({"tool_calls": [each | {"index": n}]} for n, each in enumerate(calls))]
    chunks: list[Json] = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]})
    if isinstance(options := body.get("stream_options"), dict) and options.get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    events = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    return EVENTS, "".join(f"data: {each}\n\n" for each in (*events, "[DONE]"))


def error(message: str, code: str | None = None) -> Json:
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}


def too_long(tokens: int, most: int) -> Json:
    """Clients know this error by its words."""
    message = (
        f"This model's maximum context length is {most} tokens. However, your messages resulted in {tokens} tokens."
    )
    return error(message, "context_length_exceeded")


def _message(message: Json) -> Json:
    role, text = message["role"], text_of(message.get("content"))
    if role == "assistant":
        calls = (each["function"] for each in message.get("tool_calls") or ())
        return said(text, [(each["name"], _arguments(each["arguments"])) for each in calls])
    return {"role": "system" if role == "developer" else str(role), "content": text}


def _arguments(given: Any) -> Any:
    with contextlib.suppress(ValueError, TypeError):
        return json.loads(given)
    return given
