"""Checks, as a data set is read, that its prompts make sense and that its built-in rewards can score every row."""

import inspect
import re
from collections.abc import Callable

from rljob import rewards
from rljob.envs.dataset.columns import OTHER_PROMPTS, BadRow, Columns, fold
from rljob.envs.dataset.csv_rows import DelimitedRow
from rljob.envs.tasks import Task
from rljob.rewards import choices, matching, mathematics, numbers
from rljob.rewards.answers import final_answer
from rljob.rewards.code import bindings, suites
from rljob.rewards.options import Options
from rljob.rewards.references import UnclearReference
from rljob.usercode import config_check
from rljob_api import variables
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import DatasetSpec, Reward


class RowChecks:
    """Sees each row of a table once. Some faults show only when all have been seen."""

    def __init__(self, dataset: DatasetSpec, field: str, notice: Callable[[str], None]) -> None:
        self._dataset, self._field, self._notice = dataset, field, notice
        self._configs = [(reward, _config_of(reward)) for reward in dataset.rewards if reward.checks_answer]
        self._reads_numbers = any(
            reward.name == "math" and not config.get("decimal_mark") for reward, config in self._configs
        )
        self._has_doubted = False
        self._has_decimal_point = False
        self._maybe_thousands: str | None = None
        self._first: tuple[Task, Columns] | None = None
        self._prompts_differ = False
        self._varying: set[str] = set()
        self._without_tests: list[str] = []

    def can_score(self, task: Task, row: Json, columns: Columns) -> bool:
        """False for a row that has no tests. Raises `BadRow` for one that is unclear."""
        self._compare_prompt(task, columns)
        if self._reads_numbers:
            self._look_at_number(task, row)
        for reward, config in self._configs:
            try:
                _read_reference(reward, config, task.row)
            except suites.NoTests as error:
                self._without_tests.append(f"{task.id} {error}")
                return False
            except suites.UnknownTests as error:
                raise BadRow(str(error)) from None
            except UnclearReference as error:
                raise BadRow(f"cannot be scored by {reward.name}: {error}") from None
        return True

    def finish(self, count: int) -> None:
        if self._first and self._varying and not self._prompts_differ and not self._dataset.prompt_column:
            raise Refusal(
                Reason.INVALID_DATA,
                f"Every row has the same text in the column {self._first[1].prompt!r}, while {min(self._varying)!r} "
                f"differs. Which is the prompt? Name it in {self._field}.promptColumn, or use both in promptTemplate.",
            )
        if self._maybe_thousands and not self._has_decimal_point:
            raise Refusal(
                Reason.INVALID_DATA,
                f"{self._maybe_thousands} could have a point for thousands, or a decimal point. "
                'Give the math reward config: {decimalMark: ","} for the first, or "." for the second.',
            )
        if len(self._without_tests) == count:
            raise Refusal(
                Reason.INVALID_DATA, f"{self._without_tests[0]}, so that any reply would pass. Nor has any other row."
            )
        if self._without_tests:
            self._notice(
                f"{len(self._without_tests)} of {count} rows have no usable tests, and are left out. "
                f"{self._without_tests[0]}."
            )

    def _compare_prompt(self, task: Task, columns: Columns) -> None:
        self._first = self._first or (task, columns)
        first = self._first[0]
        self._prompts_differ = self._prompts_differ or task.messages != first.messages
        if not self._prompts_differ:
            self._varying |= {
                name for name, value in task.row.items() if fold(name) in OTHER_PROMPTS and value != first.row.get(name)
            }

    def _look_at_number(self, task: Task, row: Json) -> None:
        answer = final_answer(task.row["answer"])
        if not self._has_doubted and (doubt := numbers.doubt(answer)):
            self._notice(f"{task.id}: the answer {answer} {doubt}.")
            self._has_doubted = True
        if not isinstance(row, DelimitedRow):
            return
        if re.fullmatch(r"\D{0,4}[1-9]\d{0,2}\.\d{3}\D{0,5}", answer):
            # Semicolons are what a spreadsheet writes where the comma is the decimal mark.
            if row.delimiter == ";" or re.search(r"0\D*$", answer):
                self._maybe_thousands = self._maybe_thousands or f"{task.id}: the answer {answer}"
        elif re.fullmatch(r"-?\d+\.\d+", answer):
            self._has_decimal_point = True


def _config_of(reward: Reward) -> Json:
    function = getattr(rewards, reward.name or "", None)
    names = inspect.signature(function).parameters if inspect.isfunction(function) else ()
    return {config_check.spelling(key, names): value for key, value in variables.filled(reward.config).items()}


def _read_reference(reward: Reward, config: Json, row: Json) -> None:
    if reward.name == "code":
        if isinstance(suite := suites.suite_of(row, config.get("column")), suites.Script):
            bindings.bindings_of(suite)
    elif reward.name == "choice":
        choices.right_letters(row["answer"], Options.of(row), config.get("key"))
    elif reward.name == "math":
        if not str(row["answer"]).isdecimal():
            mathematics.reference_formulas(row["answer"])
    elif not config.get("answer_is_pattern"):
        matching.text_answers(row, bool(config.get("literal")))
