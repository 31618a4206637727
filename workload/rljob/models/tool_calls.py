"""Reads tool calls from a reply. The parsers have the names that vLLM gives them."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rljob.models.chat import Chat
from rljob.models.thinking import after_thinking
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

MALFORMED = 'a tool call must be a JSON object with "name" and "{}".'


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Json = field(default_factory=dict)
    problem: str | None = None
    """Why it cannot be run. The model is told, and may try again."""


Parser = Callable[[str], list[ToolCall]]


def hermes(reply: str) -> list[ToolCall]:
    """JSON between <tool_call> tags, as Qwen writes it."""
    calls = []
    for text in after_thinking(reply).split("<tool_call>")[1:]:
        try:
            value = json.JSONDecoder().raw_decode(text.lstrip())[0]
        except (ValueError, RecursionError):
            value = None
        calls.append(_call(value, "arguments"))
    return calls


def llama3_json(reply: str) -> list[ToolCall]:
    """A reply that is nothing but JSON objects with a name, perhaps after <|python_tag|>."""
    text = after_thinking(reply).strip().removeprefix("<|python_tag|>").strip()
    calls: list[ToolCall] = []
    while re.match(r'\{\s*"(name|type)"', text):
        try:
            value, end = json.JSONDecoder().raw_decode(text)
        except (ValueError, RecursionError):
            return [*calls, _call(None, "parameters")]
        if not {"parameters", "arguments"} & value.keys():
            break  # An answer that happens to be JSON.
        calls.append(_call(value, "parameters"))
        text = text[end:].lstrip("; \n")
    return calls


def _call(value: Any, usual_key: str) -> ToolCall:
    if isinstance(value, dict) and isinstance(name := value.get("name"), str) and name.isprintable():
        arguments = value.get("arguments", value.get("parameters", {}))
        if isinstance(arguments, dict):
            return ToolCall(name, arguments)
    return ToolCall("", problem=MALFORMED.format(usual_key))


def parser_for(chat: Chat, named: str | None, tools: list[Json]) -> Parser:
    """Also checks that the chat template shows the model its tools and their results."""
    fix = "Use a model that calls tools, or set spec.model.chatTemplate."
    question = [{"role": "user", "content": "?"}]
    prompt = chat.render(question, tools)
    if prompt == chat.render(question):
        raise Refusal(Reason.INVALID_PROMPT, f"The model's chat template does not show tools. {fix}")
    exchange = [*question, {"role": "assistant", "content": "!"}, {"role": "tool", "name": "a", "content": "RESULT"}]
    if "RESULT" not in chat.render(exchange, tools):
        raise Refusal(Reason.INVALID_PROMPT, f"The model's chat template does not show what tools return. {fix}")
    if named:
        return {"hermes": hermes, "llama3_json": llama3_json}[named]
    if re.search(r'<tool_call>\s*\{"name"', prompt):
        return hermes
    if '{"name": function name, "parameters"' in prompt:
        return llama3_json
    raise Refusal(
        Reason.INVALID_PROMPT,
        "The chat template asks for tool calls in neither Qwen3's style nor Llama 3's. "
        "If the model writes one of those, set spec.model.toolParser to hermes or llama3_json.",
    )


def words_beside(reply: str) -> str:
    """What a reply that calls tools says before it does."""
    thought, mark, rest = reply.rpartition("</think>")
    return thought + mark + (rest.partition("<tool_call>")[0] if "<tool_call>" in rest else "")
