"""The `ModelApi` for Anthropic's Messages API."""

import json
from collections.abc import Iterator

from rljob.envs.agent.gateway.calls import (
    AgentMessage,
    ModelCall,
    ModelResponse,
    ResponseHeader,
    content_text,
    function_tool,
    named_events,
)
from rljob_api.base import Json

# The types of content block that are not part of a message's text.
NON_TEXT_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")
NOT_STOPPED = {"stop_reason": None, "stop_sequence": None}


def parse_request(body: Json) -> ModelCall:
    return ModelCall(
        instructions=content_text(body.get("system")),
        messages=[converted for message in body["messages"] for converted in _convert_message(message)],
        tools=[
            function_tool(tool["name"], tool.get("description"), tool.get("input_schema"))
            for tool in body.get("tools") or ()
        ],
        max_tokens=body.get("max_tokens"),
        stop=tuple(body.get("stop_sequences") or ()),
        forces_tool=(body.get("tool_choice") or {}).get("type") in ("any", "tool"),
    )


def response_body(header: ResponseHeader, response: ModelResponse) -> Json:
    content = {"content": _blocks(header, response), "usage": _usage(header, response.reply_tokens)}
    return _empty_message(header) | _stop_fields(response) | content


def stream_opening(header: ResponseHeader) -> str:
    return named_events([{"type": "message_start", "message": _empty_message(header)}])


def stream_keep_alive(header: ResponseHeader) -> str:
    # Claude Code gives up after ten minutes of nothing but pings.
    no_change = {"type": "message_delta", "delta": NOT_STOPPED, "usage": _usage(header, 0)}
    return named_events([{"type": "ping"}, no_change])


def stream_reply(header: ResponseHeader, response: ModelResponse) -> str:
    blocks = _blocks(header, response)
    events = [event | {"index": index} for index, block in enumerate(blocks) for event in _block_events(block)]
    end = {"type": "message_delta", "delta": _stop_fields(response), "usage": _usage(header, response.reply_tokens)}
    return named_events([*events, end, {"type": "message_stop"}])


def error_body(message: str) -> Json:
    return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}


def context_overflow_body(tokens: int, max_tokens: int) -> Json:
    return error_body(f"prompt is too long: {tokens} tokens > {max_tokens} maximum")


def _convert_message(message: Json) -> Iterator[AgentMessage]:
    """Yields the messages for one of the API's. Each tool result becomes a message of its own."""
    content = message["content"]
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    own_blocks = [block for block in blocks if block["type"] not in NON_TEXT_BLOCKS]
    text = content_text(own_blocks)
    results = [block for block in blocks if block["type"] == "tool_result"]
    yield from (AgentMessage.from_result(result.get("tool_use_id"), result.get("content")) for result in results)
    if message["role"] == "assistant":
        calls = [(block.get("id"), block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
        yield AgentMessage.from_reply(text, calls)
    elif text or not results:
        yield AgentMessage.from_text(message["role"], own_blocks)


def _empty_message(header: ResponseHeader) -> Json:
    return {
        "id": f"msg_{header.id}",
        "type": "message",
        "role": "assistant",
        "model": header.model,
        "content": [],
        **NOT_STOPPED,
        "usage": _usage(header, 0),
    }


def _blocks(header: ResponseHeader, response: ModelResponse) -> list[Json]:
    blocks: list[Json] = []
    if response.thinking and header.request_body.get("thinking") != {"type": "disabled"}:
        blocks.append({"type": "thinking", "thinking": response.thinking, "signature": header.id})
    if response.text or not response.calls:
        blocks.append({"type": "text", "text": response.text})
    return blocks + [
        {"type": "tool_use", "id": header.call_id(index), "name": call.name, "input": call.arguments}
        for index, call in enumerate(response.calls)
    ]


def _usage(header: ResponseHeader, reply_tokens: int) -> Json:
    return {"input_tokens": header.prompt_tokens, "output_tokens": reply_tokens}


def _stop_fields(response: ModelResponse) -> Json:
    if response.calls:
        reason = "tool_use"
    elif response.hit_token_limit:
        reason = "max_tokens"
    else:
        reason = "stop_sequence" if response.stop_string else "end_turn"
    return {"stop_reason": reason, "stop_sequence": response.stop_string}


def _block_events(block: Json) -> Iterator[Json]:
    """Yields the streaming events for a content block, with each of its fields in one delta."""
    empty_fields: Json
    if block["type"] == "tool_use":
        empty_fields = {"input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    else:
        empty_fields = {name: "" for name in block if name != "type"}
        deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty_fields]
    yield {"type": "content_block_start", "content_block": block | empty_fields}
    yield from ({"type": "content_block_delta", "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop"}
