"""Refuses a dataset whose prompt column looks wrong, or that has an answer which its built-in rewards cannot read."""

import inspect
import re
from collections.abc import Callable

from rljob import rewards
from rljob.envs.dataset.columns import POSSIBLE_PROMPT_COLUMNS, ColumnMapping
from rljob.envs.dataset.csv_rows import DelimitedRow
from rljob.envs.dataset.row_values import BadRow, normalise_name
from rljob.envs.tasks import Task
from rljob.rewards import choices, matching, mathematics, numbers
from rljob.rewards.answers import final_answer
from rljob.rewards.code import bindings, suites
from rljob.rewards.options import ChoiceOptions
from rljob.rewards.references import UnclearReference
from rljob.usercode import config_check
from rljob_api import variables
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import DatasetSpec, RewardSpec


class RowChecks:
    """Validates one table. Call `check_row` for each row, and then `finish` for the problems that span rows."""

    def __init__(self, dataset: DatasetSpec, field: str, notice: Callable[[str], None]) -> None:
        self._dataset = dataset
        self._field = field
        self._notice = notice
        self._reward_configs = [(reward, _resolve_config(reward)) for reward in dataset.rewards if reward.checks_answer]
        self._checks_number_format = any(
            reward.name == "math" and not config.get("decimal_mark") for reward, config in self._reward_configs
        )
        self._has_warned_about_number = False
        self._has_decimal_point = False
        """Whether the point in some answer is clearly a decimal point."""
        self._ambiguous_number: str | None = None
        """A description of the first answer, such as 1.500, whose point may separate thousands."""
        self._first_task: Task | None = None
        self._prompt_column: str | None = None
        self._prompts_differ = False
        self._varying_columns: set[str] = set()
        """The columns that could be the prompt, and that have varied while the prompt has not."""
        self._rows_without_tests: list[str] = []

    def check_row(self, task: Task, row: Json, columns: ColumnMapping) -> bool:
        """Returns False for a row that has no tests, and so is left out. Raises `BadRow` if its answer is unclear."""
        self._compare_with_first_prompt(task, columns)
        if self._checks_number_format:
            self._check_number_format(task, row)
        for reward, config in self._reward_configs:
            try:
                _parse_reference(reward, config, task.row)
            except suites.NoTests as error:
                self._rows_without_tests.append(f"{task.id} {error}")
                return False
            except suites.UnknownTests as error:
                raise BadRow(str(error)) from None
            except UnclearReference as error:
                raise BadRow(f"cannot be scored by {reward.name}: {error}") from None
        return True

    def finish(self, row_count: int) -> None:
        """Raises a `Refusal`, or gives a notice, for the problems that show only once all rows have been seen."""
        if self._varying_columns and not self._prompts_differ and not self._dataset.prompt_column:
            raise Refusal(
                Reason.INVALID_DATA,
                f"Every row has the same text in the column {self._prompt_column!r}, while "
                f"{min(self._varying_columns)!r} differs. Which is the prompt? "
                f"Name it in {self._field}.promptColumn, or use both in promptTemplate.",
            )
        if self._ambiguous_number and not self._has_decimal_point:
            raise Refusal(
                Reason.INVALID_DATA,
                f"{self._ambiguous_number} could have a point for thousands, or a decimal point. "
                'Give the math reward config: {decimalMark: ","} for the first, or "." for the second.',
            )
        if len(self._rows_without_tests) == row_count:
            raise Refusal(
                Reason.INVALID_DATA,
                f"{self._rows_without_tests[0]}, so that any reply would pass. Nor has any other row.",
            )
        if self._rows_without_tests:
            self._notice(
                f"{len(self._rows_without_tests)} of {row_count} rows have no usable tests, and are left out. "
                f"{self._rows_without_tests[0]}."
            )

    def _compare_with_first_prompt(self, task: Task, columns: ColumnMapping) -> None:
        if self._first_task is None:
            self._first_task = task
            self._prompt_column = columns.prompt_column
        first = self._first_task
        self._prompts_differ = self._prompts_differ or task.messages != first.messages
        if not self._prompts_differ:
            self._varying_columns |= {
                name
                for name, value in task.row.items()
                if normalise_name(name) in POSSIBLE_PROMPT_COLUMNS and value != first.row.get(name)
            }

    def _check_number_format(self, task: Task, row: Json) -> None:
        """Warns once about an ambiguous answer, and collects evidence of what a point means in a CSV file's numbers."""
        answer = final_answer(task.row["answer"])
        if not self._has_warned_about_number and (warning := numbers.ambiguity_warning(answer)):
            self._notice(f"{task.id}: the answer {answer} {warning}.")
            self._has_warned_about_number = True
        if not isinstance(row, DelimitedRow):
            return
        # The pattern matches one to three digits, a point and three digits, with an optional short unit: "1.500 kg".
        if re.fullmatch(r"\D{0,4}[1-9]\d{0,2}\.\d{3}\D{0,5}", answer):
            # A spreadsheet writes semicolons where the decimal mark is a comma, and a fraction seldom ends in 0.
            if row.delimiter == ";" or re.search(r"0\D*$", answer):
                self._ambiguous_number = self._ambiguous_number or f"{task.id}: the answer {answer}"
        elif re.fullmatch(r"-?\d+\.\d+", answer):
            self._has_decimal_point = True


def _resolve_config(reward: RewardSpec) -> Json:
    """Returns a built-in reward's config with variables substituted, and keys spelled as the function's parameters."""
    function = getattr(rewards, reward.name or "", None)
    names = inspect.signature(function).parameters if inspect.isfunction(function) else ()
    return {
        config_check.to_parameter_name(key, names): value for key, value in variables.substitute(reward.config).items()
    }


def _parse_reference(reward: RewardSpec, config: Json, row: Json) -> None:
    """Parses the row's answer or tests as the reward will, only to raise the errors that the reward would raise."""
    if reward.name == "code":
        suite = suites.parse_suite(row, config.get("column"))
        if isinstance(suite, suites.ScriptSuite):
            bindings.find_bindings(suite)
    elif reward.name == "choice":
        choices.correct_letters(row["answer"], ChoiceOptions.from_row(row), config.get("key"))
    elif reward.name == "math":
        if not str(row["answer"]).isdecimal():
            mathematics.reference_formulas(row["answer"])
    elif not config.get("answer_is_pattern"):
        matching.text_answers(row, bool(config.get("literal")))
