"""Bad input and failed runs, explained to the person who must mend them."""

import difflib
import typing
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from rljob_api.reasons import Reason

M = TypeVar("M", bound=BaseModel)
MOST_PROBLEMS = 8


class Failure(Exception):
    """A run cannot go on. The message names the cause and the fix; the reason is the one word for the status."""

    def __init__(self, reason: Reason, message: str, final: bool = True, pod: str | None = None) -> None:
        super().__init__(reason, message, final, pod)
        self.reason = reason
        self.message = message
        self.final = final
        """Whether another attempt would meet the same end."""
        self.pod = pod
        """The name of the pod whose worker was lost or failed, if that is the cause."""

    def __str__(self) -> str:
        return self.message


class Refusal(Failure):
    """The user's input cannot work."""


def validate(model: type[M], data: Any, at: str = "") -> M:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = [_explain(model, dict(problem), at) for problem in error.errors()]
        if len(problems) > MOST_PROBLEMS:
            problems[MOST_PROBLEMS:] = [f"and {len(problems) - MOST_PROBLEMS} more"]
        raise Refusal(Reason.INVALID_SPEC, "\n".join(problems)) from None


def _explain(model: type[BaseModel], problem: dict[str, Any], at: str) -> str:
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


def _suggestion(unknown: str, known: list[str]) -> str:
    by_spelling = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(unknown.lower().replace("_", ""), by_spelling, n=1, cutoff=0.7)
    return f"; did you mean {by_spelling[nearest[0]]}?" if nearest else f"; the fields here are {', '.join(known)}"


def _fields_at(model: type[BaseModel], location: Sequence[str | int]) -> list[str]:
    for part in location:
        if isinstance(part, str):
            annotation = next(field.annotation for field in model.model_fields.values() if field.alias == part)
            candidates = (annotation, *typing.get_args(annotation))
            model = next(kind for kind in candidates if isinstance(kind, type) and issubclass(kind, BaseModel))
    return [field.alias or name for name, field in model.model_fields.items()]
