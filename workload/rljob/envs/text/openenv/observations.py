"""Turns a server's observations into the text and the images that the model reads."""

import json
from dataclasses import replace
from typing import Any

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from rljob import images
from rljob.envs.text.openenv.client import Observation
from rljob.images import BadImage, Content, Image
from rljob.usercode.base import UserCodeError
from rljob.usercode.wire import sanitize_text
from rljob_api.base import Json

EMPTY_VALUES: tuple[Any, ...] = (None, "", [], {})


class ObservedImages:
    """The images that a server sends in one episode, as data URLs or in base64. It keeps none unless `is_shown`."""

    def __init__(self, is_shown: bool) -> None:
        self._is_shown = is_shown
        self._images: set[Image] = set()

    def take_from(self, observation: Observation) -> Observation:
        """Returns the observation with a short mark in the place of each image, so that it can be rendered as text."""
        return replace(observation, fields=self._with_marks(observation.fields)) if self._is_shown else observation

    def put_into(self, text: str) -> Content:
        """Returns the content for a rendered observation, with the images in the place of their marks."""
        return images.insert_images(text, self._images)

    def _with_marks(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._with_marks(item) for item in value]
        if isinstance(value, dict):
            marked = {key: self._with_marks(item) for key, item in value.items()}
            is_mcp_image = value.get("type") == "image" and images.looks_like_image(value.get("data"))
            return {"type": "text", "text": marked["data"]} if is_mcp_image else marked
        if not images.looks_like_image(value):
            return value
        try:
            image = Image.from_bytes(images.decode_text(value))
        except BadImage as error:  # The policy's action may be the cause.
            return f"[An image is left out here, because it {error}.]"
        self._images.add(image)
        return repr(image)


def compile_template(source: str) -> jinja2.Template:
    """Compiles `openenv.observationTemplate`. Raises `jinja2.TemplateSyntaxError` if it is invalid."""
    return SandboxedEnvironment(undefined=jinja2.StrictUndefined).from_string(source)


def render(observation: Observation, template: jinja2.Template | None) -> str:
    """Returns an observation as text, which is empty if the observation is.

    The metadata is not meant for the policy, and may hold the answer. It is shown only if the observation has no other
    field, as after the `reset` of an MCP environment.
    """
    if template is None:
        return _format_fields(observation.fields or observation.metadata)
    try:
        return sanitize_text(template.render(observation.fields | {"metadata": observation.metadata}))
    except Exception as error:  # A template can raise whatever its expressions do.
        problem = f"an observation does not fit openenv.observationTemplate: {error}"
        raise UserCodeError(f"{problem}. It has: {', '.join([*observation.fields, 'metadata'])}", "Misuse") from None


def tool_error(observation: Observation) -> str | None:
    """Returns the message of the error that a tool call has ended with, if it has."""
    error = observation.fields.get("error")
    if not error:
        return None
    return _as_text(error.get("message", error) if isinstance(error, dict) else error)


def render_tool_result(observation: Observation) -> str:
    """Returns what a tool call has returned, as text."""
    if error := tool_error(observation):
        return f"Error: {error}"
    if "result" not in observation.fields:
        return render(observation, None)
    result = observation.fields["result"]
    parts = result.get("content") if isinstance(result, dict) else None
    if not (isinstance(parts, list) and all(isinstance(part, dict) for part in parts)):
        return _as_text(result)
    return "\n".join(_as_text(part.get("text", f"[{part.get('type')}]")) for part in parts)


def _format_fields(fields: Json) -> str:
    """Returns a line for each field that is not empty. The value of an observation's only field is shown bare."""
    if len(fields) == 1 and isinstance(value := next(iter(fields.values())), str):
        return _as_text(value)
    lines = [f"{name}: {_as_text(value)}" for name, value in fields.items() if value not in EMPTY_VALUES]
    return sanitize_text("\n".join(lines))


def _as_text(value: Any) -> str:
    return sanitize_text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
