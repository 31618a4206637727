"""Calls a reward function. This module runs in the child process that has imported the function."""

import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from rljob.envs.dataset import reward_inspection
from rljob.usercode import config_check, content
from rljob.usercode.user_object import Misuse, await_if_needed

# The arguments that a function which scores one reply may declare.
REWARD_ARGUMENTS = (
    "completion",
    "row",
    "messages",
    "stop_reason",
    "stop_string",
    "completion_ids",
    "completion_answer",
    "completion_thinking",
    "log_metric",
    "model_score",
)
MAX_LOGGED_METRICS = 1000


class MissingColumn(KeyError):
    """Raised when a reward reads a column that the row does not have. The class's name is the error's `kind`."""

    def __str__(self) -> str:
        return str(self.args[0])


class DatasetRow(dict[str, Any]):
    """The `row` argument of a reward function. The error for a missing key lists the columns that exist."""

    def __missing__(self, key: str) -> Any:
        raise MissingColumn(f"the row has no column {key!r}, only {', '.join(self)}")


class LoggedMetrics(list[tuple[str, float]]):
    """The names and values that one call of a reward function passed to `log_metric`."""

    def add(self, name: str, value: float) -> None:
        if math.isfinite(value) and len(self) < MAX_LOGGED_METRICS:
            self.append((str(name)[:200], float(value)))


class RewardAdapter:
    """Passes a reward function the arguments that it declares, and validates its result.

    `RewardFunction` calls the public methods by name, from the parent process.
    """

    def __init__(self, function: Callable[..., Any], config: dict[str, Any], batch: bool) -> None:
        if not callable(function) or inspect.isclass(function):
            raise Misuse("is not a function")
        self._function = function
        self._parameters = inspect.signature(function).parameters
        self._takes_any_keyword = config_check.accepts_any_keyword(function)
        # Any parameter of a batch function may name a column, and that can be checked only once there is a row.
        self._config = config_check.to_keyword_arguments(
            function, config, self._parameters if batch else REWARD_ARGUMENTS
        )

    def check(self) -> reward_inspection.RewardInputs:
        """Returns which inputs the function reads. It was already imported and validated to create this adapter."""
        return reward_inspection.infer_inputs(self._function, self._config)

    def score(self, packed: dict[str, Any], **arguments: Any) -> tuple[list[float | None], LoggedMetrics]:
        """Scores one reply. Returns a list of that one score, and the logged metrics.

        `packed` has the arguments that may hold images, which are decoded only if the function takes them.
        """
        metrics = LoggedMetrics()
        arguments |= content.unpack(packed | {"value": self._accepted(packed["value"])}, as_pil=True)
        score = self._call(arguments | {"row": DatasetRow(arguments.get("row", {})), "log_metric": metrics.add})
        return [as_score(score, may_be_none=True)], metrics

    def score_batch(
        self, packed: dict[str, Any], state: dict[str, int], **lists: list[Any]
    ) -> tuple[list[float | None], LoggedMetrics]:
        """Scores a group as TRL's GRPOTrainer does, passing lists of the prompts, the completions and each column."""
        unpacked = content.unpack(packed, as_pil=True)
        row = unpacked.pop("row")
        lists |= unpacked
        count = len(lists["completions"])
        metrics = LoggedMetrics()
        columns = {name: [value] * count for name, value in row.items() if name not in ("prompt", "completion")}
        arguments = {
            **columns,
            **lists,
            "trainer_state": SimpleNamespace(**state),
            "log_extra": _ignore_log_extra,
            "log_metric": metrics.add,
        }
        for name, parameter in self._parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            is_required = not is_variadic and parameter.default is parameter.empty
            if is_required and name not in arguments | self._config:
                raise MissingColumn(f"it takes {name}, and the row has only the columns {', '.join(row)}")
        scores = self._call(arguments)
        if not hasattr(scores, "__len__") or len(scores) != count:
            raise Misuse(f"returned {scores!r:.80}, not a list of {count} scores")
        return [as_score(score, may_be_none=True) for score in scores], metrics

    def _call(self, available: dict[str, Any]) -> Any:
        return await_if_needed(self._function(**self._accepted(available) | self._config))

    def _accepted(self, available: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in available.items() if self._takes_any_keyword or name in self._parameters}


def as_score(value: Any, may_be_none: bool = False) -> float | None:
    """Converts a reward that user code returned to a float. Raises `Misuse` if it is not a finite number."""
    if value is None and may_be_none:
        return None
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise Misuse(f"returned {value!r:.80} as a reward, not a finite number")
    return float(value)


def _ignore_log_extra(*_: object, **__: object) -> None:
    """Stands in for TRL's `log_extra`, which adds columns to a table of completions that RLJob does not have."""
