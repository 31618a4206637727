"""Describes and calls a tool. This module runs in the child process that has imported the tool's function."""

import bdb
import inspect
import json
import re
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from rljob.images import BadImage, Content
from rljob.usercode import content
from rljob.usercode.user_object import Misuse, await_if_needed
from rljob.usercode.wire import sanitize_text


class ToolAdapter:
    """Wraps a user's function as a tool. `Toolbox` calls the public methods by name, from the parent process."""

    def __init__(self, function: Any) -> None:
        if not callable(function) or inspect.isclass(function) or not hasattr(function, "__name__"):
            raise Misuse("is not a function")
        self._function = function
        try:
            self._validated_call: TypeAdapter[Any] = TypeAdapter(function)
            self._parameters = self._validated_call.json_schema()
        except PydanticUserError as error:
            raise Misuse(f"has an argument that JSON cannot express: {str(error).splitlines()[0]}") from None
        if self._parameters.get("type") != "object":
            raise Misuse("must take all its arguments by name")

    def describe(self) -> dict[str, Any]:
        """Returns the tool's schema in OpenAI's format, built from the function's annotations and docstring."""
        summary, _, args_section = (inspect.getdoc(self._function) or "").partition("Args:\n")
        for name, schema in self._parameters.get("properties", {}).items():
            schema.pop("title", None)
            # The pattern matches "name: text" or "name (type): text", and any following lines that are indented more.
            if entry := re.search(rf"^( +){name}(?: \(.*\))?: (.*(?:\n\1 +.*)*)", args_section, re.MULTILINE):
                schema["description"] = " ".join(entry[2].split())
        parameters = {key: value for key, value in self._parameters.items() if key != "additionalProperties"}
        function = {"name": self._function.__name__, "description": summary.strip(), "parameters": parameters}
        return {"type": "function", "function": function}

    def run(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Calls the function, and returns the content for the model, packed.

        An exception is returned as text too, because most are caused by the arguments that the model chose.
        """
        try:
            result = await_if_needed(self._validated_call.validate_python(arguments))
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors())
            result = f"Error: {'; '.join(problems)}"
        except bdb.BdbQuit:  # The user has quit the debugger at a breakpoint in the tool.
            raise
        except Exception as error:
            result = f"Error: {type(error).__name__}: {error}"
        return content.pack(_to_content(result))


def _to_content(result: Any) -> Content:
    """Returns a tool's pictures with the text between them. Any other result becomes text, or JSON."""
    if not content.has_picture(result):
        return _to_text(result)
    items = result if isinstance(result, list | tuple) else [result]
    try:
        return content.to_content([item if content.is_piece(item) else _to_text(item) for item in items])
    except BadImage as error:  # The model's arguments may be the cause, as with an empty crop.
        return f"Error: the tool's image {error}."


def _to_text(result: Any) -> str:
    return sanitize_text(result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str))
