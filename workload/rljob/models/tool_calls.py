"""Parses the tool calls in a model's reply. Each parser has the name that vLLM uses for the same format."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rljob.models.chat import ChatTokenizer
from rljob.models.thinking import strip_thinking
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

MALFORMED = 'a tool call must be a JSON object with "name" and "{}".'


@dataclass(frozen=True)
class ToolCall:
    """One call of a tool, as the model wrote it."""

    name: str
    arguments: Json = field(default_factory=dict)
    problem: str | None = None
    """Why the call cannot be run, if it is malformed. The model is shown this text, and may try again."""


Parser = Callable[[str], list[ToolCall]]


def hermes(reply: str) -> list[ToolCall]:
    """Parses JSON objects in <tool_call> tags, as Qwen writes them."""
    calls = []
    for text in strip_thinking(reply).split("<tool_call>")[1:]:
        try:
            value = json.JSONDecoder().raw_decode(text.lstrip())[0]
        except (ValueError, RecursionError):
            value = None
        calls.append(_to_tool_call(value, "arguments"))
    return calls


def llama3_json(reply: str) -> list[ToolCall]:
    """Parses a reply that consists only of JSON objects with a name, optionally after <|python_tag|>."""
    text = strip_thinking(reply).strip().removeprefix("<|python_tag|>").strip()
    calls: list[ToolCall] = []
    while re.match(r'\{\s*"(name|type)"', text):
        try:
            value, end = json.JSONDecoder().raw_decode(text)
        except (ValueError, RecursionError):
            return [*calls, _to_tool_call(None, "parameters")]
        if not {"parameters", "arguments"} & value.keys():
            break  # An answer that happens to be JSON.
        calls.append(_to_tool_call(value, "parameters"))
        text = text[end:].lstrip("; \n")
    return calls


def _to_tool_call(value: Any, arguments_key: str) -> ToolCall:
    """Validates parsed JSON as a call. Both formats' keys are accepted; an error message names `arguments_key`."""
    if isinstance(value, dict):
        name = value.get("name")
        arguments = value.get("arguments", value.get("parameters", {}))
        if isinstance(name, str) and name.isprintable() and isinstance(arguments, dict):
            return ToolCall(name, arguments)
    return ToolCall("", problem=MALFORMED.format(arguments_key))


def parser_for(chat: ChatTokenizer, parser_name: str | None, tools: list[Json]) -> Parser:
    """Returns the named parser or, without a name, the one for the format that the chat template asks for.

    Refuses a chat template that does not show the model its tools and their results.
    """
    fix = "Use a model that calls tools, or set spec.model.chatTemplate."
    question = [{"role": "user", "content": "?"}]
    prompt = chat.render(question, tools)
    if prompt == chat.render(question):
        raise Refusal(Reason.INVALID_PROMPT, f"The model's chat template does not show tools. {fix}")
    exchange = [*question, {"role": "assistant", "content": "!"}, {"role": "tool", "name": "a", "content": "RESULT"}]
    if "RESULT" not in chat.render(exchange, tools):
        raise Refusal(Reason.INVALID_PROMPT, f"The model's chat template does not show what tools return. {fix}")
    if parser_name:
        return {"hermes": hermes, "llama3_json": llama3_json}[parser_name]
    if re.search(r'<tool_call>\s*\{"name"', prompt):
        return hermes
    if '{"name": function name, "parameters"' in prompt:
        return llama3_json
    raise Refusal(
        Reason.INVALID_PROMPT,
        "The chat template asks for tool calls in neither Qwen3's style nor Llama 3's. "
        "If the model writes one of those, set spec.model.toolParser to hermes or llama3_json.",
    )


def text_before_calls(reply: str) -> str:
    """Returns the part of a reply that precedes its tool calls, including its reasoning.

    In a reply without <tool_call> tags, as in Llama 3's format, all text after the reasoning counts as calls.
    """
    reasoning, closing_tag, rest = reply.rpartition("</think>")
    return reasoning + closing_tag + (rest.partition("<tool_call>")[0] if "<tool_call>" in rest else "")
