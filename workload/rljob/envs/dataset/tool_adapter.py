"""Describes and calls a tool inside its own process."""

import bdb
import inspect
import json
import re
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from rljob.usercode.process import Misuse, finish
from rljob.usercode.wire import bounded_text


class ToolAdapter:
    def __init__(self, function: Any) -> None:
        if not callable(function) or inspect.isclass(function) or not hasattr(function, "__name__"):
            raise Misuse("is not a function")
        self._function = function
        try:
            self._checked: TypeAdapter[Any] = TypeAdapter(function)
            self._parameters = self._checked.json_schema()
        except PydanticUserError as error:
            raise Misuse(f"has an argument that JSON cannot express: {str(error).splitlines()[0]}") from None
        if self._parameters.get("type") != "object":
            raise Misuse("must take all its arguments by name")

    def describe(self) -> dict[str, Any]:
        """In OpenAI's form, from the annotations and the docstring. An `Args:` section describes the arguments."""
        summary, _, arguments = (inspect.getdoc(self._function) or "").partition("Args:\n")
        for name, schema in self._parameters.get("properties", {}).items():
            schema.pop("title", None)
            if found := re.search(rf"^( +){name}(?: \(.*\))?: (.*(?:\n\1 +.*)*)", arguments, re.MULTILINE):
                schema["description"] = " ".join(found[2].split())
        parameters = {key: value for key, value in self._parameters.items() if key != "additionalProperties"}
        function = {"name": self._function.__name__, "description": summary.strip(), "parameters": parameters}
        return {"type": "function", "function": function}

    def run(self, arguments: dict[str, Any]) -> str:
        """An exception is the model's to read: most come from the arguments that it chose."""
        try:
            result = finish(self._checked.validate_python(arguments))
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            result = f"Error: {'; '.join(problems)}"
        except bdb.BdbQuit:
            raise
        except Exception as error:
            result = f"Error: {type(error).__name__}: {error}"
        return bounded_text(result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str))
