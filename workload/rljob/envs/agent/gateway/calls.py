"""Requests to the model and its responses, in a form that is independent of the API that the agent uses."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rljob.images import Content, Image, join_content
from rljob.models.template_markup import assistant_message
from rljob.models.tool_calls.reader import ToolCall
from rljob_api.base import Json

JSON_TYPE = "application/json"
EVENT_STREAM_TYPE = "text/event-stream"
TEXT_PART_TYPES = ("text", "input_text", "output_text")
# What a model that reads only text gets in place of an image, or of another part that is not text.
OMITTED_PART = "[An attachment is left out here, because the model reads only text.]"


class BadModelCall(Exception):
    """Raised for a request that cannot be served. The agent gets the message with status 400, and may continue."""


@dataclass(frozen=True)
class Attachment:
    """A part of a message that is not text."""

    encoded: str | None
    """An image as a data URL or in base64. None for anything else, such as a link or a document."""


@dataclass(frozen=True)
class AgentMessage:
    """A message of a request."""

    message: Json
    """The message as chat templates take it, in which a tool call's arguments are an object."""
    call_ids: tuple[str, ...] = ()
    """The ids of the tool calls that the message makes, or of the one that it answers."""
    pieces: tuple[str | Attachment, ...] = ()
    """The content, if it has attachments. `AttachmentReader` then completes `message`."""

    @classmethod
    def from_text(cls, role: Any, content: Any) -> "AgentMessage":
        return cls._from_content("system" if role == "developer" else str(role), content)

    @classmethod
    def from_reply(cls, text: str, calls: Sequence[tuple[Any, str, Any]]) -> "AgentMessage":
        """Returns an assistant message. `calls` has the id, the name and the arguments of each tool call."""
        message = assistant_message(text, calls=[(name, arguments) for _, name, arguments in calls])
        return cls(message, tuple(str(call_id) for call_id, _, _ in calls))

    @classmethod
    def from_result(cls, call_id: Any, content: Any) -> "AgentMessage":
        return cls._from_content("tool", content, (str(call_id),))

    @classmethod
    def _from_content(cls, role: str, content: Any, call_ids: tuple[str, ...] = ()) -> "AgentMessage":
        pieces = () if content is None or isinstance(content, str) else tuple(map(_to_piece, content))
        has_attachments = any(isinstance(piece, Attachment) for piece in pieces)
        return cls({"role": role, "content": content_text(content)}, call_ids, pieces if has_attachments else ())


@dataclass(frozen=True)
class ModelCall:
    """An agent's request for one reply."""

    messages: list[AgentMessage]
    tools: list[Json]
    max_tokens: int | None
    stop: tuple[str, ...] = ()
    forces_tool: bool = False
    """Whether the request asks that the reply must call a tool."""
    instructions: str = ""
    """A system message that goes before all others."""
    previous_id: str | None = None
    """The id of a response whose conversation `messages` continue. Its `instructions` are not part of that."""

    def __post_init__(self) -> None:
        if not self.messages and not self.previous_id:
            raise BadModelCall("messages is empty.")
        if self.max_tokens is not None and not (isinstance(self.max_tokens, int) and self.max_tokens > 0):
            raise BadModelCall("max_tokens must be a whole number above 0.")
        if len(self.stop) > 32 or not all(isinstance(string, str) and string for string in self.stop):
            raise BadModelCall("There may be at most 32 stop strings, and none may be empty.")

    @property
    def lets_model_act(self) -> bool:
        """Whether the call offers tools to act with. A single, forced tool only gives the answer a structure."""
        return len(self.tools) > (1 if self.forces_tool else 0)


@dataclass(frozen=True)
class ResponseHeader:
    """What is known of a response before its reply is sampled."""

    id: str
    created: int
    """The Unix time of the request."""
    request_body: Json
    prompt_tokens: int

    @property
    def model(self) -> str:
        return str(self.request_body.get("model", ""))

    def call_id(self, index: int) -> str:
        """Returns the id of one of the reply's tool calls, which is unique in the episode."""
        return f"call_{self.id}_{index}"


@dataclass(frozen=True)
class ModelResponse:
    """The model's reply to a `ModelCall`."""

    text: str
    """The reply without its tool calls, up to any of the request's stop strings."""
    thinking: str
    """The reply's thinking, if the model's format keeps that apart from `text`."""
    calls: Sequence[ToolCall]
    hit_token_limit: bool
    stop_string: str | None
    """The request's stop string that ended the reply, if one did."""
    reply_tokens: int


class ModelApi(Protocol):
    """A module that translates from and to one API."""

    def parse_request(self, body: Json) -> ModelCall: ...

    def response_body(self, header: ResponseHeader, response: ModelResponse) -> Json:
        """Returns the response to a request that does not stream."""

    def stream_opening(self, header: ResponseHeader) -> str:
        """Returns the events that start a stream."""

    def stream_keep_alive(self, header: ResponseHeader) -> str:
        """Returns an event that adds nothing to the reply. Clients do not count a comment line as a sign of life."""

    def stream_reply(self, header: ResponseHeader, response: ModelResponse) -> str:
        """Returns the rest of the stream."""

    def error_body(self, message: str) -> Json: ...

    def context_overflow_body(self, tokens: int, max_tokens: int) -> Json:
        """Returns the error for a prompt that is too long. Clients recognise it by its exact wording."""


def content_text(content: Any) -> str:
    """Returns a message's content, which is a string, None or a list of parts, as one string."""
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(OMITTED_PART if isinstance(piece, Attachment) else piece for piece in map(_to_piece, content))


def join_lines(pieces: Iterable[str | Image]) -> Content:
    """Returns the content that has these pieces, with a line break between any two texts."""
    joined: list[str | Image] = []
    for piece in pieces:
        if joined and isinstance(joined[-1], str) and isinstance(piece, str):
            joined.append("\n")
        joined.append(piece)
    return join_content(joined)


def parse_arguments(arguments: Any) -> Any:
    """Parses a tool call's arguments from JSON text. Anything else is returned unchanged."""
    with contextlib.suppress(ValueError, TypeError):
        return json.loads(arguments)
    return arguments


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    """Returns a tool's schema as chat templates take it."""
    function = {"name": name, "description": description or "", "parameters": parameters or {}}
    return {"type": "function", "function": function}


def named_events(events: Iterable[Json]) -> str:
    """Returns server-sent events, each of which is named after its type."""
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


def _to_piece(part: Json) -> str | Attachment:
    if part["type"] in TEXT_PART_TYPES:
        text: str = part["text"]
        return text
    if part["type"] == "tool_reference":  # The result of a search among an Anthropic client's tools.
        return f"The tool {part['tool_name']} is available."
    return Attachment(_encoded_image(part))


def _encoded_image(part: Json) -> str | None:
    """Returns the image that a content part of any of the APIs contains, if it does."""
    if part["type"] in ("image_url", "input_image"):  # OpenAI's chat API, and its Responses API.
        url = part.get("image_url")
        url = url.get("url") if isinstance(url, dict) else url
    elif part["type"] == "image" and isinstance(source := part.get("source"), dict):  # Anthropic's.
        if source.get("type") == "base64" and isinstance(data := source.get("data"), str):
            return data
        url = source.get("url")
    else:
        return None
    return url if isinstance(url, str) and url[:5].lower() == "data:" else None
