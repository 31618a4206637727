"""Calls a reward function inside its own process."""

import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from rljob.envs.dataset import reward_inspection
from rljob.usercode import config_check
from rljob.usercode.process import Misuse, finish

OFFERED = ("completion", "row", "messages", "stop_reason", "stop_string", "completion_ids", "log_metric")
MOST_LOGGED = 1000


class MissingColumn(KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class DatasetRow(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise MissingColumn(f"the row has no column {key!r}, only {', '.join(self)}")


class Logged(list[tuple[str, float]]):
    """What one call gave to `log_metric`."""

    def add(self, name: str, value: float) -> None:
        if math.isfinite(value) and len(self) < MOST_LOGGED:
            self.append((str(name)[:200], float(value)))


class RewardAdapter:
    def __init__(self, function: Callable[..., Any], config: dict[str, Any], batch: bool) -> None:
        if not callable(function) or inspect.isclass(function):
            raise Misuse("is not a function")
        self._function = function
        self._parameters = inspect.signature(function).parameters
        self._takes_anything = config_check.takes_anything(function)
        # Which columns a batch function may ask for is known only with the rows.
        self._config = config_check.keywords(function, config, self._parameters if batch else OFFERED)

    def check(self) -> reward_inspection.Sight:
        """Getting this far shows that the function can be imported and called."""
        return reward_inspection.sight_of(self._function, self._config)

    def score(self, **offered: Any) -> tuple[list[float | None], Logged]:
        logged = Logged()
        score = self._call(offered | {"row": DatasetRow(offered["row"]), "log_metric": logged.add})
        return [as_score(score, may_be_none=True)], logged

    def score_batch(
        self, row: dict[str, Any], state: dict[str, int], **lists: list[Any]
    ) -> tuple[list[float | None], Logged]:
        """As TRL's GRPOTrainer calls a reward: lists of prompts, completions and each column."""
        count = len(lists["completions"])
        logged = Logged()
        columns = {name: [value] * count for name, value in row.items() if name not in ("prompt", "completion")}
        offered = {
            **columns,
            **lists,
            "trainer_state": SimpleNamespace(**state),
            "log_extra": _ignore,
            "log_metric": logged.add,
        }
        for name, each in self._parameters.items():
            is_named = each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
            if is_named and each.default is each.empty and name not in offered | self._config:
                raise MissingColumn(f"it takes {name}, and the row has only the columns {', '.join(row)}")
        scores = self._call(offered)
        if not hasattr(scores, "__len__") or len(scores) != count:
            raise Misuse(f"returned {scores!r:.80}, not a list of {count} scores")
        return [as_score(each, may_be_none=True) for each in scores], logged

    def _call(self, offered: dict[str, Any]) -> Any:
        wanted = {name: value for name, value in offered.items() if self._takes_anything or name in self._parameters}
        return finish(self._function(**wanted | self._config))


def as_score(value: Any, may_be_none: bool = False) -> float | None:
    if value is None and may_be_none:
        return None
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise Misuse(f"returned {value!r:.80} as a reward, not a finite number")
    return float(value)


def _ignore(*_: object, **__: object) -> None:
    """TRL's functions may add columns to its table of completions."""
