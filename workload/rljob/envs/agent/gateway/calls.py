"""Requests to the model and its responses, in a form that is independent of the API that the agent uses."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rljob.models.tool_calls.reader import ToolCall
from rljob_api.base import Json

JSON_TYPE = "application/json"
EVENT_STREAM_TYPE = "text/event-stream"


class BadModelCall(Exception):
    """Raised for a request that cannot be served. The agent gets the message with status 400, and may continue."""


@dataclass(frozen=True)
class ModelCall:
    """An agent's request for one reply."""

    messages: list[Json]
    """The messages as chat templates take them: the content is a string, and a tool call's arguments are an object."""
    tools: list[Json]
    max_tokens: int | None
    stop: tuple[str, ...]

    def __post_init__(self) -> None:
        if not self.messages:
            raise BadModelCall("messages is empty.")
        if self.max_tokens is not None and not (isinstance(self.max_tokens, int) and self.max_tokens > 0):
            raise BadModelCall("max_tokens must be a whole number above 0.")
        if len(self.stop) > 32 or not all(isinstance(string, str) and string for string in self.stop):
            raise BadModelCall("There may be at most 32 stop strings, and none may be empty.")


@dataclass(frozen=True)
class ModelResponse:
    """The model's reply to a `ModelCall`."""

    id: str
    text: str
    """The reply without its tool calls, up to any of the request's stop strings."""
    thinking: str
    """The reply's thinking, if the model's format keeps that apart from `text`."""
    calls: Sequence[ToolCall]
    hit_token_limit: bool
    stop_string: str | None
    """The request's stop string that ended the reply, if one did."""
    prompt_tokens: int
    reply_tokens: int


def content_text(content: Any) -> str:
    """Returns a message's content, which is a string, None or a list of text parts, as one string."""
    if content is None or isinstance(content, str):
        return content or ""
    if other_type := next((part["type"] for part in content if part["type"] != "text"), None):
        raise BadModelCall(f"The model reads only text, and a message has a part of the type {other_type}.")
    return "\n".join(part["text"] for part in content)


def fingerprint(message: Json) -> str:
    """Returns a key that identifies an assistant message after a round trip through an agent's API client."""
    return json.dumps([message["content"].strip(), message.get("tool_calls")], sort_keys=True)
