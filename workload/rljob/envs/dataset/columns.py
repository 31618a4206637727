"""Detects which columns of a dataset hold the prompt and the answer, and builds each row's chat messages."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from rljob.envs.dataset.row_values import (
    BadRow,
    find_column,
    get_cell,
    is_empty,
    normalise_name,
    parse_embedded_objects,
    to_messages,
)
from rljob.envs.rules import CURRENT_RULES
from rljob.rewards import cells
from rljob.rewards.answers import as_text
from rljob.rewards.options import OPTION_COLUMNS, ChoiceOptions
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import DatasetSpec

# The usual names of columns, in order of preference. ROLL's datasets have both `messages` and `prompt`, and only
# `messages` includes the system message.
PROMPT_COLUMNS = ("messages", "prompt", "question", "problem", "query")
FIRST_RULES_ANSWER_COLUMNS = (
    "answer",
    "ground_truth",
    "reward_model.ground_truth",
    "final_answer",
    "solution",
    "canonical_solution",
    "target",
    "label",
)
ANSWER_COLUMNS = (*FIRST_RULES_ANSWER_COLUMNS, "answerKey", "answers", "golden_answers")
# The prompt columns of LiveCodeBench, open-r1, CodeContests and MBPP.
CODE_PROMPT_COLUMNS = ("question_content", "problem_statement", "description", "text")
# Normalised names. If one of these columns varies from row to row and the prompt does not, the wrong one was chosen.
POSSIBLE_PROMPT_COLUMNS = (
    *PROMPT_COLUMNS,
    "instruction",
    "input",
    "text",
    "task",
    "content",
    "problemstatement",
    "problemdescription",
)
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
TOOL_COLUMNS = ("tools", "functions")
CONTEXT_COLUMNS = (
    "context",
    "contexts",
    "passage",
    "passages",
    "documents",
    "article",
    "paragraph",
    "history",
    "input",
    "instruction",
)
# Matches the normalised name of a column of video or audio, such as videos, audio1 or videourl.
_MEDIA_COLUMN = re.compile(r"(decoded)?(video|audio)s?(\d+|(url|path|file|name|byte|data)s?|base64)?")
_KIND_BY_NAME = {
    normalise_name(name): kind
    for kind, names in (
        ("system", SYSTEM_COLUMNS),
        ("tools", TOOL_COLUMNS),
        ("context", CONTEXT_COLUMNS),
        ("options", OPTION_COLUMNS),
        ("starter code", ["starter_code"]),
    )
    for name in names
}
# What the user is told when a column of this kind would not reach the model.
_HINT_BY_KIND = {
    "system": "It is not text, or the prompt has another system message",
    "media": "Video and audio are not supported",
    "tools": "Tools come from dataset.tools, as functions",
    "context": "Show it with promptTemplate",
    "options": "Show it with promptTemplate",
}


def expected_columns(dataset: DatasetSpec) -> list[str]:
    """Returns the names of the columns that a file is likely to have, by which a reader can find its header."""
    return [name for name in (dataset.prompt_column, dataset.answer_column, *PROMPT_COLUMNS, *ANSWER_COLUMNS) if name]


@dataclass(frozen=True)
class ColumnMapping:
    """How the columns of one file map to a task's messages and reference answer. Methods may raise `BadRow`."""

    dataset: DatasetSpec
    prompt_column: str | None
    """None if the prompt comes from the template alone."""
    answer_column: str | None
    template: jinja2.Template | None
    used_in_prompt: frozenset[str]
    """The prompt's column, and every name that the template mentions."""
    field: str
    """The dataset's path in the spec, for messages."""
    rules: int

    @classmethod
    def detect(cls, dataset: DatasetSpec, row: Json, field: str, rules: int = CURRENT_RULES) -> Self:
        """Creates the mapping from the spec and a file's first row."""

        def choose(setting: str, configured: str | None, usual: Iterable[str], *, required: bool) -> str | None:
            for name in [configured] if configured else usual:
                if path := find_column(row, name):
                    return path
            if configured:
                problem = f"has no column {configured!r}"
            elif required:
                problem = f"has no column that is known to hold the {setting}"
            else:
                return None
            raise BadRow(f"{problem}. Its columns are: {', '.join(row)}. Name one in {field}.{setting}Column")

        usual_prompts = _usual_prompt_columns(dataset, row, rules)
        prompt_column = choose("prompt", dataset.prompt_column, usual_prompts, required=not dataset.prompt_template)
        usual_answers = ANSWER_COLUMNS if rules > 1 else FIRST_RULES_ANSWER_COLUMNS
        answer_column = choose("answer", dataset.answer_column, usual_answers, required=dataset.needs_answers)
        template = _compile_template(dataset.prompt_template, field)
        used_in_prompt = frozenset([*names_in_template(dataset.prompt_template or ""), _top_level(prompt_column)])
        return cls(dataset, prompt_column, answer_column, template, used_in_prompt, field, rules)

    def is_conversational(self, row: Json) -> bool:
        """Whether the row holds its prompt as a list of messages, and not as text."""
        if self.prompt_column is None:
            return False
        return isinstance(parse_embedded_objects(get_cell(row, self.prompt_column)), list)

    def messages(self, row: Json) -> list[Json]:
        """Returns the row's prompt: any system message, the few-shot examples, and then the row's own messages."""
        if self.prompt_column:
            messages = to_messages(get_cell(row, self.prompt_column), self.prompt_column)
        else:
            messages = [{"role": "user"}]
        last_user_message = next(message for message in reversed(messages) if message["role"] == "user")
        if self.template:
            prompt_variable = {"prompt": last_user_message["content"]} if self.prompt_column else {}
            last_user_message["content"] = _render_template(self.template, row | prompt_variable)
        system = messages[:1] if messages[0]["role"] == "system" else []
        row_messages = messages[len(system) :]
        if self.rules > 1:
            system = self._merge_extra_columns(row, system, last_user_message)
        if not system and self.dataset.system_prompt:
            system = [{"role": "system", "content": self.dataset.system_prompt}]
        examples = [
            {"role": role, "content": content}
            for example in self.dataset.examples
            for role, content in (("user", example.prompt), ("assistant", example.reply))
        ]
        return [*system, *examples, *row_messages]

    def with_answer(self, row: Json) -> Json:
        """Returns the row with its reference answer also under the key `answer`, whatever that column is called."""
        if self.answer_column is None:
            return row
        answer = get_cell(row, self.answer_column)
        if is_empty(answer) and self.dataset.needs_answers:
            raise BadRow(f"has nothing in the column {self.answer_column!r}. Fill it in, or remove the row")
        return {**row, "answer": answer}

    def unseen_columns(self, row: Json, messages: Sequence[Json]) -> list[str]:
        """Returns the columns, other than the answer's, whose content is not in `messages`."""
        prompt = "\n".join(message["content"] for message in messages)
        used = {*self.used_in_prompt, _top_level(self.answer_column)}
        if self._appends_options:
            used.update(OPTION_COLUMNS)

        def is_in_prompt(value: object) -> bool:
            return len(str(value)) > 8 and as_text(value) in prompt  # A shorter value may be there by chance.

        return [name for name, value in row.items() if name not in used and not is_in_prompt(value)]

    @property
    def _appends_options(self) -> bool:
        """Whether the options of a multiple-choice question are added to a prompt that does not list them."""
        is_ignored = not set(OPTION_COLUMNS).isdisjoint(self.dataset.ignore_columns or ())
        return not (self.template or is_ignored) and any(reward.name == "choice" for reward in self.dataset.rewards)

    def _merge_extra_columns(self, row: Json, system: list[Json], user_message: Json) -> list[Json]:
        """Adds the other columns that are meant for the model to the prompt, and refuses any that would be dropped.

        Starter code and options are appended to `user_message` in place. Returns the system message, as a list of at
        most one.
        """
        handled = (*self.used_in_prompt, self.answer_column, *(self.dataset.ignore_columns or ()))
        for name, value in row.items():
            kind = _column_kind(name)
            if not kind or name in handled or is_empty(cells.parse_structured(value)):
                continue
            text = as_text(value)
            if kind == "system" and isinstance(value, str) and (not system or system[0]["content"].strip() == text):
                system = system or [{"role": "system", "content": value}]
            elif kind == "starter code":
                if self.dataset.runs_code and not self.template and text not in user_message["content"]:
                    user_message["content"] += f"\n\n```python\n{text}\n```"
            elif not self._is_shown_or_withheld(kind, name, row, [*system, user_message]):
                raise BadRow(
                    f"has the column {name!r}, which the model would not see. {_HINT_BY_KIND[kind]}. "
                    f"To train without it, list it in {self.field}.ignoreColumns"
                )
        options = ChoiceOptions.from_row(row) if self._appends_options else None
        if options and options.texts and not options.are_listed_in(user_message["content"]):
            user_message["content"] += f"\n\n{options.format_for_prompt()}"
        return system

    def _is_shown_or_withheld(self, kind: str, name: str, row: Json, messages: Sequence[Json]) -> bool:
        """Whether the model sees a column anyway, or a template or a reward implies that it is withheld on purpose."""
        prompt = "\n".join(message["content"] for message in messages)
        if kind not in ("context", "options"):
            return False
        if kind == "options" and (
            self._appends_options
            or all(text in prompt for text in ChoiceOptions.from_row(row).texts)
            or ChoiceOptions.from_row(row).are_listed_in(prompt)
        ):
            return True
        is_for_a_reward = name == "input" and any(
            reward.function or reward.name == "code" for reward in self.dataset.rewards
        )
        return bool(self.template) or is_for_a_reward or as_text(row[name]) in prompt


