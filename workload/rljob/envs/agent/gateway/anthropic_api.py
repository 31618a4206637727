"""Translates from and to Anthropic's Messages API. `openai_api` has the same public functions."""

import json
from collections.abc import Iterator

from rljob.envs.agent.gateway.calls import (
    EVENT_STREAM_TYPE,
    JSON_TYPE,
    ModelCall,
    ModelResponse,
    content_text,
)
from rljob.models.template_markup import assistant_message
from rljob_api.base import Json

# The types of content block that are accepted, but are not part of a message's text.
NON_TEXT_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")


def parse_request(body: Json) -> ModelCall:
    system = [{"role": "system", "content": content_text(body["system"])}] if body.get("system") else []
    functions = [
        {"name": tool["name"], "description": tool.get("description", ""), "parameters": tool.get("input_schema", {})}
        for tool in body.get("tools") or ()
    ]
    return ModelCall(
        messages=[*system, *(converted for message in body["messages"] for converted in _convert_message(message))],
        tools=[{"type": "function", "function": function} for function in functions],
        max_tokens=body.get("max_tokens"),
        stop=tuple(body.get("stop_sequences") or ()),
    )


def format_response(request_body: Json, response: ModelResponse) -> tuple[str, str]:
    """Returns the response's content type and body. For a streaming request, the body holds all events at once."""
    blocks: list[Json] = [{"type": "text", "text": response.text}] if response.text or not response.calls else []
    blocks += [
        {"type": "tool_use", "id": f"toolu_{response.id}_{index}", "name": call.name, "input": call.arguments}
        for index, call in enumerate(response.calls)
    ]
    stop_fields = {"stop_reason": _stop_reason(response), "stop_sequence": response.stop_string}
    usage = {"input_tokens": response.prompt_tokens, "output_tokens": response.reply_tokens}
    header = {
        "id": f"msg_{response.id}",
        "type": "message",
        "role": "assistant",
        "model": request_body.get("model", ""),
    }
    if not request_body.get("stream"):
        return JSON_TYPE, json.dumps(header | stop_fields | {"content": blocks, "usage": usage})
    empty_message = header | dict.fromkeys(stop_fields) | {"content": [], "usage": usage | {"output_tokens": 0}}
    events: list[Json] = [
        {"type": "message_start", "message": empty_message},
        *(event | {"index": index} for index, block in enumerate(blocks) for event in _block_events(block)),
        {"type": "message_delta", "delta": stop_fields, "usage": usage},
        {"type": "message_stop"},
    ]
    return EVENT_STREAM_TYPE, "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


def error_body(message: str, code: str | None = None) -> Json:
    return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}


def context_overflow_body(tokens: int, max_tokens: int) -> Json:
    """Returns the error for a prompt that is too long. Clients recognise it by its exact wording."""
    return error_body(f"prompt is too long: {tokens} tokens > {max_tokens} maximum")


def _stop_reason(response: ModelResponse) -> str:
    if response.calls:
        return "tool_use"
    if response.hit_token_limit:
        return "max_tokens"
    return "stop_sequence" if response.stop_string else "end_turn"


def _convert_message(message: Json) -> Iterator[Json]:
    """Yields the chat template's messages for one of the API's. Each tool result becomes a message of its own."""
    content = message["content"]
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    text = content_text([block for block in blocks if block["type"] not in NON_TEXT_BLOCKS])
    tool_results = [block for block in blocks if block["type"] == "tool_result"]
    yield from ({"role": "tool", "content": content_text(result.get("content"))} for result in tool_results)
    if message["role"] == "assistant":
        calls = [(block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
        yield assistant_message(text, calls=calls)
    elif text or not tool_results:
        yield {"role": str(message["role"]), "content": text}


def _block_events(block: Json) -> Iterator[Json]:
    """Yields the streaming events for a content block, with all its content in one delta."""
    if block["type"] == "text":
        empty_block = block | {"text": ""}
        delta = {"type": "text_delta", "text": block["text"]}
    else:
        empty_block = block | {"input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    yield {"type": "content_block_start", "content_block": empty_block}
    yield {"type": "content_block_delta", "delta": delta}
    yield {"type": "content_block_stop"}
