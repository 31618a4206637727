"""Translates from and to OpenAI's Chat Completions API. `anthropic_api` has the same public functions."""

import contextlib
import json
import time
from typing import Any

from rljob.envs.agent.gateway.calls import (
    EVENT_STREAM_TYPE,
    JSON_TYPE,
    BadModelCall,
    ModelCall,
    ModelResponse,
    content_text,
)
from rljob.models.template_markup import assistant_message
from rljob_api.base import Json


def parse_request(body: Json) -> ModelCall:
    if (body.get("n") or 1) != 1:
        raise BadModelCall("n must be 1. Make several calls, at the same time if you like.")
    stop = body.get("stop") or ()
    return ModelCall(
        messages=[_convert_message(message) for message in body["messages"]],
        tools=[{"type": "function", "function": dict(tool["function"])} for tool in body.get("tools") or ()],
        max_tokens=body.get("max_completion_tokens") or body.get("max_tokens"),
        stop=(stop,) if isinstance(stop, str) else tuple(stop),
    )


def format_response(request_body: Json, response: ModelResponse) -> tuple[str, str]:
    """Returns the response's content type and body. For a streaming request, the body holds all events at once."""
    calls = [
        {
            "id": f"call_{response.id}_{index}",
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
        }
        for index, call in enumerate(response.calls)
    ]
    message: Json = {"role": "assistant", "content": response.text or (None if calls else "")}
    if response.thinking:
        message["reasoning_content"] = response.thinking
    finish_reason = _finish_reason(response)
    header = {"id": f"chatcmpl-{response.id}", "created": int(time.time()), "model": request_body.get("model", "")}
    usage = {
        "prompt_tokens": response.prompt_tokens,
        "completion_tokens": response.reply_tokens,
        "total_tokens": response.prompt_tokens + response.reply_tokens,
    }
    if not request_body.get("stream"):
        if calls:
            message["tool_calls"] = calls
        choice = {"index": 0, "message": message, "finish_reason": finish_reason}
        return JSON_TYPE, json.dumps(header | {"object": "chat.completion", "choices": [choice], "usage": usage})
    deltas = [message, *({"tool_calls": [call | {"index": index}]} for index, call in enumerate(calls))]
    chunks: list[Json] = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]})
    stream_options = request_body.get("stream_options")
    if isinstance(stream_options, dict) and stream_options.get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    events = [json.dumps(header | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    return EVENT_STREAM_TYPE, "".join(f"data: {event}\n\n" for event in (*events, "[DONE]"))


def error_body(message: str, code: str | None = None) -> Json:
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}


def context_overflow_body(tokens: int, max_tokens: int) -> Json:
    """Returns the error for a prompt that is too long. Clients recognise it by its exact wording."""
    message = (
        f"This model's maximum context length is {max_tokens} tokens. "
        f"However, your messages resulted in {tokens} tokens."
    )
    return error_body(message, "context_length_exceeded")


def _finish_reason(response: ModelResponse) -> str:
    if response.calls:
        return "tool_calls"
    return "length" if response.hit_token_limit else "stop"


def _convert_message(message: Json) -> Json:
    """Returns the chat template's message for one of the API's."""
    role = message["role"]
    text = content_text(message.get("content"))
    if role == "assistant":
        functions = (call["function"] for call in message.get("tool_calls") or ())
        calls = [(function["name"], _parse_arguments(function["arguments"])) for function in functions]
        return assistant_message(text, calls=calls)
    return {"role": "system" if role == "developer" else str(role), "content": text}


def _parse_arguments(arguments: Any) -> Any:
    """Parses a tool call's arguments from JSON text. Anything else is returned unchanged."""
    with contextlib.suppress(ValueError, TypeError):
        return json.loads(arguments)
    return arguments