def _usual_prompt_columns(dataset: DatasetSpec, row: Json, rules: int) -> tuple[str, ...]:
    if not dataset.runs_code or dataset.prompt_template or rules <= 1:
        return PROMPT_COLUMNS
    if {"query", "prompt", "entry_point"} <= row.keys():
        return ("query",)  # This is LeetCodeDataset, whose `prompt` is the start of the program.
    return (*PROMPT_COLUMNS, *CODE_PROMPT_COLUMNS)


@functools.lru_cache(maxsize=2**16)
def _column_kind(column: str) -> str | None:
    """Returns the kind of model input that a column's name suggests, such as "context", or None for other columns."""
    name = normalise_name(column)
    return "media" if _MEDIA_COLUMN.fullmatch(name) else _KIND_BY_NAME.get(name)


def _top_level(path: str | None) -> str:
    """Returns the column that a dotted path starts in."""
    return (path or "").partition(".")[0]


def names_in_template(template: str) -> list[str]:
    """Returns every word inside the template's {{ ... }} and {% ... %} tags."""
    tags = re.findall(r"(?s)\{[{%].*?[%}]\}", template)
    return re.findall(r"\w+", " ".join(tags))


def _compile_template(template: str | None, field: str) -> jinja2.Template | None:
    if template is None:
        return None
    if "{{" not in template:
        raise Refusal(Reason.INVALID_SPEC, f"{field}.promptTemplate uses no column. Write one as {{{{ question }}}}.")
    try:
        return SandboxedEnvironment(undefined=jinja2.StrictUndefined).from_string(template)
    except jinja2.TemplateSyntaxError as error:
        raise Refusal(Reason.INVALID_SPEC, f"{field}.promptTemplate, line {error.lineno}: {error.message}") from None


def _render_template(template: jinja2.Template, row: Json) -> str:
    """Renders the template with each column that is not None as a variable, and with all of those in `row`."""
    present = {column: value for column, value in row.items() if value is not None}
    try:
        return template.render(present | {"row": present})
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise BadRow(f"does not fit promptTemplate: {error}. Its columns are: {', '.join(present)}") from None
