"""Anthropic's messages."""

import json
from collections.abc import Iterator

from rljob.envs.agent.gateway.calls import EVENTS, JSON, ModelCall, ModelResponse, said, text_of
from rljob_api.base import Json

APART = ("tool_use", "tool_result", "thinking", "redacted_thinking")


def read(body: Json) -> ModelCall:
    system = [{"role": "system", "content": text_of(body["system"])}] if body.get("system") else []
    tools = [
        {"name": each["name"], "description": each.get("description", ""), "parameters": each.get("input_schema", {})}
        for each in body.get("tools") or ()
    ]
    return ModelCall(
        [*system, *(message for each in body["messages"] for message in _messages(each))],
        [{"type": "function", "function": each} for each in tools],
        body.get("max_tokens"),
        tuple(body.get("stop_sequences") or ()),
    )


def write(body: Json, answer: ModelResponse) -> tuple[str, str]:
    blocks: list[Json] = [{"type": "text", "text": answer.text}] if answer.text or not answer.calls else []
    blocks += [
        {"type": "tool_use", "id": f"toolu_{answer.id}_{n}", "name": each.name, "input": each.arguments}
        for n, each in enumerate(answer.calls)
    ]
    reason = "max_tokens" if answer.cut_short else "stop_sequence" if answer.stopped_by else "end_turn"
    ending = {"stop_reason": "tool_use" if answer.calls else reason, "stop_sequence": answer.stopped_by}
    usage = {"input_tokens": answer.prompt_tokens, "output_tokens": answer.reply_tokens}
    head = {"id": f"msg_{answer.id}", "type": "message", "role": "assistant", "model": body.get("model", "")}
    if not body.get("stream"):
        return JSON, json.dumps(head | ending | {"content": blocks, "usage": usage})
    start = head | dict.fromkeys(ending) | {"content": [], "usage": usage | {"output_tokens": 0}}
    events: list[Json] = [
        {"type": "message_start", "message": start},
        *(event | {"index": n} for n, block in enumerate(blocks) for event in _events(block)),
        {"type": "message_delta", "delta": ending, "usage": usage},
        {"type": "message_stop"},
    ]
    return EVENTS, "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events)


def error(message: str, code: str | None = None) -> Json:
    return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}


def too_long(tokens: int, most: int) -> Json:
    """Clients know this error by its words."""
    return error(f"prompt is too long: {tokens} tokens > {most} maximum")


def _messages(message: Json) -> Iterator[Json]:
    content = message["content"]
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    text = text_of([each for each in blocks if each["type"] not in APART])
    results = [each for each in blocks if each["type"] == "tool_result"]
    yield from ({"role": "tool", "content": text_of(each.get("content"))} for each in results)
    if message["role"] == "assistant":
        yield said(text, [(each["name"], each["input"]) for each in blocks if each["type"] == "tool_use"])
    elif text or not results:
        yield {"role": str(message["role"]), "content": text}


def _events(block: Json) -> Iterator[Json]:
    if block["type"] == "text":
        empty, delta = block | {"text": ""}, {"type": "text_delta", "text": block["text"]}
    else:
        empty, delta = block | {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    yield {"type": "content_block_start", "content_block": empty}
    yield {"type": "content_block_delta", "delta": delta}
    yield {"type": "content_block_stop"}
