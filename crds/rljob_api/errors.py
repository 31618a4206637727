"""Exceptions for invalid input and failed runs, and validation with messages that say how to fix the input."""

import difflib
import typing
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from rljob_api.reasons import Reason

M = TypeVar("M", bound=BaseModel)
MAX_PROBLEMS = 8


class Failure(Exception):
    """An error that stops a run or a command. The message names the cause and the fix. A status shows the reason."""

    def __init__(self, reason: Reason, message: str, final: bool = True, pod: str | None = None) -> None:
        super().__init__(reason, message, final, pod)
        self.reason = reason
        self.message = message
        self.final = final
        """Whether another attempt would fail in the same way, so that retrying is pointless."""
        self.pod = pod
        """The name of the pod whose worker was lost or failed, if that is the cause."""

    def __str__(self) -> str:
        return self.message


class Refusal(Failure):
    """A `Failure` caused by user input that cannot work."""


def validate(model: type[M], data: Any, at: str = "") -> M:
    """Parses `data` as `model`, or raises a `Refusal` that lists the problems. `at` prefixes each field's path."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = [_explain(model, dict(problem), at) for problem in error.errors()]
        if len(problems) > MAX_PROBLEMS:
            problems[MAX_PROBLEMS:] = [f"and {len(problems) - MAX_PROBLEMS} more"]
        raise Refusal(Reason.INVALID_SPEC, "\n".join(problems)) from None


def _explain(model: type[BaseModel], problem: dict[str, Any], at: str) -> str:
    """Formats one pydantic error as "path: explanation"."""
    location = problem["loc"]
    path = at + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    match problem["type"]:
        case "extra_forbidden":
            text = "unknown field" + _suggestion(str(location[-1]), _fields_at(model, location[:-1]))
        case "missing":
            text = "this field is required"
        case "value_error":
            text = str(problem["ctx"]["error"])
        case "model_type" | "dict_type":
            text = f"should be a mapping of fields, not {problem['input']!r:.80}"
        case _:
            text = f"{problem['msg'].removeprefix('Input ')}, not {problem['input']!r:.80}"
    return f"{path.lstrip('.')}: {text}" if path else text


def _suggestion(unknown: str, fields: list[str]) -> str:
    """Returns a hint with the closest known field name, or with all of them if none is close."""
    by_spelling = {name.lower(): name for name in fields}
    nearest = difflib.get_close_matches(unknown.lower().replace("_", ""), by_spelling, n=1, cutoff=0.7)
    return f"; did you mean {by_spelling[nearest[0]]}?" if nearest else f"; the fields here are {', '.join(fields)}"


def _fields_at(model: type[BaseModel], location: Sequence[str | int]) -> list[str]:
    """Returns the field names of the nested model at a pydantic error's location."""
    for part in location:
        if isinstance(part, str):
            annotation = next(field.annotation for field in model.model_fields.values() if field.alias == part)
            candidates = (annotation, *typing.get_args(annotation))
            model = next(cls for cls in candidates if isinstance(cls, type) and issubclass(cls, BaseModel))
    return [field.alias or name for name, field in model.model_fields.items()]
