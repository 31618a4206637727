"""Calls a reward function inside its own process."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from rljob.usercode.process import Misuse, finish

OFFERED = ("completion", "row", "messages", "stop_reason")


class MissingColumn(KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class Row(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise MissingColumn(f"the row has no column {key!r}, only {', '.join(self)}")


class RewardAdapter:
    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function) or inspect.isclass(function):
            raise Misuse("is not a function")
        self._function = function
        parameters = inspect.signature(function).parameters.values()
        for each in parameters:
            required = each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
            if required and (each.name not in OFFERED or each.kind == each.POSITIONAL_ONLY):
                raise Misuse(f"takes {each.name}, but a reward is given only these, by name: {', '.join(OFFERED)}")
        takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters)
        self._wanted = [name for name in OFFERED if takes_all or name in {each.name for each in parameters}]

    def check(self) -> None:
        """Getting this far shows that the function can be imported and called."""

    def score(self, **offered: Any) -> float | None:
        offered["row"] = Row(offered["row"])
        return as_score(finish(self._function(**{name: offered[name] for name in self._wanted})))


def as_score(value: Any) -> float | None:
    if value is None:
        return None
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise Misuse(f"returned {value!r:.80}, not a finite number or None")
    return float(value)
