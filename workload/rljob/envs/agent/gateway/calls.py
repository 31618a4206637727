"""A call to the model and its answer, whichever API they are spoken in."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rljob.models.tool_calls import ToolCall
from rljob_api.base import Json

JSON, EVENTS = "application/json", "text/event-stream"


class BadModelCall(Exception):
    """The agent is told why, and may try otherwise."""


@dataclass(frozen=True)
class ModelCall:
    messages: list[Json]
    """As chat templates take them: the content is text, and a tool call's arguments are an object."""
    tools: list[Json]
    max_tokens: int | None
    stop: tuple[str, ...]

    def __post_init__(self) -> None:
        if not self.messages:
            raise BadModelCall("messages is empty.")
        if self.max_tokens is not None and not (isinstance(self.max_tokens, int) and self.max_tokens > 0):
            raise BadModelCall("max_tokens must be a whole number above 0.")
        if len(self.stop) > 32 or not all(isinstance(each, str) and each for each in self.stop):
            raise BadModelCall("There may be at most 32 stop strings, and none may be empty.")


@dataclass(frozen=True)
class ModelResponse:
    id: str
    text: str
    calls: Sequence[ToolCall]
    cut_short: bool
    stopped_by: str | None
    prompt_tokens: int
    reply_tokens: int


def text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if other := next((part["type"] for part in content if part["type"] != "text"), None):
        raise BadModelCall(f"The model reads only text, and a message has a part of the type {other}.")
    return "\n".join(part["text"] for part in content)


def said(text: str, calls: Sequence[tuple[str, Any]]) -> Json:
    """An assistant's message."""
    made = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return {"role": "assistant", "content": text} | ({"tool_calls": made} if made else {})


def fingerprint(message: Json) -> str:
    return json.dumps([message["content"].strip(), message.get("tool_calls")], sort_keys=True)
